"""The caller's end of one confined program, from before it starts until it has been reported."""

from __future__ import annotations

import _signal
import _socket
import _thread
import os
import time

from jail import seccomp
from jail.kernel import handles
from jail.kernel.waiting import GRACE, is_readable
from jail.launcher import wire
from jail.receipt import Event
from jail.record import Record
from jail.runners.failures import SetupFailure, expect

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable, Sequence
    from typing import Any

    from jail.launcher.spec import Job, Mount
    from jail.runners.enforcement import Enforcement
    from jail.runners.launcher import Worker
    from jail.runners.watchdog import Watchdog

WATCHDOG_INTERVAL = 0.05
_INTERRUPTS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT)


class Outcome(Record):
    returncode: int
    reason: str
    cpu_time: float = 0.0
    peak_memory: int = 0


class JailConnection:
    """A socket to a jail's init or supervisor. Its methods are safe from any thread."""

    worker: Worker | None = None  # the one that made it, if any

    def __init__(self, channel: wire.Socket, enforcement: Enforcement) -> None:
        self.enforcement = enforcement
        self._channel = channel
        self._fds: list[int] = []
        self._lock = _thread.RLock()  # a signal handler may come back in
        ready = expect(channel, "ready")
        self._fds = ready.fds
        self._root, self.layer = ready.fds[:2]  # a pidfd, and where the workspace's writes go
        self.root_pid = ready.pid  # killing it ends the run

    def fileno(self) -> int:
        return self._channel.fileno()

    def order(self, *message: Any, fds: Sequence[int] = ()) -> None:
        with self._lock:
            try:
                wire.order(self._channel, *message, fds=fds)
            except (BrokenPipeError, ConnectionResetError):
                pass  # a dying init closes its socket well before its pidfd says so
            except OSError:
                if fds and self._fds and not is_readable(self._root):
                    raise  # otherwise the jail has gone, and its socket says so

    def ask(self, answer: str, *message: Any, fds: Sequence[int] = ()) -> list[int]:
        """For orders given before the program starts, when nothing else can be on the way."""
        self.order(*message, fds=fds)
        return expect(self._channel, answer).fds

    def make_socket(self, family: int, kind: int) -> socket.socket:
        """A socket that belongs to the jail's network namespace."""
        import socket

        near, far = wire.pair()
        try:
            self.order("socket", int(family), int(kind), fds=[far.fileno()])
            far.close()
            near.settimeout(GRACE * 5)
            return socket.socket(fileno=expect(near, "socket").fds[0])
        except SetupFailure as failure:
            raise OSError(failure.code, f"cannot {failure.what}") from None
        finally:
            near.close()
            far.close()

    def check_room(self, files: int, size: int) -> None:
        """Told how much of the workspace has been copied. A tmpfs says itself when it is full."""

    def signal_all(self, number: int) -> None:
        self.order("signal all", int(number))

    def kill_root(self) -> None:
        """Returns when all below it are gone too, since PID 1 is the last to leave."""
        self._signal(self._root, _signal.SIGKILL)
        is_readable(self._root, GRACE)

    def _signal(self, pidfd: int, number: int) -> None:
        with self._lock:
            try:
                if self._fds:
                    handles.pidfd_send_signal(pidfd, number)
            except ProcessLookupError:
                pass

    def close(self) -> None:
        """Whatever still runs is ended."""
        with self._lock:
            fds, self._fds = self._fds, []
            for fd in fds:
                os.close(fd)
            self._channel.close()

    def hang_up(self) -> None:
        """Closing alone does not end the jail, if a child that was forked meanwhile has a copy."""
        with self._lock:
            if self._fds:
                self._channel.shutdown(_socket.SHUT_RDWR)

    def is_open(self) -> bool:
        return bool(self._fds)

    def disown(self) -> None:
        """In a forked child, where the lock may be held by a thread that is not there."""
        self._lock = _thread.RLock()
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_lock"):  # Ctrl-C can land before that
            self.close()


class JailedProcess(JailConnection):
    """Poll `fileno()`, call `receive` when it is readable, and `tick` at `next_tick`."""

    runner = "jail"
    runtime: str | None = None
    has_reported = False  # if so, its supervisor was in order to the end
    free_inodes: int | None = None  # of its disk at the start, if deleting a file frees none
    _was_offered = False
    _hand_over_due = 0.0
    _program: wire.Socket

    def __init__(
        self, channel: wire.Socket, enforcement: Enforcement, *, wait: bool = True
    ) -> None:
        """Without `wait`, call `await_program` before anything else."""
        super().__init__(channel, enforcement)
        self.outcome: Outcome | None = None
        self.next_tick: float | None = None
        self._give_up_at: float | None = None
        self.kill_reason = ""
        self._watchdog: Watchdog | None = None
        self._meet_program(self._fds, wait=wait)

    def _meet_program(self, fds: list[int], *, wait: bool = True) -> None:
        self._program, self._program_fd, self.pid = wire.adopt(fds.pop()), fds[2], 0
        self._fds += [fd for fd in fds if fd not in self._fds]
        if wait or is_readable(self._program.fileno()):
            self.await_program()

    def await_program(self) -> None:
        self.pid = self.pid or expect(self._program, "ready").pid
        # It may have died since, and in a sandbox a waiting program can outlive its supervisor.
        if is_readable(self._program_fd) or is_readable(self._root):
            raise SetupFailure()

    def open_terminal(self, controlling: bool) -> list[int]:
        """The two ends of a pty of the jail's own: master, then slave."""
        ends = self.ask("terminal", "terminal", controlling)
        if (
            controlling and not self.enforcement.setup.terminal
        ):  # then it has to fork the program anew
            self._program.close()
            self._meet_program(expect(self._channel, "ready").fds)
        return ends

    def offer(self, job: Job, fds: Sequence[int]) -> None:
        """If it can, the program makes ready for the job meanwhile. Nothing runs before `start`."""
        if self.worker and not self._was_offered:
            wire.order_unless_gone(self._program, "offer", job._values(), fds=fds)
            self._was_offered = True

    def start(self, job: Job, fds: Sequence[int], timeout: float | None) -> None:
        """Follow it with `await_exec`."""
        if self.enforcement.setup.lasting and not job.new_session:
            job = job._replace(new_group=True)  # a signal to its group must spare its supervisor
        if is_probed := self.enforcement.filter.probed:  # the probe must not miss the first calls
            self.order("start", timeout, job.rlimits)
        if self.worker:
            self.offer(job, fds)
            wire.order_unless_gone(self._program, "go")
        else:
            wire.order_unless_gone(self._program, "job", job._values(), fds=fds)
        if not is_probed:
            self.order("start", timeout, job.rlimits)
        now = time.monotonic()
        self._give_up_at = self.next_tick = timeout and now + timeout + GRACE
        if self.enforcement.watched and not self.enforcement.setup.lasting:
            self.next_tick = now + WATCHDOG_INTERVAL

    def await_exec(self) -> None:
        """Raises SetupFailure unless the program's end of the socket closed, as execve does."""
        if self.worker and self._give_up_at:  # its init sleeps until then, and keeps no deadline
            if not is_readable(self._program.fileno(), max(self._give_up_at - time.monotonic(), 0)):
                self._force("timeout")
                return
        expect(self._program, None)

    def receive(self, emit: Callable[[Event], None], stopped: Callable[[int], None]) -> None:
        report = wire.take_report(self._channel)
        for fd in report.fds:
            os.close(fd)
        match report:
            case "exit", status, reason, cpu_time, peak, largest:
                self.has_reported = True
                self._conclude(int(status), reason, float(cpu_time), int(peak), int(largest))
            case "event", kind, target, count:
                if kind == "syscall" and target.isdigit():
                    target = seccomp.call_name(int(target))
                emit(Event(time.time(), kind, target, kind not in ("syscall", "limit"), int(count)))
            case "stopped", number:
                stopped(int(number))
            case ("foreground",):
                self._hand_over_due = 0.0
            case _:  # the supervisor was killed, or has failed
                self._force(self.kill_reason or ("error" if report else "signaled"))

    def wait_for_report(self, emit: Callable[[Event], None]) -> None:
        """After `kill`, when there are no streams left to serve."""
        if is_readable(self.fileno(), GRACE):
            self.receive(emit, lambda number: None)
        else:
            self._force(self.kill_reason)

    def _conclude(self, status: int, reason: str, cpu: float, peak: int, largest: int) -> None:
        limit = self.enforcement.setup.memory
        if "memory" in self.enforcement.watched and limit and largest > limit:
            reason = reason or "memory"  # a peak that fell between two looks
        if self._watchdog:
            cpu, peak = max(cpu, self._watchdog.cpu_time), max(self._watchdog.peak_memory, largest)
        if reason:
            status = -_signal.SIGKILL
        reason = reason or ("signaled" if status < 0 else "exited")
        self.outcome = Outcome(status, reason, cpu, peak or largest)

    def tick(self, emit: Callable[[Event], None]) -> None:
        now = time.monotonic()
        if self._give_up_at is not None and now >= self._give_up_at:
            if is_readable(self.fileno()):
                return  # we were the slow one: its report is waiting
            self._force(self.kill_reason or "timeout")
        elif (
            self.enforcement.watched and not self.enforcement.setup.lasting and not self.kill_reason
        ):
            if self._watchdog is None:
                from jail.runners.watchdog import Watchdog

                self._watchdog = Watchdog(self)
            if exceeded := self._watchdog.look(emit):
                self.kill(exceeded)
            self.next_tick = time.monotonic() + WATCHDOG_INTERVAL
        else:
            self.next_tick = self._give_up_at

    def _force(self, reason: str) -> None:
        self._signal(self._program_fd, _signal.SIGKILL)
        self.kill_root()
        self.outcome = Outcome(-_signal.SIGKILL, reason)

    def signal(self, number: int) -> None:
        self._note_interrupt(number)
        self._signal(self._program_fd, number)

    def signal_group(self, number: int) -> None:
        self._note_interrupt(number)
        self.order("signal group", int(number))

    def _note_interrupt(self, number: int) -> None:
        """After the program's end, the caller may still be waiting for the gateway to deliver."""
        if self.outcome and number in _INTERRUPTS:
            self.kill_reason = self.kill_reason or "interrupted"

    def hand_over_terminal(self) -> None:
        self._hand_over_due = time.monotonic() + GRACE  # the answer is dropped if it finds no room
        self._ask_for_foreground()

    def _ask_for_foreground(self) -> None:
        self.order("foreground")

    def is_handing_over(self) -> bool:
        return time.monotonic() < self._hand_over_due

    def kill(self, reason: str = "signaled") -> None:
        """End the program and all that it started."""
        self.kill_reason = self.kill_reason or reason
        self._give_up_at = self.next_tick = time.monotonic() + GRACE
        self.order("kill", reason)

    def may_have_made_files(self) -> bool:
        """One call, where looking through the private folders takes a dozen."""
        return self.free_inodes is None or os.fstatvfs(self.layer).f_ffree != self.free_inodes

    def open_private(self, mount: Mount) -> int:
        """A new descriptor of one of the plan's private folders, which lie beside the layer."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        return os.open(f"../{mount.source}", flags, dir_fd=self.layer)

    def discard(self, pipes: Sequence[int]) -> None:
        """Have the supervisor read and drop what background processes still write."""
        self.order("discard", fds=pipes)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_program"):
            self._program.close()
