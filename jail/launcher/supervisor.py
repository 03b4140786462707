"""The parent of one program: it reaps, keeps the deadline, and reports how the program ended."""

from __future__ import annotations

import _signal
import os
import resource
import select
import time

from jail.kernel import handles, process
from jail.launcher import program, wire
from jail.launcher.container import driver
from jail.launcher.events import Events
from jail.launcher.steps import live_as, step
from jail.launcher.tracing.limit_probe import LimitProbe, tasks_in_namespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from jail.launcher.init import Jail

TICK = 0.1  # seconds between looks at the counters, and only while a job runs


class Supervisor:
    """As init, it ends the whole jail with the program. In a sandbox, only this call."""

    def __init__(self, jail: Jail, channel: wire.Socket, *meanwhile: Callable[[], None]) -> None:
        """`meanwhile` is the rest of the set-up, done while the program confines itself."""
        self._jail, self._channel, self._meanwhile = jail, channel, list(meanwhile)
        self._events = Events(channel, jail.setup.seccomp)
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._deadline: float | None = None
        self._next_tick: float | None = None  # None until the job starts
        self._status: int | None = None
        self._reason = ""
        self._counted = {"oom": 0, "refused": 0}
        self._disk_was_full = False
        self._disks = [jail.root.layer]
        self._probe: LimitProbe | None = None  # None until the job starts
        self._has_caller = self._has_children = True

    def run(self) -> None:
        self._terminal = self._new_terminal(True) if self._jail.setup.terminal else None
        self._watch(self._channel.fileno(), self._obey)
        self._watch(self._jail.outside.caller, self._abandoned)
        self._watch(process.child_signals(), self._reap)
        self._fork_program()
        self._rehearse()
        while self._status is None:
            self._turn()
        if self._has_children and (self._reason or not self._jail.setup.lasting):
            self._kill_all()
        self._report()
        # Whoever lets go of the jail last pays for taking it down, and that should not be the
        # caller. In a sandbox, what the call left running also needs its denied calls answered,
        # and its output may have been handed to another call's process.
        self._deadline = self._next_tick = None
        while self._has_caller or self._collect(os.WNOHANG) or self._is_discarding():
            self._turn()

    def _rehearse(self) -> None:
        """Touch now the pages that the ending will touch: see `program.rehearse`."""
        if self._jail.has_time:
            self._collect(os.WNOHANG)
            self._jail.group.count("peak")
            self._jail.group.count("oom")
            repr((_used(), os.fstatvfs(self._jail.root.layer).f_bavail))

    def _fork_program(self) -> None:
        with step("start the program's process", "namespaces"):
            for_caller, theirs = wire.pair()
            wire.ask_for_senders(for_caller)
            self._handover, handover = wire.pair()
            self._pid = self._start_process(theirs, handover)
        theirs.close()
        handover.close()
        if self._meanwhile:
            self._meanwhile.pop()()
        self._watch(self._handover.fileno(), self._take_listener)
        fds = [
            handles.pidfd_open(os.getpid()),
            self._jail.root.layer,
            handles.pidfd_open(self._pid),
        ]
        wire.report(self._channel, "ready", fds=[*fds, for_caller.fileno()])
        for_caller.close()

    def _start_process(self, caller: wire.Socket, handover: wire.Socket) -> int:
        if (pid := os.fork()) == 0:
            live_as(lambda: self._be_program(caller, handover), caller)
        return pid

    def _be_program(self, caller: wire.Socket, handover: wire.Socket) -> None:
        (driver if self._jail.hosts_runtime else program).main(self._jail, caller, handover)

    def _watch(self, fd: int, handler: Callable[[int], None]) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN)

    def _forget(self, fd: int) -> None:
        del self._handlers[fd]
        self._poll.unregister(fd)

    def _turn(self) -> None:
        wait = None if self._next_tick is None else max(self._next_tick - time.monotonic(), 0) * 1e3
        program = self._pid
        for fd, happened in self._poll.poll(wait):
            if happened & select.POLLIN or fd == self._channel.fileno():
                self._handlers[fd](fd)
            else:
                self._forget(fd)
            if program != self._pid:
                break  # the other descriptors were those of its predecessor
        if self._next_tick is not None and self._status is None:
            if time.monotonic() >= self._next_tick:
                self._tick()

    def _take_listener(self, fd: int) -> None:
        for listener in wire.take_report(self._handover).fds:
            self._watch(listener, self._events.answer)
        self._forget(fd)

    def _obey(self, fd: int) -> None:
        order, fds = wire.take_order(self._channel)
        match order:
            case "start", timeout, rlimits:
                self._probe = probe = LimitProbe(
                    self._jail.setup, rlimits, self._disks, self._count_tasks, self._note_limit
                )
                self._events.before_call = probe.before_call
                now = time.monotonic()
                self._deadline = None if timeout is None else now + timeout
                self._next_tick = now + min(TICK, probe.rest(), timeout or TICK)
                if self._jail.setup.lasting:  # what earlier calls ran into is not this one's
                    self._counted = {name: self._jail.group.count(name) for name in self._counted}
            case "kill", reason:
                self._end(reason)
            case "terminal", controlling:
                self._open_terminal(controlling)
            case "signal all", number:
                signal_all(number)
            case "signal group", number:
                self._signal_group(number)
            case ("foreground",):
                self._hand_over_terminal()
                self._tell("foreground")
            case ("discard",):
                for pipe in fds:
                    self._watch(pipe, self._discard)
            case ("closed",):
                self._abandoned(fd)
            case _:
                self._jail.serve(self._channel, order, fds)

    def _new_terminal(self, controlling: bool) -> tuple[int, int]:
        with step("open a terminal"):
            return self._jail.open_terminal(controlling)

    def _open_terminal(self, controlling: bool) -> None:
        ends = self._terminal or self._new_terminal(controlling)
        wire.report(self._channel, "terminal", fds=ends)
        os.close(ends[0])
        if (
            controlling and not self._terminal
        ):  # a process gets that only from its parent, at the fork
            os.kill(self._pid, _signal.SIGKILL)
            os.waitpid(self._pid, 0)
            if self._handover.fileno() in self._handlers:
                self._forget(self._handover.fileno())
            self._fork_program()

    def _signal_group(self, number: int) -> None:
        try:
            group = os.getpgid(self._pid)
            os.kill(0 if group == os.getpgrp() else -group, number)  # init ignores its own
        except ProcessLookupError:
            pass

    def _hand_over_terminal(self) -> None:
        try:
            os.tcsetpgrp(self._jail.terminal, os.getpgid(self._pid))
        except OSError:
            return  # it has taken the terminal itself, or has ended
        self._signal_group(_signal.SIGCONT)

    def _abandoned(self, fd: int) -> None:
        self._forget(fd)
        self._has_caller = False
        self._end("interrupted")

    def _discard(self, pipe: int) -> None:
        """A server that outlives its call would die of SIGPIPE if nobody read its output."""
        try:
            if not os.read(pipe, 1 << 16):
                self._forget(pipe)
        except OSError:
            self._forget(pipe)

    def _is_discarding(self) -> bool:
        return self._jail.setup.lasting and self._discard in self._handlers.values()

    def _tick(self) -> None:
        now = time.monotonic()
        if self._deadline is not None and now >= self._deadline:
            self._end("timeout")
        elif exceeded := self._look_at_limits():
            self._end(exceeded)
        rest = min(TICK, self._probe.rest()) if self._probe else TICK
        self._next_tick = min(now + rest, self._deadline or now + rest)
        self._events.flush()

    def _count_tasks(self) -> int:
        """What RLIMIT_NPROC counts of the program's."""
        return tasks_in_namespace()

    def _note_limit(self, limit: str) -> None:
        self._disk_was_full |= limit == "disk"
        self._events.note("limit", limit)

    def _look_at_limits(self) -> str:
        """Note the limits that only made a call fail. Return one that must end the run."""
        jail = self._jail
        refused = jail.group.count("refused") - self._counted["refused"]
        if refused:
            self._counted["refused"] += refused
            self._events.note("limit", "processes", refused)
        if self._probe:
            self._probe.look()
        if jail.group.count("oom") > self._counted["oom"]:
            return "memory"
        limit = jail.setup.cpu_time
        if limit and cpu_spent(jail) >= limit:
            return "cpu_time"
        return ""

    def _end(self, reason: str) -> None:
        if self._status is None:
            self._reason = self._reason or reason
            self._kill_all()

    def _reap(self, signals: int) -> None:
        os.read(signals, 4096)
        self._has_children = self._collect(os.WNOHANG | os.WUNTRACED)

    def _collect(self, flags: int) -> bool:
        """Reap children. Return whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, flags)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if os.WIFSTOPPED(status):
                if pid == self._pid:
                    self._tell("stopped", os.WSTOPSIG(status))
                continue
            if pid == self._pid and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)

    def _kill_all(self) -> None:
        """Nothing may still be writing when the caller reads the changes."""
        if os.getpid() == 1:
            signal_all(_signal.SIGKILL)
            self._collect(0)
            return
        while self._collect(os.WNOHANG):  # orphans come to us, so each round reaches deeper
            for pid in children():
                os.kill(pid, _signal.SIGKILL)
            time.sleep(0.001)

    def _report(self) -> None:
        ending = self._ending()
        if self._probe:
            self._probe.finish()
        self._events.flush(wait=True)
        self._tell("exit", *ending)

    def _ending(self) -> tuple[object, ...]:
        exceeded = self._look_at_limits()
        cpu_time, largest = _used()
        peak = 0 if self._jail.setup.lasting else self._jail.group.count("peak")
        return self._status, self._reason or exceeded, cpu_time, peak, largest

    def _tell(self, *fields: object) -> None:
        try:
            wire.report(self._channel, *fields, wait=fields[0] == "exit")
        except OSError:
            pass  # the caller has gone, or has yet to read the last such report


def cpu_spent(jail: Jail) -> float:
    """What counts against `cpu_time`. With no cgroup, only the reaped children tell of it."""
    return max(jail.group.cpu_time(), _used()[0])


def _used() -> tuple[float, int]:
    """Of the children that have been reaped: their CPU time, and the memory of the largest."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    # The resident size counts mapped files too, but those come in many pages to a fault.
    largest = min(usage.ru_maxrss * 1024, usage.ru_minflt * resource.getpagesize())
    return round(usage.ru_utime + usage.ru_stime, 6), largest


def signal_all(number: int) -> None:
    """From init, this reaches every other process in the jail at once."""
    try:
        os.kill(-1, number)
    except ProcessLookupError:
        pass


def children() -> list[int]:
    own, found = os.getpid(), []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b") ")[2].split()[1]) == own:
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found
