"""The caller's ends of a launcher's workers, each of which makes one jail after another."""

from __future__ import annotations

from jail.launcher import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.spec import Mount, Setup

MAX_IDLE = 4
# Each execve leaves a little behind in a worker, in its memory and in Python's count of depth.
MAX_JAILS = 100


class Worker:
    def __init__(
        self, crew: Crew, control: wire.Socket, system: tuple[Mount, ...], setup: Setup
    ) -> None:
        self.control, self.makes, self.jails = control, (system, setup), 1
        self._crew = crew

    def release(self, *, in_order: bool) -> None:
        """Its jail is over. Unless that ended `in_order`, the worker may be busy for long."""
        if in_order and self.jails < MAX_JAILS:
            self._crew.rest(self)
        else:
            self._crew.dismiss(self)


class Crew:
    """It takes no lock, since a cell may be closed from anywhere: each step is one atomic call."""

    def __init__(self) -> None:
        self._all: set[Worker] = set()
        self._idle: dict[Worker, None] = {}  # longest first
        self._most_idle = MAX_IDLE

    def hire(self, system: tuple[Mount, ...], setup: Setup) -> tuple[Worker, wire.Socket]:
        """A worker that the launcher has yet to fork, and the socket that it needs for that."""
        near, far = wire.pair()
        self._all.add(worker := Worker(self, near, system, setup))
        wire.order(near, "setup", setup._values())
        return worker, far

    def find(self, system: tuple[Mount, ...], setup: Setup) -> Worker | None:
        for worker in list(self._idle):
            if worker.makes == (system, setup) and self._take(worker):
                worker.jails += 1
                return worker
        return None

    def rest(self, worker: Worker) -> None:
        self._idle[worker] = None
        self.dismiss_idle(self._most_idle)

    def dismiss(self, worker: Worker) -> None:
        self._all.discard(worker)
        worker.control.close()

    def dismiss_idle(self, keep: int = 0) -> None:
        for worker in list(self._idle)[: -keep or None]:
            if self._take(worker):
                self.dismiss(worker)

    def close(self) -> None:
        """Each leaves when its jail has ended."""
        self._most_idle = 0
        self._idle.clear()
        for worker in list(self._all):
            self.dismiss(worker)

    def _take(self, worker: Worker) -> bool:
        return self._idle.pop(worker, False) is None
