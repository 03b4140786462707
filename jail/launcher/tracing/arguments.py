"""What a stopped call's arguments name, for the record. No decision may rest on them."""

from __future__ import annotations

import _socket
import os
from struct import unpack_from

from jail.kernel import process, seccomp

_PATH_MAX = 4096
_AT_FDCWD = 0xFFFFFF9C

# A watched call: the kind of event, and which argument points to its target.
WATCHED = {
    "execve": ("exec", 0),
    "execveat": ("exec", 1),
    "open": ("open", 0),
    "creat": ("open", 0),
    "openat": ("open", 1),
    "openat2": ("open", 1),
    "connect": ("connect", 1),
}


def target(call: seccomp.Notification, kind: str, index: int) -> str:
    try:
        if kind == "connect":
            size = min(call.args[index + 1] & 0xFFFFFFFF, 128)
            return _address(process.peek(call.pid, call.args[index], size).ljust(28, b"\0"))
        path = _string(call, index)
    except OSError:
        return "(unreadable)"
    if path.startswith("/"):
        return path
    try:
        base = os.readlink(_base(call, index))
    except OSError:
        return path
    return os.path.normpath(os.path.join(base, path))


def path_argument(call: seccomp.Notification, index: int) -> str:
    """A path by which this process reaches the file that argument `index` names."""
    path = _string(call, index)
    return f"/proc/{call.pid}/root{path}" if path[:1] == "/" else f"{_base(call, index)}/{path}"


def _string(call: seccomp.Notification, index: int) -> str:
    return os.fsdecode(process.peek(call.pid, call.args[index], _PATH_MAX).partition(b"\0")[0])


def _base(call: seccomp.Notification, index: int) -> str:
    at = call.args[0] & 0xFFFFFFFF if index else _AT_FDCWD
    return f"/proc/{call.pid}/" + ("cwd" if at == _AT_FDCWD else f"fd/{at}")


def _address(raw: bytes) -> str:
    (family,), (port,) = unpack_from("H", raw), unpack_from("!H", raw, 2)
    if family == _socket.AF_INET:
        return f"{_socket.inet_ntop(family, raw[4:8])}:{port}"
    if family == _socket.AF_INET6:
        return f"[{_socket.inet_ntop(family, raw[8:24])}]:{port}"
    if family == _socket.AF_UNIX:
        name = raw[2:].rstrip(b"\0")
        return os.fsdecode(name.partition(b"\0")[0] or name.replace(b"\0", b"@"))
    return f"family {family}"
