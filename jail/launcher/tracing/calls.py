"""Calls that the filter allows, but first shows to init: for a full audit, or for the probe."""

from __future__ import annotations

import time

from jail.kernel import seccomp
from jail.launcher.events import Events
from jail.launcher.tracing.arguments import WATCHED, target
from jail.launcher.tracing.limit_probe import LimitProbe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher import wire
    from jail.launcher.build import Jail
    from jail.launcher.spec import Setup


def events_for(channel: wire.Socket, setup: Setup) -> Events:
    is_traced = setup.seccomp["watched"] or setup.seccomp.get("probed")
    return (TracedCalls if is_traced else Events)(channel, setup)


class TracedCalls(Events):
    _probe: LimitProbe | None = None
    _next_look = 0.0

    def _decide(self, listener: int, call: seccomp.Notification) -> None:
        """A call's number alone decides its fate, never memory that the program can change."""
        probed = (self._filtering.get("probed") or {}).get(call.number)
        if watched := self._filtering["watched"].get(call.number):
            self.note(WATCHED[watched][0], target(call, *WATCHED[watched]))
        if watched or probed:
            error = self._probe.before_call(probed, call) if probed and self._probe else None
            if error is None:
                self._allow(listener, call)
            else:
                seccomp.answer(listener, call, error)
        else:
            super()._decide(listener, call)

    def probe(self, jail: Jail, rlimits: dict[str, int | None]) -> None:
        def met(limit: str) -> None:
            self.note("limit", limit)

        self._probe = LimitProbe(jail.setup, rlimits, jail.disks, jail.count_tasks, met)

    def rest(self) -> float | None:
        return self._probe.rest() * 1000 if self._probe else super().rest()

    def tick(self) -> None:
        super().tick()
        if self._probe and time.monotonic() >= self._next_look:
            self._probe.look()
            self._next_look = time.monotonic() + self._probe.rest()

    def finish(self) -> None:
        if probe := self._probe:
            self._probe = None
            probe.look()
            probe.finish()
        super().finish()
