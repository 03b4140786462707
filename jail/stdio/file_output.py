"""Output to a regular file, held to RLIMIT_FSIZE although the program writes only to a pipe."""

from __future__ import annotations

import _signal
import fcntl
import os
import time
from itertools import islice

from jail.kernel import procfs
from jail.stdio.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from io import FileIO

    from jail.stdio.program import AnyOutcome, Program

_WRITER_BLOCKS_WITHIN = 0.5  # seconds
_MAX_THREADS = 4096
# write, writev and sendfile, as /proc/PID/syscall numbers them.
_WRITES = ("1", "20", "40") if os.uname().machine == "x86_64" else ("64", "66", "71")


class LimitedFile(Relay):
    """At the limit, the process that is writing gets SIGXFSZ, and the pipe is closed."""

    def __init__(
        self,
        ours: FileIO,
        file: int,
        tap: Callable[[bytes], None] | None,
        limit: int,
        jailed: Program,
    ) -> None:
        super().__init__(ours.fileno(), file, ours, tap)
        self.limit, self._jailed = limit, jailed
        self.exceeded = self._writer_was_told = False
        self._has_ended = False

    def drain(self, patience: float | None) -> None:
        self._has_ended = True
        super().drain(patience)

    def correct(self, outcome: AnyOutcome) -> AnyOutcome:
        """Report SIGXFSZ for a writer that was not found, and so got SIGPIPE or nothing."""
        if outcome.reason not in ("exited", "signaled"):
            return outcome
        went_unnoticed = outcome.returncode == 0 and not self._writer_was_told
        if went_unnoticed or outcome.returncode == -_signal.SIGPIPE:
            return outcome._replace(returncode=-_signal.SIGXFSZ, reason="signaled")
        if outcome.returncode == 128 + _signal.SIGPIPE:  # as a shell reports its child
            return outcome._replace(returncode=128 + _signal.SIGXFSZ)
        return outcome

    def _write(self) -> None:
        assert self.sink is not None
        appends = fcntl.fcntl(self.sink, fcntl.F_GETFL) & os.O_APPEND
        position = os.fstat(self.sink).st_size if appends else os.lseek(self.sink, 0, os.SEEK_CUR)
        if position < self.limit:
            self._piece = self.limit - position
            super()._write()
            return
        self.exceeded = True
        self._writer_was_told = not self._has_ended and self._signal_writers()
        self.close()

    def _signal_writers(self) -> bool:
        """A pipe does not say who wrote, so stop reading and look for threads that block on it."""
        pipe, deadline = os.fstat(self.ours), time.monotonic() + _WRITER_BLOCKS_WITHIN
        while time.monotonic() < deadline:
            if not (threads := list(islice(_threads(self._jailed.pid), _MAX_THREADS))):
                break
            if told := [thread for pid, thread in threads if _signal_if_writing(pid, thread, pipe)]:
                # Closing the pipe adds SIGPIPE, which would overtake a signal that still waits.
                while any(map(_is_pending, told)) and time.monotonic() < deadline:
                    time.sleep(0.001)
                return True
            time.sleep(0.005)
        return False


def _threads(program: int) -> Iterator[tuple[int, str]]:
    """The pid and the folder in /proc of each thread of `program` and its descendants."""
    for pid in (program, *(task.pid for task in procfs.descendants(program))):
        try:
            names = os.listdir(f"/proc/{pid}/task")
        except OSError:
            continue  # the process has ended
        yield from ((pid, f"/proc/{pid}/task/{name}") for name in names)


def _signal_if_writing(pid: int, thread: str, pipe: os.stat_result) -> bool:
    try:
        with open(f"{thread}/syscall") as file:
            number, *arguments = file.read().split()
        if number in _WRITES and os.path.samestat(
            os.stat(f"{thread}/fd/{int(arguments[0], 16)}"), pipe
        ):
            os.kill(pid, _signal.SIGXFSZ)
            return True
    except (OSError, ValueError):
        pass  # it has ended, or this host does not let us look
    return False


def _is_pending(thread: str) -> bool:
    try:
        with open(f"{thread}/status", "rb") as file:
            pending = file.read().rpartition(b"\nShdPnd:")[2].split()[0]
        return bool(int(pending, 16) >> (_signal.SIGXFSZ - 1) & 1)
    except (OSError, ValueError, IndexError):
        return False
