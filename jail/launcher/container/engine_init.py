"""PID 1 of a podman or docker container: a jail's init, within the engine's walls."""

from __future__ import annotations

import errno
import os

from jail.kernel import landlock
from jail.launcher import cgroup, wire
from jail.launcher.build import Jail
from jail.launcher.confine import Confinement
from jail.launcher.container.init import connect
from jail.launcher.container.spec import OURS, EngineOrder
from jail.launcher.init import Init
from jail.launcher.meters import open_ipc_tables
from jail.launcher.spec import TOOLS_SOCKET, Setup
from jail.launcher.steps import StepError, live_as, step
from jail.launcher.tracing.calls import events_for

_CGROUPS = "/sys/fs/cgroup"
_CONTROLLERS = {"memory": "memory", "processes": "pids", "cpus": "cpu", "cpu_time": "cpuacct"}


def main() -> None:
    channel = connect()
    live_as(lambda: _serve(channel), channel)


def _serve(channel: wire.Socket) -> None:
    order = EngineOrder(*wire.take_order(channel)[0][1])
    setup = Setup(*order.setup)
    _check_walls(order)
    with step("open the container's private folders"):
        disks = [os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in order.private]
        for path, text in order.links.items():
            if os.access(os.path.dirname(path), os.W_OK):
                os.symlink(text, path)
        for path, (data, mode) in order.files.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
    env = [f"{name}={value}" for name, value in os.environ.items()]
    wire.report(channel, "started", *env)
    Init(_EngineJail(order, setup, disks), channel, events_for(channel, setup)).run()


class _EngineJail(Jail):
    def __init__(self, order: EngineOrder, setup: Setup, disks: list[int]) -> None:
        super().__init__(setup, disks, _counters(setup) | open_ipc_tables(setup))
        self._confinement = Confinement(
            setup,
            os.open("/proc", os.O_PATH),
            ruleset=_ruleset(order, setup),
            extra_filters=[order.underneath] if order.underneath else [],
        )

    def confinement(self) -> Confinement:
        return self._confinement


def _check_walls(order: EngineOrder) -> None:
    """An engine mounts by path, some time after the path was checked."""
    for path, inode in order.granted.items():
        status = os.stat(path)
        if inode not in (None, (status.st_dev, status.st_ino)):
            raise StepError(f"mount {path}", errno.ESTALE)


def _ruleset(order: EngineOrder, setup: Setup) -> landlock.Ruleset | None:
    """Takes away what an engine adds unasked: the host's /sys, and an image's volumes."""
    if not (version := landlock.abi()):
        return None
    scopes = landlock.SCOPE_SIGNAL
    scopes |= 0 if setup.host_network else landlock.SCOPE_ABSTRACT_UNIX_SOCKET
    tops = {f"/{name}" for name in os.listdir("/")} - {"/sys", OURS}
    rights = dict.fromkeys([*tops, "/sys/devices/system/cpu"], landlock.READ)
    if setup.cgroups:  # then they are the container's own, and runtimes read their limits there
        rights[_CGROUPS] = landlock.READ
    rights |= {"/": landlock.READ_DIR, "/dev": landlock.DEVICES}
    rights[os.path.dirname(TOOLS_SOCKET)] = landlock.RESOLVE_UNIX
    rights |= dict.fromkeys(order.private, landlock.WRITE)
    rights |= dict.fromkeys(order.granted, landlock.WRITE | landlock.RESOLVE_UNIX)
    with step("create the Landlock rules"):
        ruleset = landlock.Ruleset(version, scopes)
        for path in filter(os.path.exists, rights):
            ruleset.allow(fd := os.open(path, os.O_PATH), rights[path])
            os.close(fd)
    return ruleset


def _counters(setup: Setup) -> dict[str, int]:
    """Of the container's own cgroup. An engine drops a limit that it cannot set, so check each."""
    counters: dict[str, int] = {}
    wanted = setup._replace(processes=setup.processes and setup.processes + 1)  # with init
    for version, _, limits in setup.cgroups:
        for limit in limits:
            with step(f"find the engine's limit on {limit}"):
                path = _CGROUPS if version == 2 else f"{_CGROUPS}/{_CONTROLLERS[limit]}"
                folder = os.open(path, os.O_PATH)
                for file, value, required in cgroup.settings(limit, version, wanted):
                    if required and file != "memory.oom.group":
                        found = os.read(os.open(file, os.O_RDONLY, dir_fd=folder), 100).split()[0]
                        if not found.isdigit() or int(found) > int(str(value).split()[0]):
                            raise OSError(errno.ENOTSUP, "")
                counters |= cgroup.open_counters(folder, limit, version)
    return counters
