"""PID 1 of a container that a driver has started: see runtime.py.

A runtime reports a signal, a missing program and its own failure all as exit statuses, and passes
on only three descriptors. So the job comes over a socket, and the truth goes back the same way.
Limits and the deadline are kept from outside, and need nothing from this process.
"""

from __future__ import annotations

import _signal
import _socket
import os
import resource
import select
import time

from jail.kernel import landlock, process, seccomp
from jail.launcher import identity, program, wire
from jail.launcher.container import gvisor
from jail.launcher.container.spec import SOCKET, Confinement
from jail.launcher.spec import Job
from jail.launcher.steps import live_as, step

_TICK = 0.1


def connect() -> wire.Socket:
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    channel.connect(SOCKET)
    process.prctl(process.PR_SET_DUMPABLE, 0)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    return channel


def main() -> None:
    channel = connect()
    live_as(lambda: Init(channel).run(), channel)


class _LentRuleset(landlock.Ruleset):
    def __init__(self, fd: int) -> None:
        self.fd = fd


class Init:
    def __init__(self, channel: wire.Socket) -> None:
        self._channel = channel
        (_, values, doors), lent = wire.take_order(channel)
        self._confinement = Confinement(*values)
        self._own_kernel = not lent
        self._supervisor = wire.adopt(lent[0]) if lent else wire.pair()[0]
        self._proc = lent[1] if lent else os.open("/proc", os.O_RDONLY)
        self._doors, rules = lent[2 : 2 + doors], lent[2 + doors :]
        self._ruleset = _LentRuleset(rules[0]) if rules else None
        self._limit = self._confinement.processes
        self._on_terminal: list[int] = []
        self._terminal = self._pid = -1
        self._status: int | None = None
        self._next_count = 0.0
        self._traces = self._own_kernel and gvisor.is_needed()

    def run(self) -> None:
        if self._own_kernel:
            with step("make /dev read-only"):
                gvisor.protect_dev()
        self._rehearse()
        wire.report(self._channel, "ready")
        signals = process.child_signals()
        poll = select.poll()
        for fd in (self._channel.fileno(), signals):
            poll.register(fd, select.POLLIN)
        while self._status is None:
            for fd, _ in poll.poll(_TICK * 1000 if self._limit else None):
                if fd == signals:
                    os.read(signals, 4096)
                    self._collect(os.WNOHANG | os.WUNTRACED)
                elif not self._obey():
                    return
            if self._status is not None or time.monotonic() >= self._next_count:
                self._count_threads()
        _kill(-1, _signal.SIGKILL)
        self._collect(0)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_time = used.ru_utime + used.ru_stime
        wire.report(self._channel, "exit", self._status, cpu_time, used.ru_maxrss * 1024)

    def _rehearse(self) -> None:
        """Find out that a program can be confined here while another runtime can still be tried."""
        pid = os.fork()
        if pid == 0:
            live_as(self._confine, self._channel)
        if os.waitpid(pid, 0)[1]:
            os._exit(1)

    def _confine(self) -> None:
        """The runtime's root is the only user that it can map, so the program goes one further."""
        with step("create a user namespace"):
            if self._own_kernel:  # gVisor has no `setgroups` file
                process.unshare(process.CLONE_NEWUSER)
                process.prctl(process.PR_SET_DUMPABLE, 1)
                for name, inside in zip(("uid", "gid"), self._confinement.user, strict=True):
                    identity.write(self._proc, f"self/{name}_map", f"{inside} 0 1")
            else:
                identity.enter_user_namespace(self._proc, self._confinement.user)
        with step("drop privileges"):
            process.drop_privileges()
            if self._confinement.underneath:
                seccomp.load(self._confinement.underneath, listen=False)
            if self._traces:
                seccomp.load(gvisor.tracing_filter(), listen=False)

    def _be_program(self, parent: wire.Socket) -> None:
        with step("join the cgroup", "cgroup"):
            for door in self._doors:
                os.write(door, b"0")
        self._confine()
        program.wait_and_run(parent, self._supervisor, self._confinement.seccomp, self._ruleset)

    def _obey(self) -> bool:
        order, fds = wire.take_order(self._channel)
        match order:
            case "terminal", numbers:
                self._on_terminal = numbers
            case "job", values:
                self._start(Job(*values), fds)
            case _ if self._pid < 0:
                pass
            case "signal", number:
                _kill(self._pid, number)
            case "signal group", number:
                _kill(-os.getpgid(self._pid), number)
            case "signal terminal", number if self._terminal >= 0:
                _kill(-os.tcgetpgrp(self._terminal), number)
            case ("foreground",):
                self._hand_over_terminal()
                wire.report(self._channel, "foreground")
        return bool(order[0] != "closed")

    def _start(self, job: Job, fds: list[int]) -> None:
        for index, number in enumerate(job.fds):
            # gVisor treats only the terminal that it was started on as one.
            if self._own_kernel and number in self._on_terminal:
                os.dup2(0, fds[index])
            if number == job.terminal:
                self._terminal = os.dup(fds[index])
                if not self._own_kernel:
                    process.take_terminal(self._terminal)
        near, far = wire.pair()
        self._pid = os.fork()
        if self._pid == 0:
            live_as(lambda: self._be_program(far), far)
        far.close()
        self._supervisor.close()
        answer = wire.take_report(near)
        if answer == ("ready",):
            if self._traces:
                with step("trace the program"):
                    gvisor.follow(self._pid)
            # In a group of its own, since under gVisor a signal to ours could end us.
            wire.order(near, "job", job._replace(new_group=True)._values(), fds=fds)
            answer = wire.take_report(near)
        for fd in fds:
            os.close(fd)
        wire.report(self._channel, *answer or ("running",))

    def _hand_over_terminal(self) -> None:
        try:
            os.tcsetpgrp(self._terminal, os.getpgid(self._pid))
        except OSError:
            return  # it has taken the terminal itself
        _kill(-os.getpgid(self._pid), _signal.SIGCONT)

    def _collect(self, flags: int) -> None:
        try:
            while (found := os.waitpid(-1, flags | gvisor.WAIT_ALL))[0]:
                pid, status = found
                if not os.WIFSTOPPED(status):
                    if pid == self._pid:
                        self._status = os.waitstatus_to_exitcode(status)
                elif not (self._traces and gvisor.resume(pid, status)) and pid == self._pid:
                    wire.report(self._channel, "stopped", os.WSTOPSIG(status))
        except ChildProcessError:
            pass

    def _count_threads(self) -> None:
        """An rlimit refuses a fork without telling anyone, so look whether it has been reached."""
        self._next_count = time.monotonic() + _TICK
        if self._limit is None or self._pid < 0:
            return
        others = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        if sum(map(_threads, others)) >= self._limit:
            self._limit = None
            wire.report(self._channel, "full")


def _threads(pid: str) -> int:
    try:
        return len(os.listdir(f"/proc/{pid}/task"))
    except OSError:
        return 0


def _kill(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
