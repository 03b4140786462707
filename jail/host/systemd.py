"""Which cgroups systemd has delegated, and how to ask it for one.

systemd manages every cgroup but those below a unit with Delegate=yes. Anywhere else, a reload may
switch off a controller or move processes, and a running jail would lose its limits.
"""

from __future__ import annotations

import os
import select

PATIENCE = 3.0  # seconds for each thing that systemd is asked to do

_BUSCTL = "/usr/bin/busctl"
_SYSTEM_BUS = "/run/dbus/system_bus_socket"
_SERVICE = "org.freedesktop.systemd1"
_OBJECT = "/org/freedesktop/systemd1"
_SIGKILL = 9


def unit_folder(cgroup: str) -> str | None:
    """The folder of the innermost service or scope that holds `cgroup`."""
    while not cgroup.endswith((".service", ".scope")):
        if cgroup.endswith(".slice") or cgroup == os.path.dirname(cgroup):
            return None
        cgroup = os.path.dirname(cgroup)
    # This service is delegated too, but to the user's own systemd.
    return None if os.path.basename(cgroup).startswith("user@") else cgroup


def looks_delegated(unit: str) -> bool:
    """Whether a unit's folder shows that it is delegated. Not every systemd leaves a sign."""
    for mark in ("user.delegate", "trusted.delegate"):
        try:
            return os.getxattr(unit, mark) == b"1"
        except OSError:
            continue
    # The system's manager gives a folder to another user only in order to delegate it.
    return os.stat(unit).st_uid != os.stat(os.path.dirname(unit)).st_uid


def says_delegated(unit: str) -> bool:
    """Whether systemd itself says that `unit`, in which this process runs, is delegated."""
    kind = "Scope" if unit.endswith(".scope") else "Service"
    reply = _busctl("get-property", f"{_OBJECT}/unit/self", f"{_SERVICE}.{kind}", "Delegate")
    return reply == "b true"


def start_scope(pid: int) -> str | None:
    """Ask for a delegated scope that holds `pid`, and give its name. The move happens later."""
    needed = [
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    # Without OOMPolicy, one jail that runs out of memory could end the scope and every jail in it.
    # Before version 253 a scope has no such property, and systemd refuses the whole request.
    for properties in ([*needed, ("OOMPolicy", "s", "continue")], needed):
        name = f"pyjail-{pid}-{os.urandom(4).hex()}.scope"
        reply = _busctl(
            *("call", _OBJECT, f"{_SERVICE}.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"),
            *(name, "fail", str(len(properties))),
            *(word for each in properties for word in each),
            "0",  # no auxiliary units
        )
        if reply is None:
            break
        if reply.startswith("o "):  # the object path of the job
            return name
    return None


def _busctl(verb: str, *arguments: str) -> str | None:
    """What this user's systemd replies: nothing for a refusal, and None if it is out of reach."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    flag, bus = ("--system", _SYSTEM_BUS) if os.geteuid() == 0 else ("--user", f"{runtime}/bus")
    if not os.path.exists(bus):
        return None
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as replies:
        try:
            # `subprocess` would add its import time to every `pyjail exec` on a desktop.
            pid = os.posix_spawn(
                _BUSCTL,
                [_BUSCTL, flag, verb, _SERVICE, *arguments],
                {"XDG_RUNTIME_DIR": runtime},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, writer, 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
            )
        except OSError:
            return None
        finally:
            os.close(writer)
        has_replied = False
        try:
            poll = select.poll()
            poll.register(reader, select.POLLIN)
            has_replied = bool(poll.poll(PATIENCE * 1000))
            return os.fsdecode(replies.read(4096)).strip() if has_replied else None
        finally:
            _reap(pid, kill=not has_replied)


def _reap(pid: int, *, kill: bool) -> None:
    try:
        if kill:
            os.kill(pid, _SIGKILL)
        os.waitpid(pid, 0)
    except (ChildProcessError, ProcessLookupError):  # the caller may ignore SIGCHLD
        pass
