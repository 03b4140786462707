"""The cgroups of one jail. Only the program joins them, so no limit can take init down."""

from __future__ import annotations

import errno
import fcntl
import os

from jail.launcher.identity import write
from jail.launcher.steps import step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from jail.launcher.spec import Setup

_CPU_PERIOD = 100_000  # microseconds
_MIN_CPU_QUOTA = 1000
_MAX_PIDS = 1 << 22

# (limit, cgroup version): {counter: (file, the word before the number, if there is one)}
_COUNTERS = {
    ("memory", 2): {"peak": ("memory.peak", b""), "oom": ("memory.events", b"oom_kill")},
    ("memory", 1): {
        "peak": ("memory.max_usage_in_bytes", b""),
        "oom": ("memory.oom_control", b"oom_kill"),
    },
    ("processes", 2): {"refused": ("pids.events", b"max")},
    ("processes", 1): {"refused": ("pids.events", b"max")},
    ("cpu_time", 2): {"cpu_us": ("cpu.stat", b"usage_usec")},
    ("cpu_time", 1): {"cpu_ns": ("cpuacct.usage", b"")},
}


def _settings(limit: str, version: int, setup: Setup) -> list[tuple[str, object, bool]]:
    """The files to write for one limit: name, value, and whether every kernel has it."""
    if limit == "memory" and version == 2:
        return [
            ("memory.max", setup.memory, True),
            ("memory.swap.max", 0, False),
            ("memory.oom.group", int(not setup.lasting), True),
        ]
    if limit == "memory":
        return [
            ("memory.limit_in_bytes", setup.memory, True),
            ("memory.memsw.limit_in_bytes", setup.memory, False),
            ("memory.swappiness", 0, False),
        ]
    if limit == "processes" and setup.processes:
        return [("pids.max", min(setup.processes, _MAX_PIDS), True)]
    if limit == "cpus" and setup.cpus:
        quota = max(round(setup.cpus * _CPU_PERIOD), _MIN_CPU_QUOTA)
        if version == 2:
            return [("cpu.max", f"{quota} {_CPU_PERIOD}", True)]
        return [("cpu.cfs_period_us", _CPU_PERIOD, True), ("cpu.cfs_quota_us", quota, True)]
    return []


class Group:
    """Everything is opened at once, because the cgroup files are out of sight afterwards."""

    def __init__(self, name: str, setup: Setup) -> None:
        self.doors: list[int] = []
        self._counters: dict[str, tuple[int, bytes]] = {}
        for version, parent, limits in setup.cgroups:
            with step(f"create a cgroup in {parent}", "cgroup"):
                os.mkdir(f"{parent}/{name}", 0o755)
                folder = os.open(f"{parent}/{name}", os.O_RDONLY)
                fcntl.flock(folder, fcntl.LOCK_SH)  # for as long as we live: see `sweep`
                for limit in limits:
                    self._configure(folder, limit, version, setup)
                # Moving one thread spares cgroup v1 a lock that stalls every fork on the host.
                door = "cgroup.procs" if version == 2 else "tasks"
                self.doors.append(os.open(door, os.O_WRONLY, dir_fd=folder))

    def _configure(self, folder: int, limit: str, version: int, setup: Setup) -> None:
        for file, value, required in _settings(limit, version, setup):
            if required or os.access(file, os.F_OK, dir_fd=folder):
                write(folder, file, str(value))
        for counter, (file, word) in _COUNTERS.get((limit, version), {}).items():
            if counter != "peak" or os.access(file, os.F_OK, dir_fd=folder):  # since Linux 5.19
                self._counters[counter] = os.open(file, os.O_RDONLY, dir_fd=folder), word

    def join(self) -> None:
        join(self.doors)

    def count(self, counter: str) -> int:
        """A counter's value; 0 if no cgroup keeps it."""
        if counter not in self._counters:
            return 0
        fd, word = self._counters[counter]
        words = os.pread(fd, 1024, 0).split()
        return int(words[words.index(word) + 1 if word else 0])

    def cpu_time(self) -> float:
        return self.count("cpu_us") / 1e6 + self.count("cpu_ns") / 1e9


def join(doors: Iterable[int]) -> None:
    with step("join the cgroup", "cgroup"):
        for door in doors:
            os.write(door, b"0")


def prefix() -> str:
    """Names carry their launcher's PID namespace and pid, so that leftovers can be told."""
    return f"pyjail-{os.stat('/proc/self/ns/pid').st_ino}-"


def remove(name: str, parents: Iterable[str]) -> bool:
    """Whether none of them is still in use."""
    is_done = True
    for parent in parents:
        try:
            os.rmdir(f"{parent}/{name}")
        except OSError as error:  # it may never have been made
            is_done &= error.errno != errno.EBUSY
    return is_done


def remove_unless_held(name: str, parents: list[str]) -> bool:
    """A cgroup is empty before its init has read the counters, and between a sandbox's calls."""
    return not any(_is_held(f"{parent}/{name}") for parent in parents) and remove(name, parents)


def sweep(parent: str) -> None:
    """Remove the empty cgroups of launchers that were killed, unless their jail lives on."""
    start = prefix()
    try:
        names = [name for name in os.listdir(parent) if name.startswith(start)]
    except OSError:
        return
    for name in names:
        if not _is_running(name[len(start) :].partition("-")[0]):
            remove_unless_held(name, [parent])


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


def _is_running(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return not file.read().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False
