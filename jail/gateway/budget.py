"""What a gateway's jails have used, against the policy's budget.

A run with a budget but no network loads this file too, so it keeps its imports light.
"""

from __future__ import annotations

import _thread

from jail import errors, text
from jail.gateway.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.policy.network import Budget

# Spend is counted in whole units, because in floats three costs of 0.1 do not fit in 0.3.
_UNITS = 10**12


def _units(spend: float) -> int:
    whole, fraction = divmod(spend, 1)
    return int(whole) * _UNITS + round(fraction * _UNITS)


class Totals:
    def __init__(self) -> None:
        self.requests = self.upload = self.units = 0

    def add(self, requests: int, upload: int, units: int) -> None:
        self.requests += requests
        self.upload += upload
        self.units += units

    def usage(self) -> tuple[int, int, float]:
        return self.requests, self.upload, self.units / _UNITS


class BudgetMeter:
    """Thread-safe. A charge is taken whole or not at all, so no cap is ever passed."""

    def __init__(self, budget: Budget | None, parent: BudgetMeter | None = None) -> None:
        self._parent = parent
        self._budget = budget
        self._lock = _thread.allocate_lock()
        self._totals = Totals()
        self._runs = 0

    def count_run(self) -> None:
        cap = self._budget.runs if self._budget else None
        with self._lock:
            if cap is not None and self._runs >= cap:
                raise errors.RefusedError(
                    f"the budget of {text.plural(cap, 'run')} is spent; raise budget.runs"
                )
            self._runs += 1

    def charge(self, share: Totals, requests: int, upload: int, spend: float) -> None:
        """Add to the whole and to one jail's `share`, or raise Refusal."""
        units = _units(spend)
        with self._lock:
            if (budget := self._budget) is not None:
                used = self._totals
                if budget.requests is not None and used.requests + requests > budget.requests:
                    raise _over("requests", budget.requests)
                if budget.upload is not None and used.upload + upload > budget.upload:
                    raise _over("upload", budget.upload)
                if budget.spend is not None and used.units + units > _units(budget.spend):
                    raise _over("spend", budget.spend)
            if self._parent:
                self._parent.charge(Totals(), requests, upload, spend)
            self._totals.add(requests, upload, units)
            share.add(requests, upload, units)


def _over(name: str, cap: float) -> Refusal:
    return Refusal(f"budget.{name}", f"this would exceed budget.{name} = {cap}", 429)
