"""The jails that were built ahead of time, and what the last run says about the next."""

from __future__ import annotations

from jail.kernel.waiting import is_readable
from jail.launcher import wire
from jail.launcher.spec import pack_mounts
from jail.record import Record
from jail.runners.failures import SetupFailure
from jail.runners.jailed_process import JailedProcess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.spec import Mount
    from jail.plan.model import Plan
    from jail.runners.enforcement import Enforcement
    from jail.runners.launcher import Worker

SPARES = 2  # of one kind: one can be built while the other is used
MAX_SPARES = 3


class Spare(Record):
    channel: wire.Socket
    worker: Worker | None
    enforcement: Enforcement
    system: tuple[Mount, ...]
    toolchain_mounts: tuple[Mount, ...]
    run_mounts: tuple[Mount, ...] | None  # None if they are to be mounted when the job arrives
    is_mounting: bool = False  # it will say when `late` is in place
    jailed: JailedProcess | None = None  # if it has been heard to be ready

    def fits(
        self, plan: Plan, enforcement: Enforcement, run_mounts: tuple[Mount, ...] | None
    ) -> bool:
        wanted = run_mounts, enforcement, plan.system, plan.toolchain_mounts
        return (self.run_mounts, self.enforcement, self.system, self.toolchain_mounts) == wanted

    def mounting(self, run_mounts: tuple[Mount, ...]) -> Spare:
        wire.order_unless_gone(self.channel, "mount", pack_mounts(run_mounts))
        return self._replace(run_mounts=run_mounts, is_mounting=True)

    def close(self) -> None:
        (self.jailed or self.channel).close()
        if self.worker:
            self.worker.dismiss()


class Spares:
    """Its pool holds the lock."""

    def __init__(self) -> None:
        self._ready: list[Spare] = []
        self.ordered: dict[Worker, Spare] = {}  # each waits for the run before it to end
        self.last: Plan | None = None

    def take(self, plan: Plan, enforcement: Enforcement, *, unfilled: bool) -> Spare | None:
        for run_mounts in (plan.run_mounts, None) if plan.preparable and unfilled else (None,):
            for index, spare in enumerate(self._ready):
                if spare.fits(plan, enforcement, run_mounts):
                    return self._ready.pop(index)
        return None

    def keep(self, spare: Spare) -> None:
        self._ready.append(spare)
        if len(self._ready) > MAX_SPARES:
            self._ready.pop(0).close()

    def greet_next(self, run_mounts: tuple[Mount, ...] | None) -> None:
        """Read now, if it takes no waiting, what the next run would have to read first."""
        for index, spare in enumerate(self._ready):
            if spare.worker and spare.run_mounts == run_mounts:
                if not spare.jailed and is_readable(spare.channel.fileno()):
                    del self._ready[index]  # as in `anticipate`
                    try:
                        jailed = JailedProcess(spare.channel, spare.enforcement, wait=False)
                        self._ready.insert(index, spare._replace(jailed=jailed))
                    except (SetupFailure, OSError):
                        spare.close()
                return

    def missing(
        self, plan: Plan, enforcement: Enforcement, run_mounts: tuple[Mount, ...] | None
    ) -> int:
        return SPARES - sum([spare.fits(plan, enforcement, run_mounts) for spare in self._ready])

    def late_after(self, plan: Plan, *, unfilled: bool) -> tuple[Mount, ...] | None:
        """The late mounts that a spare should have: these, if two runs in a row had them."""
        repeated = self.last is not None and plan.run_mounts == self.last.run_mounts
        return plan.run_mounts if repeated and plan.preparable and unfilled else None

    def anticipate(self, folder: str) -> None:
        """Start mounting a new workspace while its plan is made. A wrong guess never `fits`."""
        last = self.last
        if last is None or folder == last.workspace:
            return
        from jail.plan.guess import late_in_sibling

        for index, spare in enumerate(self._ready):
            if spare.fits(last, spare.enforcement, None):
                if run_mounts := late_in_sibling(last, folder):
                    # Out of the list meanwhile. After a Ctrl-C it would be taken for unmounted,
                    # and the next run would get the guessed mounts in place of its own.
                    self._ready.insert(index, self._ready.pop(index).mounting(run_mounts))
                return

    def drop(self) -> None:
        while self._ready:
            self._ready.pop().close()
        while self.ordered:
            self.ordered.popitem()[1].close()
