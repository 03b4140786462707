"""Where this caller may make cgroups: only below its own, or below one delegated to it."""

from __future__ import annotations

import os

from jail.host import mounts
from jail.host.user import read
from jail.paths import within

Places = dict[str, tuple[int, str]]  # limit: cgroup version, parent folder

_V1 = {"memory": "memory", "processes": "pids", "cpus": "cpu", "cpu_time": "cpuacct"}
_V2 = {"memory": "memory", "processes": "pids", "cpus": "cpu"}
_LEAF = "pyjail-callers"
_SCOPE_WAIT = 3.0  # seconds for systemd to make a scope


def find(launcher: int) -> Places:
    """The best cgroup for each limit. `launcher` is our child, and may be moved."""
    own = _own_folders("self")
    places = {
        limit: (1, own[controller])
        for limit, controller in _V1.items()
        if controller in own and _writable(own[controller])
    }
    if "" in own and "memory" not in own:  # a hybrid host's v2 tree has no controllers to give
        parent = _usable(own[""], launcher) or _delegated(own[""]) or _from_systemd(launcher)
        if parent:
            enabled = read(f"{parent}/cgroup.subtree_control").split()
            places |= {limit: (2, parent) for limit, name in _V2.items() if name in enabled}
            places["cpu_time"] = 2, parent  # every v2 cgroup counts it
    return places


def _own_folders(pid: object) -> dict[str, str]:
    """A process's cgroup folder for each v1 controller, and under "" for v2."""
    table = mounts.current().by_point.values()
    folders = {}
    for line in read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            for mount in table:
                has_it = mount.filesystem == "cgroup" and name in mount.options.split(",")
                if (has_it if name else mount.filesystem == "cgroup2") and within(path, mount.root):
                    below = path[len(mount.root) :]
                    folders[name] = os.path.normpath(f"{mount.point}/{below}")
    return folders


def _writable(folder: str) -> bool:
    return os.access(f"{folder}/cgroup.procs", os.W_OK) and os.access(folder, os.W_OK | os.X_OK)


def _usable(folder: str, launcher: int) -> str | None:
    """`folder`, with its controllers switched on for children, if that disturbs no stranger."""
    if os.path.basename(folder) == _LEAF:
        folder = os.path.dirname(folder)
    if not _writable(folder) or "memory" not in read(f"{folder}/cgroup.controllers").split():
        return None
    try:
        # Only the root may hold processes and hand out controllers at once.
        if os.path.exists(f"{folder}/cgroup.type"):
            members = {int(pid) for pid in read(f"{folder}/cgroup.procs").split()}
            if not members <= {os.getpid(), launcher}:
                return None
            for pid in members:
                os.makedirs(f"{folder}/{_LEAF}", exist_ok=True)
                _write(f"{folder}/{_LEAF}/cgroup.procs", str(pid))
        _enable_controllers(folder)
    except OSError:
        return None
    return folder


def _delegated(folder: str) -> str | None:
    """The nearest ancestor that was handed to this user. To root, all would seem so."""
    while os.geteuid() != 0 and os.path.exists(f"{folder}/cgroup.type"):
        folder = os.path.dirname(folder)
        if not _writable(folder):
            return None
        try:
            _enable_controllers(folder)
        except OSError:
            continue
        if "memory" in read(f"{folder}/cgroup.subtree_control").split():
            return folder
    return None


def _enable_controllers(folder: str) -> None:
    offered = read(f"{folder}/cgroup.controllers").split()
    enabled = read(f"{folder}/cgroup.subtree_control").split()
    if missing := [name for name in _V2.values() if name in offered and name not in enabled]:
        _write(f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in missing))


def _from_systemd(launcher: int) -> str | None:
    """Have systemd move the launcher into a delegated scope, which ends when the launcher does."""
    is_root = os.geteuid() == 0
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    if not os.path.exists("/run/dbus/system_bus_socket" if is_root else f"{runtime}/bus"):
        return None
    import subprocess
    import time

    unit = f"pyjail-{launcher}-{os.urandom(4).hex()}.scope"
    manager = "org.freedesktop.systemd1"
    command = [
        *("/usr/bin/busctl", "--system" if is_root else "--user", "call", manager),
        *("/org/freedesktop/systemd1", f"{manager}.Manager", "StartTransientUnit"),
        *("ssa(sv)a(sa(sv))", unit, "fail", "4", "PIDs", "au", "1", str(launcher)),
        *("Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed"),
        *("OOMPolicy", "s", "continue", "0"),  # or one jail out of memory would end them all
    ]
    try:
        env = {"XDG_RUNTIME_DIR": runtime}
        subprocess.run(command, env=env, capture_output=True, timeout=_SCOPE_WAIT, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    deadline = time.monotonic() + _SCOPE_WAIT
    while time.monotonic() < deadline:
        scope = _own_folders(launcher).get("", "")
        if scope.endswith(unit) and _writable(scope):
            return _usable(scope, launcher)
        time.sleep(0.002)
    return None


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())
