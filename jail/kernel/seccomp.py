"""Loading a compiled filter, and answering the calls it hands over."""

from __future__ import annotations

import errno
import fcntl
from struct import pack, unpack_from

from jail.kernel.libc import address, call
from jail.record import Record

_SET_MODE_FILTER = 1
_FLAG_NEW_LISTENER = 1 << 3
_FLAG_WAIT_KILLABLE_RECV = 1 << 5
_IOCTL_NOTIF_RECV = 0xC0502100
_IOCTL_NOTIF_SEND = 0xC0182101
_USER_NOTIF_FLAG_CONTINUE = 1


class Notification(Record):
    id: int
    pid: int
    number: int
    args: tuple[int, ...]


def load(program: bytes, *, listen: bool) -> int | None:
    """Filter this thread and all that it starts. With `listen`, return the listener."""
    header = pack("HP", len(program) // 8, address(program))
    if not listen:
        call("seccomp", _SET_MODE_FILTER, 0, header)
        return None
    try:
        # Without the second flag, a signal turns a call that is being recorded into EINTR.
        flags = _FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV
        return call("seccomp", _SET_MODE_FILTER, flags, header)
    except OSError as error:
        if error.errno != errno.EINVAL:  # before Linux 5.19
            raise
    return call("seccomp", _SET_MODE_FILTER, _FLAG_NEW_LISTENER, header)


def receive(listener: int) -> Notification:
    buffer = bytearray(80)
    fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, buffer)
    identifier, pid, _, number, _, _, *args = unpack_from("QIIiIQ6Q", buffer)
    return Notification(identifier, pid, number, tuple(args))


def answer(listener: int, notification: Notification, error: int | None) -> None:
    """Fail the call with `error`, or let the kernel run it if that is None."""
    flags = _USER_NOTIF_FLAG_CONTINUE if error is None else 0
    fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, pack("QqiI", notification.id, 0, -(error or 0), flags))
