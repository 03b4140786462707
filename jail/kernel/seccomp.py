"""Loading a compiled filter, and answering the calls it hands over."""

from __future__ import annotations

import ctypes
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
_IOCTL_NOTIF_ID_VALID = 0x40082102
_IOCTL_NOTIF_SET_FLAGS = 0x40082104
_USER_NOTIF_FD_SYNC_WAKE_UP = 1
_USER_NOTIF_FLAG_CONTINUE = 1
# As the fourth argument of a call that init answers, it has the kernel answer. An init that shares
# the program's filter would otherwise wait for itself.
ASKS_KERNEL = 0x6A61696C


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


def share_cpu(listener: int) -> None:
    """Have a stopped thread and its listener take turns on one CPU, which wakes each sooner."""
    try:
        fcntl.ioctl(listener, _IOCTL_NOTIF_SET_FLAGS, _USER_NOTIF_FD_SYNC_WAKE_UP)
    except OSError:
        pass  # before Linux 6.6


def receive(listener: int) -> Notification:
    buffer = bytearray(80)
    fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, buffer)
    identifier, pid, _, number, _, _, *args = unpack_from("QIIiIQ6Q", buffer)
    return Notification(identifier, pid, number, tuple(args))


def answer(listener: int, notification: Notification, error: int | None) -> None:
    """Fail the call with `error`, or let the kernel run it if that is None."""
    flags = _USER_NOTIF_FLAG_CONTINUE if error is None else 0
    fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, pack("QqiI", notification.id, 0, -(error or 0), flags))


def succeed(listener: int, notification: Notification, result: int) -> None:
    """End the call with `result`. The kernel does not run it."""
    fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, pack("QqiI", notification.id, result, 0, 0))


def check_waiting(listener: int, notification: Notification) -> None:
    """Raises FileNotFoundError if the thread has left the call."""
    fcntl.ioctl(listener, _IOCTL_NOTIF_ID_VALID, pack("Q", notification.id))


def ask_kernel(name: str, *args: int, size: int) -> bytes:
    """What a call puts in the buffer that follows `args`. A result above 0 is the length."""
    buffer = ctypes.create_string_buffer(size)
    length = call(name, *args, buffer, *[None] * (2 - len(args)), ASKS_KERNEL)
    return buffer.raw[: length or size]
