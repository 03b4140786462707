"""Messages between the caller and its helpers, over sockets that keep message borders.

Orders go down as `marshal` data, because the helpers trust the caller. Reports come up as a few
fields of text, bounded in size, because the caller does not trust what a jail may have touched.
"""

from __future__ import annotations

import _socket
import errno
import marshal
import os
from _operator import itemgetter, methodcaller
from itertools import chain, starmap, tee
from struct import iter_unpack, pack, unpack_from

from jail.kernel import descriptors
from jail.kernel.descriptors import Descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any, TypeVar

    Held = TypeVar("Held", int, Descriptor)

Socket = _socket.socket

MAX_FDS = 250  # the kernel takes 253 in one message
_MAX_MESSAGE = 60_000
_IN_FILE = b"\0"  # the order was too large, and is in the last descriptor
_ANCILLARY = _socket.CMSG_SPACE(4 * 253) + _socket.CMSG_SPACE(12)
_EXTRAS, _KIND_AND_PAYLOAD = itemgetter(1), itemgetter(1, 2)
_RIGHTS = methodcaller("get", _socket.SCM_RIGHTS, b"")


class Report(tuple[str, ...]):
    """The fields of a report. It is empty when the other end has gone."""

    fds: list[Descriptor]  # those that nobody takes are closed with the report
    pid: int  # the sender, if the socket asked for credentials


def pair() -> tuple[Socket, Socket]:
    near, far = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    for end in (near, far):
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return near, far


def adopt(fd: int) -> Socket:
    channel = Socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd)
    channel.setblocking(True)
    return channel


def take_over(held: Descriptor) -> Socket:
    """As `adopt`, for a socket that came in a report."""
    channel = Socket.__new__(Socket)
    descriptors.move_into(channel, held)
    channel.setblocking(True)
    return channel


def renumber(channel: Socket, fd: int) -> None:
    """Give a detached socket another descriptor, so that all who hold the object can go on."""
    Socket.__init__(channel, _socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd)


def ask_for_senders(channel: Socket) -> None:
    """Have the kernel name each sender's pid, as the reader's PID namespace knows it."""
    channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)


def order(channel: Socket, *message: Any, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(message, 4)
    if len(data) <= _MAX_MESSAGE:
        _send(channel, data, fds, 0)
        return
    with descriptors.memfd("order") as held, open(held.fileno(), "wb", closefd=False) as file:
        file.write(data)
        file.flush()
        _send(channel, _IN_FILE, [*fds, file.fileno()], 0)


def order_unless_gone(channel: Socket, *message: Any, fds: Sequence[int] = ()) -> None:
    """For when the helper's death is learnt from the next report, with its reason."""
    try:
        order(channel, *message, fds=fds)
    except (BrokenPipeError, ConnectionResetError):
        pass


def take_order(channel: Socket) -> tuple[tuple[Any, ...], list[int]]:
    """The next order and its descriptors. It is `("closed",)` when the caller has gone."""
    data, fds, _ = _receive(channel, 0, int)
    if data == _IN_FILE:
        with open(fds.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    return marshal.loads(data) if data else ("closed",), fds


def report(channel: Socket, *fields: object, fds: Sequence[int] = (), wait: bool = True) -> None:
    data = "\0".join(map(str, fields)).encode("utf-8", "surrogateescape")
    _send(channel, data[:_MAX_MESSAGE], fds, 0 if wait else _socket.MSG_DONTWAIT)


def take_report(channel: Socket, *, wait: bool = True) -> Report:
    data, fds, pid = _receive(channel, 0 if wait else _socket.MSG_DONTWAIT, Descriptor.fromfd)
    message = Report(data.decode("utf-8", "surrogateescape").split("\0") if data else ())
    message.fds, message.pid = fds, pid
    return message


def take_fds(channel: Socket) -> list[int]:
    """Only the descriptors of the next report, as plain numbers, which the helpers work with."""
    return _receive(channel, 0, int)[1]


def _send(channel: Socket, data: bytes, fds: Sequence[int], flags: int) -> None:
    extras = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pack(f"{len(fds)}i", *fds))] if fds else []
    channel.sendmsg([data], extras, flags | _socket.MSG_NOSIGNAL)


def _receive(
    channel: Socket, flags: int, own: Callable[[int], Held]
) -> tuple[bytes, list[Held], int]:
    flags |= _socket.MSG_CMSG_CLOEXEC
    try:
        fds, (data, extras, outcome, _) = _recvmsg(channel, flags, own)
    except ConnectionResetError:
        # The other end left with our words unread. What it said before that is still queued.
        fds, (data, extras, outcome, _) = _recvmsg(channel, flags, own)
    if outcome & _socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd) if isinstance(fd, int) else fd.close()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # the kernel had to drop some
    pid = 0
    for _, kind, payload in extras:
        if kind == _socket.SCM_CREDENTIALS:
            (pid,) = unpack_from("i", payload)
    return data, fds, pid


def _recvmsg(channel: Socket, flags: int, own: Callable[[int], Held]) -> tuple[list[Held], Any]:
    """The descriptors that came, each passed to `own`, and all that `recvmsg` returned.

    The iterators are lazy, so `list` both receives and owns. No bytecode runs in between, and so
    no Ctrl-C can come there: see `kernel.descriptors`.
    """
    received, kept = tee(map(channel.recvmsg, [_MAX_MESSAGE], [_ANCILLARY], [flags]))
    extras: Iterator[Any] = map(map, [_KIND_AND_PAYLOAD], map(_EXTRAS, received))
    rights = map(_RIGHTS, map(dict, extras))
    numbers = chain.from_iterable(map(iter_unpack, ["i"], rights))
    return list(starmap(own, numbers)), next(kept)
