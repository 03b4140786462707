"""The helper processes of the landlock runner, which makes no namespace.

    caller --- keeper            outlives the rest, and kills whatever is left
       |          `- supervisor  as init is to a jail; also answers the calls in bare_calls.py
       |              `- program
       `--- a socket to each

No PID namespace ends with its init here. Instead, orphans go to the supervisor, and to the keeper
once the supervisor is gone; each of the two ends the run when the other dies.
"""

from __future__ import annotations

import _signal
import errno
import os
import resource
import select

from jail.kernel import handles, landlock, process, procfs
from jail.launcher import boot, cgroup, program, wire
from jail.launcher.host_mounts import HostMounts
from jail.launcher.init import Jail
from jail.launcher.landlock_only.calls import Calls
from jail.launcher.landlock_only.files import Files
from jail.launcher.spec import Setup
from jail.launcher.steps import live_as, step
from jail.launcher.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_PDEATHSIG = 1
_MAX_TASKS = 1 << 22


def keep(channel: wire.Socket) -> None:
    """The keeper's life: one run."""
    process.prctl(process.PR_SET_NAME, b"pyjail-keeper")
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    for number in (_signal.SIGINT, _signal.SIGCHLD):
        _signal.signal(number, _signal.SIG_DFL)
    # The program starts in the supervisor's process group, and a terminal signals whole groups.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    order, fds = wire.take_order(channel)
    if order[0] == "closed":
        return
    _, values, version, served = order
    setup, name = Setup(*values), f"{cgroup.prefix()}{os.getpid()}-1"
    line, layer, own = wire.adopt(fds[0]), fds[1], handles.pidfd_open(os.getpid())

    def supervise() -> None:
        channel.close()
        BareSupervisor(_build(setup, name, version, layer), line, own, served).run()

    with step("start a supervisor"):
        pid = os.fork()
    if pid == 0:
        live_as(supervise, line)
    line.close()
    try:
        poll = select.poll()
        for fd in (boot.CALLER_FD, channel.fileno(), handles.pidfd_open(pid)):
            poll.register(fd, select.POLLIN)
        poll.poll()
    finally:
        procfs.kill_all(_reap)
    parents = [parent for _, parent, _ in setup.cgroups]
    cgroup.remove(name, parents)
    for parent in parents:
        cgroup.sweep(parent)


def _reap() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


class BareJail(Jail):
    root: Files

    def serve(self, channel: wire.Socket, order: tuple[Any, ...], fds: list[int]) -> None:
        if order[0] == "signal tree":
            procfs.send(procfs.descendants(), order[1])
            return
        super().serve(channel, order, fds)

    def open_terminal(self, controlling: bool) -> tuple[int, int]:
        ends = super().open_terminal(controlling)
        self.root.ruleset.allow(self.terminal, landlock.DEVICES)  # for `> /dev/stdout`
        return ends


def _build(setup: Setup, name: str, version: int, layer: int) -> BareJail:
    """Become the supervisor. It acts for the program, so it must have no greater powers."""
    process.prctl(process.PR_SET_NAME, b"pyjail-init")
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    os.setsid()
    outside, group = HostMounts(False, boot.CALLER_FD), cgroup.Group(name, setup)
    with step("drop privileges"):
        os.setresgid(*[os.getegid()] * 3)
        os.setresuid(*[os.geteuid()] * 3)
        try:
            process.drop_privileges()
        except PermissionError:  # the bounding set is not ours to change, and now grants nothing
            process.set_capabilities(0)
            process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
    with step("create the Landlock rules"):
        # This grants every file, yet closes /proc/PID/root of the host's processes: a path that the
        # program hands us cannot lead into another mount namespace, where names mean other files.
        own = landlock.Ruleset(version, landlock.SCOPE_SIGNAL)
        own.allow(os.open("/", os.O_PATH), landlock.WRITE)
        own.enforce()
        return BareJail(outside, setup, group, Files(version, layer))


class BareSupervisor(Supervisor):
    _jail: BareJail

    def __init__(
        self, jail: BareJail, channel: wire.Socket, keeper: int, served: dict[int, str]
    ) -> None:
        super().__init__(jail, channel)
        self._events = Calls(channel, jail.setup.seccomp, served, jail.root)
        self._watch(keeper, self._abandoned)

    def _fork_program(self) -> None:
        setup = self._jail.setup
        by_cgroup = any("processes" in limits for _, _, limits in setup.cgroups)
        self._most_tasks = None
        if setup.processes and not by_cgroup:
            with step("count this user's processes"):
                if others := _tasks_of_this_user():
                    self._most_tasks = others + setup.processes
        super()._fork_program()
        self._jail.root.show_process(self._pid)

    def _be_program(self, caller: wire.Socket, handover: wire.Socket) -> None:
        jail = self._jail
        jail.group.join()
        with step("confine the program"):
            program.forgo_huge_pages(jail.setup)
            process.prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
            process.prctl(process.PR_SET_DUMPABLE, 1)  # or its calls could not be read
            with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
                file.write(b"1000")
            ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            if self._most_tasks and not 0 <= ceiling < self._most_tasks:
                resource.setrlimit(resource.RLIMIT_NPROC, (self._most_tasks,) * 2)
        program.wait_and_run(caller, handover, jail.setup.seccomp, jail.root.ruleset)

    def _count_tasks(self) -> int:
        return sum(task.threads for task in procfs.descendants())

    def _signal_group(self, number: int) -> None:
        tree = procfs.descendants()
        groups = [task.group for task in tree if task.pid == self._pid]
        procfs.send([task for task in tree if task.group in groups], number)

    def _kill_all(self) -> None:
        procfs.kill_all(lambda: self._collect(os.WNOHANG))


def _tasks_of_this_user() -> int:
    """What RLIMIT_NPROC counts already, or 0 if it does not bind this user.

    /proc cannot tell, since it hides those outside a container. So try limits until a fork works.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    top = _MAX_TASKS if hard == resource.RLIM_INFINITY else hard

    def can_fork(limit: int) -> bool:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, hard))
        try:
            pid = os.fork()
        except BlockingIOError:
            return False
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        return True

    low, high = 0, 1
    while not can_fork(high):
        if high >= top:
            raise OSError(errno.EAGAIN, "")
        low, high = high, min(high * 2, top)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if can_fork(middle) else (middle, high)
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    return low
