"""What a supervisor tells the caller while the program runs."""

from __future__ import annotations

import _socket
import os
from struct import unpack_from

from jail.kernel import process, seccomp
from jail.launcher import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_DISTINCT = {"syscall": 500, "exec": 5000, "open": 10_000, "connect": 1000, "limit": 10}
OVERFLOW = "(more)"
_PATH_MAX = 4096
_AT_FDCWD = 0xFFFFFF9C

# A watched call: the kind of event, and which argument points to its target.
_WATCHED = {
    "execve": ("exec", 0),
    "execveat": ("exec", 1),
    "open": ("open", 0),
    "creat": ("open", 0),
    "openat": ("open", 1),
    "openat2": ("open", 1),
    "connect": ("connect", 1),
}


class Events:
    """Counts repeats and never blocks, so neither a flood nor a slow caller delays the deadline."""

    def __init__(self, channel: wire.Socket, filtering: dict[str, Any]) -> None:
        self._channel, self._filtering = channel, filtering
        self._seen: dict[str, set[str]] = {}
        self._unsent: dict[tuple[str, str], int] = {}
        self.before_call: Callable[[str, seccomp.Notification], int | None] | None = None

    def note(self, kind: str, target: str, count: int = 1) -> None:
        seen = self._seen.setdefault(kind, set())
        if target not in seen and len(seen) >= MAX_DISTINCT[kind]:
            target = OVERFLOW
        self._unsent[kind, target] = self._unsent.get((kind, target), 0) + count
        if target not in seen:
            seen.add(target)
            self.flush()

    def flush(self, *, wait: bool = False) -> None:
        try:
            while self._unsent:
                key = next(iter(self._unsent))
                wire.report(self._channel, "event", *key, self._unsent[key], wait=wait)
                del self._unsent[key]
        except OSError:
            pass  # the caller is busy, and gets them later, or it has gone

    def answer(self, listener: int) -> None:
        try:
            self._decide(listener, seccomp.receive(listener))
        except (FileNotFoundError, InterruptedError):
            pass  # the thread was killed or interrupted meanwhile

    def _decide(self, listener: int, call: seccomp.Notification) -> None:
        """Record one call. Its number alone decides its fate, never memory that can change."""
        probed = (self._filtering.get("probed") or {}).get(call.number)
        if watched := self._filtering["watched"].get(call.number):
            self.note(_WATCHED[watched][0], _target(call, *_WATCHED[watched]))
        if watched or probed:
            error = self.before_call(probed, call) if probed and self.before_call else None
            seccomp.answer(listener, call, error)
        else:
            self.note("syscall", str(call.number))
            usual = self._filtering["default_errno"]
            seccomp.answer(listener, call, self._filtering["errnos"].get(call.number, usual))


def _target(call: seccomp.Notification, kind: str, index: int) -> str:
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
