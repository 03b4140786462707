"""The cgroups of one jail: making them, joining them, and removing them."""

from __future__ import annotations

import errno
import fcntl
import os

from jail.kernel import procfs
from jail.launcher.identity import write
from jail.launcher.steps import step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from jail.launcher.spec import Setup

_CPU_PERIOD = 100_000  # microseconds
_MIN_CPU_QUOTA = 1000
_MAX_PIDS = 1 << 22

# (limit, cgroup version): the files that count against it. meters.py reads them.
COUNTER_FILES = {
    ("memory", 2): ("memory.peak", "memory.events"),
    ("memory", 1): ("memory.max_usage_in_bytes", "memory.oom_control"),
    ("processes", 2): ("pids.events",),
    ("processes", 1): ("pids.events",),
    ("cpu_time", 2): ("cpu.stat",),
    ("cpu_time", 1): ("cpuacct.usage",),
}


def settings(limit: str, version: int, setup: Setup) -> list[tuple[str, object, bool]]:
    """The files to write for one limit: name, value, and whether every kernel has it."""
    if limit == "memory" and version == 2:
        return [
            ("memory.max", setup.memory, True),
            ("memory.swap.max", 0, False),
            ("memory.oom.group", int(not setup.is_sandbox), True),
        ]
    if limit == "memory":
        return [
            ("memory.limit_in_bytes", setup.memory, True),
            ("memory.memsw.limit_in_bytes", setup.memory, False),
            ("memory.swappiness", 0, False),
        ]
    if limit == "processes" and setup.processes:
        with_init = setup.processes + (setup.start == "spawn")
        return [("pids.max", min(with_init, _MAX_PIDS), True)]
    if limit == "cpus" and setup.cpus:
        quota = max(round(setup.cpus * _CPU_PERIOD), _MIN_CPU_QUOTA)
        if version == 2:
            return [("cpu.max", f"{quota} {_CPU_PERIOD}", True)]
        return [("cpu.cfs_period_us", _CPU_PERIOD, True), ("cpu.cfs_quota_us", quota, True)]
    return []


class Cgroups:
    """Everything is opened at once, because the cgroup files are out of sight afterwards."""

    def __init__(self, name: str, setup: Setup) -> None:
        self.join_fds: list[int] = []
        self.counters: dict[str, int] = {}
        for version, parent, limits in setup.cgroups:
            with step(f"create a cgroup in {parent}", "cgroup"):
                os.mkdir(f"{parent}/{name}", 0o755)
                folder = os.open(f"{parent}/{name}", os.O_RDONLY)
                # The caller gets this lock, so that the counters outlast an init that was killed.
                if self.counters.setdefault("lock", folder) == folder:
                    fcntl.flock(folder, fcntl.LOCK_SH)
                for limit in limits:
                    for file, value, required in settings(limit, version, setup):
                        if required or os.access(file, os.F_OK, dir_fd=folder):
                            _set(folder, file, value)
                    self.counters |= open_counters(folder, limit, version)
                # Moving one thread spares cgroup v1 a lock that stalls every fork on the host.
                members = "cgroup.procs" if version == 2 else "tasks"
                self.join_fds.append(os.open(members, os.O_WRONLY, dir_fd=folder))


def _set(folder: int, file: str, value: object) -> None:
    try:
        write(folder, file, str(value))
    except OSError as error:
        # cgroup v1 refuses a quota above an ancestor's, which then holds the jail more tightly.
        if (file, error.errno) != ("cpu.cfs_quota_us", errno.EINVAL):
            raise


def open_counters(folder: int, limit: str, version: int) -> dict[str, int]:
    return {
        file: os.open(file, os.O_RDONLY, dir_fd=folder)
        for file in COUNTER_FILES.get((limit, version), ())
        if file != "memory.peak" or os.access(file, os.F_OK, dir_fd=folder)  # since Linux 5.19
    }


def join(join_fds: Iterable[int]) -> None:
    with step("join the cgroup", "cgroup"):
        for fd in join_fds:
            os.write(fd, b"0")


def prefix() -> str:
    """Names carry their launcher's PID namespace and pid, so that leftovers can be told."""
    return f"pyjail-{os.stat('/proc/self/ns/pid').st_ino}-"


def remove(name: str, parents: Sequence[str]) -> bool:
    """Returns False, to be tried again, while a process is in them or their lock is held."""
    if any(_is_held(f"{parent}/{name}") for parent in parents):
        return False
    is_done = True
    for parent in parents:
        try:
            os.rmdir(f"{parent}/{name}")
        except OSError as error:  # it may never have been made
            is_done &= error.errno != errno.EBUSY
    return is_done


def sweep(parents: Sequence[str]) -> None:
    """Remove the empty cgroups of launchers that were killed, unless their jail lives on."""
    start = prefix()
    try:
        names = {name for p in parents for name in os.listdir(p) if name.startswith(start)}
    except OSError:
        return
    for name in names:
        pid = name[len(start) :].partition("-")[0]
        if pid.isdigit() and ((launcher := procfs.look_up(int(pid))) is None or launcher.is_dead):
            remove(name, parents)


def _is_held(path: str) -> bool:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(folder)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
