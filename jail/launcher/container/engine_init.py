"""PID 1 of a podman or docker container: a jail's supervisor, within the engine's walls."""

from __future__ import annotations

import errno
import os

from jail.kernel import landlock, process, seccomp
from jail.launcher import cgroup, identity, program, wire
from jail.launcher.container.init import connect
from jail.launcher.container.spec import OURS, Engagement
from jail.launcher.init import Jail
from jail.launcher.spec import TOOLS_SOCKET, Setup, most_files
from jail.launcher.steps import StepError, live_as, step
from jail.launcher.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CGROUPS = "/sys/fs/cgroup"
_CONTROLLERS = {"memory": "memory", "processes": "pids", "cpus": "cpu", "cpu_time": "cpuacct"}


def main() -> None:
    channel = connect()
    live_as(lambda: _serve(channel), channel)


def _serve(channel: wire.Socket) -> None:
    terms = Engagement(*wire.take_order(channel)[0][1])
    setup = Setup(*terms.setup)
    _check_walls(terms)
    with step("open the container's private folders"):
        disks = [os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in terms.private]
        for path, text in terms.links.items():
            if os.access(os.path.dirname(path), os.W_OK):
                os.symlink(text, path)
        for path, (data, mode) in terms.files.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
    parts: Any = _Parts(disks[terms.private.index(terms.layer)], _ruleset(terms, setup))
    jail = Jail(parts, setup, _EnginesGroup(setup), parts)
    env = [f"{name}={value}" for name, value in os.environ.items()]
    wire.report(channel, "started", *env, fds=disks)
    _EnginesSupervisor(jail, channel, disks, terms.underneath).run()


def _check_walls(terms: Engagement) -> None:
    """An engine mounts by path, some time after the path was checked."""
    for path, inode in terms.granted.items():
        status = os.stat(path)
        if inode not in (None, (status.st_dev, status.st_ino)):
            raise StepError(f"mount {path}", errno.ESTALE)


class _Parts:
    """Stands in for a jail's `outside` and `root`."""

    def __init__(self, layer: int, ruleset: landlock.Ruleset | None) -> None:
        self.layer, self.ruleset = layer, ruleset
        # Never readable. The socket tells of the caller's death, and so does the keeper.
        self.caller = os.pipe()[0]


def _ruleset(terms: Engagement, setup: Setup) -> landlock.Ruleset | None:
    """Takes away what an engine adds unasked: the host's /sys, and an image's volumes."""
    if not (version := landlock.abi()):
        return None
    scopes = landlock.SCOPE_SIGNAL
    scopes |= 0 if setup.host_network else landlock.SCOPE_ABSTRACT_UNIX_SOCKET
    tops = {f"/{name}" for name in os.listdir("/")} - {"/sys", OURS}
    rights = dict.fromkeys([*tops, "/sys/devices/system/cpu"], landlock.READ)
    rights |= {"/": landlock.READ_DIR, "/dev": landlock.DEVICES}
    rights[os.path.dirname(TOOLS_SOCKET)] = landlock.RESOLVE_UNIX
    rights |= dict.fromkeys(terms.private, landlock.WRITE)
    rights |= dict.fromkeys(terms.granted, landlock.WRITE | landlock.RESOLVE_UNIX)
    with step("create the Landlock rules"):
        ruleset = landlock.Ruleset(version, scopes)
        for path in filter(os.path.exists, rights):
            ruleset.allow(fd := os.open(path, os.O_PATH), rights[path])
            os.close(fd)
    return ruleset


class _EnginesGroup(cgroup.Group):
    """The container's own cgroup. An engine drops a limit that it cannot set, so check each."""

    def __init__(self, setup: Setup) -> None:
        self.doors, self._counters = [], {}
        wanted = setup._replace(processes=setup.processes and setup.processes + 1)  # with us
        for version, _, limits in setup.cgroups:
            for limit in limits:
                with step(f"find the engine's limit on {limit}"):
                    path = _CGROUPS if version == 2 else f"{_CGROUPS}/{_CONTROLLERS[limit]}"
                    self._adopt(os.open(path, os.O_PATH), limit, version, wanted)
        self._before = super().cpu_time()

    def _adopt(self, folder: int, limit: str, version: int, setup: Setup) -> None:
        for file, value, required in cgroup._settings(limit, version, setup):
            if required and file != "memory.oom.group":
                found = os.read(os.open(file, os.O_RDONLY, dir_fd=folder), 100).split()[0]
                if not found.isdigit() or int(found) > int(str(value).split()[0]):
                    raise OSError(errno.ENOTSUP, "")
        for counter, (file, word) in cgroup._COUNTERS.get((limit, version), {}).items():
            if counter != "peak" or os.access(file, os.F_OK, dir_fd=folder):
                self._counters[counter] = os.open(file, os.O_RDONLY, dir_fd=folder), word

    def cpu_time(self) -> float:
        return super().cpu_time() - self._before


class _EnginesSupervisor(Supervisor):
    def __init__(
        self, jail: Jail, channel: wire.Socket, disks: list[int], underneath: bytes
    ) -> None:
        super().__init__(jail, channel)
        self._disks, self._underneath = disks, underneath

    def _be_program(self, caller: wire.Socket, handover: wire.Socket) -> None:
        with step("confine the program"):
            program.forgo_huge_pages(self._jail.setup)
            process.prctl(process.PR_SET_DUMPABLE, 1)
            identity.write(os.open("/proc", os.O_PATH), "self/oom_score_adj", "1000")
            process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
            if self._underneath:
                seccomp.load(self._underneath, listen=False)
        program.wait_and_run(caller, handover, self._jail.setup.seccomp, self._jail.root.ruleset)

    def _look_at_limits(self) -> str:
        """Each private folder is a tmpfs of its own, so only we can hold them to one total."""
        exceeded, limit = super()._look_at_limits(), self._jail.setup.disk
        if exceeded or not limit:
            return exceeded
        disks = [os.fstatvfs(fd) for fd in self._disks]
        size = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
        files = sum(disk.f_files - disk.f_ffree for disk in disks)
        if size <= limit + os.sysconf("SC_PAGE_SIZE") and files <= most_files(limit):
            return ""
        if not self._disk_was_full:
            self._disk_was_full = True
            self._events.note("limit", "disk")
        return "signaled"
