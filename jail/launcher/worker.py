"""A worker: it stays, and lends its memory to the init of one jail after another.

    launcher --- worker --- init --- program

A jail made this way forks no Python, unless its program is Python: see nursery.py. The program
borrows the same memory until its `execve`, and init sleeps meanwhile. So a worker is only for runs
that ask nothing of init before they start, apart from their last mounts.
"""

from __future__ import annotations

import _signal
import gc
import os
import select

from jail.kernel import handles, lodger, process
from jail.launcher import cgroup, init, program, wire
from jail.launcher.nursery import NursedSupervisor, Nursery
from jail.launcher.spec import Job, Setup
from jail.launcher.steps import StepError, report_failure, step
from jail.launcher.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.launcher.host_mounts import HostMounts
    from jail.launcher.root import Template

_IGNORED = (_signal.SIGCONT, _signal.SIGCHLD, _signal.SIGWINCH)  # not SIGURG, which is an alarm
_HARMFUL = process.ALL_SIGNALS - sum(1 << number - 1 for number in _IGNORED)


class Worker:
    def __init__(
        self, control: wire.Socket, outside: HostMounts, template: Template, name: str
    ) -> None:
        self._control, self._outside, self._template, self._name = control, outside, template, name
        self._setup = Setup(*wire.take_order(control)[0][1])
        self._nursery: Nursery | None = None
        process.prctl(process.PR_SET_NAME, b"pyjail-worker")
        os.set_inheritable(outside.caller, False)  # a program holds it until it starts
        gc.disable()
        with step("start a worker", "worker"):
            lodger.reserve_stack()
            self._oom_score = _OomScore(outside.proc)

    def run(self, channel: wire.Socket) -> None:
        """Serve `channel`, and then each that the caller sends."""
        if program.preloaded:
            self._nursery = Nursery(self._outside, self._setup, self._control, channel)
        while self._serve(channel) and (fds := _next_order(self._control, self._outside.caller)[1]):
            channel = wire.adopt(fds[0])
        if self._nursery:
            self._nursery.close()

    def _serve(self, channel: wire.Socket) -> bool:
        """Whether the jail has left nothing in the next one's way."""
        with step("share memory with a jail's init", "worker"):
            pid = lodger.run(lambda: self._be_init(channel), _signal.SIGURG, process.CLONE_NEWPID)
        channel.close()
        os.waitpid(pid, process.WAIT_FOR_ALL)
        # The kernel makes a dying PID 1 ignore it, and our handlers were that process's too.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        return cgroup.remove(self._name, [parent for _, parent, _ in self._setup.cgroups])

    def _be_init(self, channel: wire.Socket) -> None:
        try:
            self._build_and_supervise(channel)
        except Exception as error:
            report_failure(channel, error)
        gc.collect()  # while its sockets' numbers still mean those sockets

    def _build_and_supervise(self, channel: wire.Socket) -> None:
        order, _ = wire.take_order(channel)
        if order[0] == "closed":
            return
        _, _, mounts, complete, has_time = order
        jail = init.build(self._outside.for_one_jail(), self._template, self._setup, self._name)
        jail.has_time = has_time
        if self._nursery:
            NursedSupervisor(jail, channel, self._nursery, mounts, complete).run()
        else:
            jail.mount(mounts, complete=complete)
            _LendingSupervisor(jail, channel, complete, self._oom_score).run()


class _OomScore:
    """All who share memory share this too. So when a program raises its own, it raises ours."""

    def __init__(self, proc: int) -> None:
        self._fd = os.open("self/oom_score_adj", os.O_RDWR, dir_fd=proc)
        self._usual = os.read(self._fd, 16)

    def restore(self) -> None:
        try:
            os.write(self._fd, self._usual)
        except ProcessLookupError:
            pass  # the worker was killed, and the run may still end well


class _LendingSupervisor(Supervisor):
    def __init__(
        self, jail: init.Jail, channel: wire.Socket, complete: bool, oom_score: _OomScore
    ) -> None:
        super().__init__(jail, channel)
        self._complete = complete
        self._oom_score: _OomScore | None = oom_score

    def _fork_program(self) -> None:
        """It returns only when the program has started, or never will."""
        with step("start the program's process", "namespaces"):
            self._handover, theirs = wire.pair()
            self._watch(self._handover.fileno(), self._take_listener)
            self._pid = lodger.run(self._lodge(theirs.fileno()), _signal.SIGCHLD)
        theirs.close()
        self._has_children = self._collect(os.WNOHANG | os.WUNTRACED)  # its signal may be lost

    def _rehearse(self) -> None:
        """The program is running already, and its ending will find all this in the CPU's caches."""
        if self._jail.has_time and self._status is None:
            repr(self._ending())

    def _tick(self) -> None:
        # No sooner: we are woken just before execve lets go of our memory, and so of our score.
        if self._oom_score:
            self._oom_score.restore()
            self._oom_score = None
        super()._tick()

    def _lodge(self, handover: int) -> lodger.Life:
        # One that the caller passes on must wait until there is no Python for it to cut short.
        process.mask_signals(process.BLOCK, process.ALL_SIGNALS)
        process.prctl(process.PR_SET_NAME, b"pyjail-spare")
        for_caller, caller = wire.pair()
        supervisor = wire.adopt(handover)
        try:
            if job := self._await_job(for_caller, caller, supervisor):
                execution = lodger.Execution(job.argv, [*map(b"=".join, job.env.items())])
                paths, codes = program.candidates(job), []
                # A descriptor that the job passes may have taken the pidfd's number.
                alive = self._jail.outside.caller
                if _next_order(caller, None if max((0, *job.fds)) > 2 else alive)[0] != ("go",):
                    return
                for path in paths:
                    yield execution.of(path)
                    codes.append(execution.errno())
                raise program.cannot_execute(codes)
        except Exception as error:
            report_failure(caller, error)
        finally:
            for channel in (for_caller, caller, supervisor):
                channel.detach()

    def _await_job(
        self, for_caller: wire.Socket, caller: wire.Socket, supervisor: wire.Socket
    ) -> Job | None:
        """Speak for init, which sleeps, and then become the program."""
        jail, alive = self._jail, self._jail.outside.caller
        wire.ask_for_senders(for_caller)
        fds = [handles.pidfd_open(1), jail.root.layer, handles.pidfd_open(os.getpid())]
        wire.report(self._channel, "ready", fds=[*fds, for_caller.fileno()], sender=1)
        for_caller.close()
        jail.group.join()
        if not self._complete:  # mounting takes the privileges that we are about to drop
            wire.report(caller, "ready")
            order, _ = _order_for_spare(self._channel, alive)
            if order[0] == "closed":
                return None
            if order[0] != "mount":
                raise StepError("start a program before its files are mounted", 0)
            try:
                jail.serve(self._channel, order, [])
            except Exception as error:
                report_failure(self._channel, error)
                return None
        program.confine(jail.setup, jail.outside.proc)
        program.enforce(jail.root.ruleset)
        program.get_ready(caller, supervisor, jail.setup.seccomp, keep=alive)
        if self._complete:
            wire.report(caller, "ready")
        return program.take_on(*_order_for_spare(caller, alive), caller, supervisor)


def _order_for_spare(channel: wire.Socket, caller: int) -> tuple[tuple[Any, ...], list[int]]:
    """A signal that comes before the order would lie in wait for the job. So the spare leaves."""
    signals = process.watch_signals(_HARMFUL)
    try:
        return _next_order(channel, caller, signals)
    finally:
        os.close(signals)


def _next_order(
    channel: wire.Socket, caller: int | None, *wakers: int
) -> tuple[tuple[Any, ...], list[int]]:
    """The socket alone would not tell of the caller's death, if a child of the caller shares it."""
    if caller is None:
        return wire.take_order(channel)
    poll = select.poll()
    for fd in (channel.fileno(), caller, *wakers):
        poll.register(fd, select.POLLIN)
    ready = dict(poll.poll())
    has_order = channel.fileno() in ready and caller not in ready
    return wire.take_order(channel) if has_order else (("closed",), [])
