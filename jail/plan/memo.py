"""Plans are remembered, and reused only after checking that all they rest on is unchanged."""

from __future__ import annotations

import os

from jail.bounded_cache import BoundedCache
from jail.host import mounts, toolchains, user
from jail.host.state import home
from jail.paths import within
from jail.plan.base_mounts import find_base_mounts
from jail.plan.build import Extras, Planner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.host.mounts import Table
    from jail.host.stat_cache import StatCache
    from jail.plan.base_mounts import BaseMounts
    from jail.plan.masks import Searches
    from jail.plan.model import Plan
    from jail.policy import Policy

NO_EXTRAS = Extras()
_MOST = 32


class _Memo:
    """For one state of the caller: its variables, its ids and its mount table."""

    def __init__(self, table: Table, who: user.User) -> None:
        self.raw_env = dict(_raw_environment())
        self.env = dict(os.environ)
        self.table, self.user = table, who
        self.plans: BoundedCache[tuple[object, ...], tuple[Plan, StatCache, BaseMounts]] = (
            BoundedCache(_MOST)
        )
        self.bases: BoundedCache[tuple[object, ...], BaseMounts] = BoundedCache(_MOST)
        self.searches: Searches = {}

    def base(self, policy: Policy, extras: Extras, writable: tuple[str, ...]) -> BaseMounts:
        env = {name: self.env[name] for name in toolchains.VARIABLES if name in self.env}
        if path := next((e[5:] for e in policy.env if e.startswith("PATH=")), None):
            env["PATH"] = path
        base = self._base(env, (), extras.pythons)
        # Most workspaces hold no toolchain, and all of those can share one ground.
        untrusted = tuple(w for w in writable if any(within(path, w) for path in base.touched))
        untrusted = tuple(w for w in untrusted if not within(base.real_home, w))
        return self._base(env, untrusted, extras.pythons) if untrusted else base

    def _base(
        self, env: dict[str, str], untrusted: tuple[str, ...], pythons: tuple[str, ...]
    ) -> BaseMounts:
        key = env.get("PATH"), untrusted, pythons
        base = self.bases.get(key)
        if base is None or not base.stats.holds():
            base = find_base_mounts(env, home(), self.user, self.table, untrusted, pythons)
            self.bases[key] = base
        return base


_memo: _Memo | None = None


def make_plan(policy: Policy, cwd: str | None, extras: Extras = NO_EXTRAS) -> Plan:
    """The plan for a run in the absolute path `cwd`, or by default in the current folder."""
    global _memo
    table, who, memo = mounts.current(), user.current(), _memo
    if not (
        memo and memo.table is table and memo.user is who and memo.raw_env == _raw_environment()
    ):
        memo = _memo = _Memo(table, who)
    here = None if cwd else current_folder()
    key = policy, cwd, here, None if extras is NO_EXTRAS else extras
    if known := memo.plans.get(key):
        plan, stats, base = known
        if stats.holds() and base.stats.holds():
            return plan
    planner = Planner(policy, memo.env, who, table, memo.searches)
    plan = planner.plan(cwd, here, extras, lambda writable: memo.base(policy, extras, writable))
    memo.plans[key] = plan, planner.stats, planner.base
    return plan


def forget() -> None:
    global _memo
    _memo = None


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def _raw_environment() -> Any:
    """Comparing the undecoded table costs a fiftieth of looking each variable up."""
    return getattr(os.environ, "_data", os.environ)
