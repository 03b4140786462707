"""Where a warm worker's programs are forked.

    worker --- init <- - - - - - - - - program
       `------ nursery --- go-between ---'

A warm program keeps its memory, so that memory must never have seen an earlier run, as the worker's
has. The nursery is forked from the worker before its first jail, and is only ever sent descriptors.
It forks through a go-between in the jail's PID namespace, at whose end init adopts the program.
"""

from __future__ import annotations

import _signal
import os

from jail.kernel import landlock, lodger, process, rseq
from jail.launcher import cgroup, program, wire
from jail.launcher.steps import StepError, live_as, step
from jail.launcher.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.launcher.host_mounts import HostMounts
    from jail.launcher.init import Jail
    from jail.launcher.spec import Setup

_NAMESPACES = ("pid", "net", "ipc", "uts", "mnt")
_ALARM = _signal.SIGURG


class Nursery:
    def __init__(self, outside: HostMounts, setup: Setup, *inherited: wire.Socket) -> None:
        self._proc, self._setup, self._has_rules = outside.proc, setup, bool(outside.landlock)
        # Joining a network namespace that the launcher does not own would be refused.
        self._kinds = [kind for kind in _NAMESPACES if kind != "net" or not setup.host_network]
        self._born = 0
        with step("start the process that forks Python"):
            self.channel, theirs = wire.pair()
            self._pid = process.fork_into(0)
        if self._pid == 0:
            # Only these: a preloaded module's hook on fork may use descriptors of its own.
            for channel in (self.channel, *inherited):
                channel.close()
            live_as(lambda: self._serve(theirs), theirs)
        theirs.close()

    def close(self) -> None:
        self.channel.close()
        try:
            os.waitpid(self._pid, 0)
        except ChildProcessError:
            pass  # it died while SIGCHLD was ignored

    def ask_for_program(self, jail: Jail, caller: wire.Socket, supervisor: wire.Socket) -> None:
        """From init. The answer, on `channel`, is the program's pid."""
        fds = [os.open(f"self/ns/{kind}", os.O_RDONLY, dir_fd=self._proc) for kind in self._kinds]
        fds += [caller.fileno(), supervisor.fileno(), *jail.group.doors]
        fds += [jail.root.ruleset.fd] if jail.root.ruleset else []
        wire.order(self.channel, "fork", jail.has_time, fds=fds)

    def _serve(self, channel: wire.Socket) -> None:
        process.prctl(process.PR_SET_NAME, b"pyjail-nursery")
        self._rseq = rseq.find()
        while True:
            order, fds = wire.take_order(channel)
            if order[0] == "closed":
                return
            self._bear(fds, order[1])
            # Only now may a job start: a program must not meet a process that shares our memory.
            wire.report(channel, self._born)
            for fd in fds:
                os.close(fd)

    def _bear(self, fds: list[int], has_time: bool) -> None:
        process.setns(fds[0])
        pid = lodger.run(lambda: self._go_between(fds[1:], has_time), _ALARM)
        os.waitpid(pid, process.WAIT_FOR_ALL)

    def _go_between(self, fds: list[int], has_time: bool) -> None:
        os.setsid()  # or kill(0) from the jail would reach us
        self._born = os.fork()
        if self._born == 0:
            count = len(self._kinds) - 1
            caller = wire.adopt(fds[count])
            live_as(
                lambda: self._be_program(fds[:count], caller, fds[count + 1 :], has_time), caller
            )

    def _be_program(
        self, namespaces: list[int], caller: wire.Socket, fds: list[int], has_time: bool
    ) -> None:
        lodger.disarm(_ALARM)
        if self._rseq:
            rseq.register(*self._rseq)
        ruleset = landlock.Ruleset.adopt(fds.pop()) if self._has_rules else None
        with step("enter the jail's namespaces", "namespaces"):
            for namespace in namespaces:
                process.setns(namespace)
        cgroup.join(fds[1:])
        program.confine(self._setup, self._proc)
        filtering = self._setup.seccomp
        program.wait_and_run(caller, wire.adopt(fds[0]), filtering, ruleset, has_time=has_time)


class NursedSupervisor(Supervisor):
    def __init__(
        self, jail: Jail, channel: wire.Socket, nursery: Nursery, mounts: list[Any], complete: bool
    ) -> None:
        super().__init__(jail, channel)
        self._nursery, self._mounts, self._complete = nursery, mounts, complete

    def _start_process(self, caller: wire.Socket, handover: wire.Socket) -> int:
        self._nursery.ask_for_program(self._jail, caller, handover)
        self._jail.mount(self._mounts, complete=self._complete)
        answer = wire.take_report(self._nursery.channel)
        if len(answer) != 1:
            raise StepError("fork Python", 0, "gone")
        return int(answer[0])
