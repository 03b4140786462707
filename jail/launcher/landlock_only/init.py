"""The init of a run that has no namespaces. It also makes the calls in calls.py for the program."""

from __future__ import annotations

import _signal
import errno
import os
import resource

from jail.kernel import landlock, process, procfs
from jail.launcher.build import Jail
from jail.launcher.cgroup import Cgroups
from jail.launcher.confine import Confinement
from jail.launcher.init import Init
from jail.launcher.landlock_only.calls import Calls
from jail.launcher.landlock_only.files import Files
from jail.launcher.spec import unpack_mounts
from jail.launcher.steps import step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.launcher import wire
    from jail.launcher.spec import Setup

_PR_SET_PDEATHSIG = 1
_MAX_TASKS = 1 << 22


def build(setup: Setup, name: str, version: int, layer: int) -> LandlockJail:
    """Become init. It acts for the program, so it must have no greater powers."""
    process.prctl(process.PR_SET_NAME, b"pyjail-init")
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    os.setsid()
    cgroups = Cgroups(name, setup)
    cgroups.counters.pop("lock", None)  # the reaper removes them as soon as init has gone
    with step("drop privileges"):
        os.setresgid(*[os.getegid()] * 3)
        os.setresuid(*[os.geteuid()] * 3)
        process.drop_privileges()
    with step("create the Landlock rules"):
        # This grants every file, yet closes /proc/PID/root of the host's processes: a path that the
        # program hands us cannot lead into another mount namespace, where names mean other files.
        own = landlock.Ruleset(version, landlock.SCOPE_SIGNAL)
        own.allow(os.open("/", os.O_PATH), landlock.WRITE)
        own.enforce()
        return LandlockJail(setup, layer, cgroups, Files(version))


class LandlockJail(Jail):
    is_complete = False

    def __init__(self, setup: Setup, layer: int, cgroups: Cgroups, files: Files) -> None:
        super().__init__(setup, [layer], cgroups.counters)
        self.files, self._cgroups = files, cgroups
        self._most_tasks = 0
        if setup.processes and "processes" in setup.sampled:
            with step("count this user's processes"):
                others = _tasks_of_this_user()
            self._most_tasks = others and others + setup.processes

    def mount(self, mounts: list[tuple[Any, ...]], *, complete: bool) -> None:
        self.files.add(unpack_mounts(mounts))

    def confinement(self) -> Confinement:
        """Called in the program's process, whose entries in /proc exist only from now on."""
        with step("confine the program"):
            self.files.show_process(os.getpid())
            process.prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
            ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            if self._most_tasks and not 0 <= ceiling < self._most_tasks:
                resource.setrlimit(resource.RLIMIT_NPROC, (self._most_tasks,) * 2)
            proc = os.open("/proc", os.O_PATH)
        return Confinement(
            self.setup,
            proc,
            cgroup_fds=self._cgroups.join_fds,
            ruleset=self.files.ruleset,
        )

    def forked(self, pid: int) -> None:
        """The program closes its descriptors of those entries, so init holds them open."""
        self.files.show_process(pid)

    def count_tasks(self) -> int:
        return sum(found.threads for found in procfs.descendants(os.getpid()))

    def signal_group(self, group: int, number: int) -> None:
        procfs.send([p for p in procfs.descendants(os.getpid()) if p.group == group], number)

    def open_terminal(self, controlling: bool) -> tuple[int, int]:
        ends = super().open_terminal(controlling)
        self.files.ruleset.allow(self.terminal, landlock.DEVICES)  # for `> /dev/stdout`
        return ends


class LandlockInit(Init):
    def __init__(
        self, jail: LandlockJail, channel: wire.Socket, reaper: int, served: dict[int, str]
    ) -> None:
        """`reaper` is a pidfd."""
        super().__init__(jail, channel, Calls(channel, jail.setup, served, jail.files))
        self._handlers[reaper] = self._abandoned

    def _abandoned(self, fd: int) -> None:
        del self._handlers[fd]
        self._carry_out(("closed",), [])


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
