"""The little of DNS that a stub needs: read one question, write one answer.

The gateway answers with these. In a jail without one, `refuse` does, so that the names are known.
"""

from __future__ import annotations

import _socket
from struct import pack, unpack_from

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MAX_QUERY = 512
A = 1
NO_ERROR, FORMAT_ERROR, SERVER_FAILURE, NO_SUCH_NAME = range(4)

_HEADER, _HEADER_SIZE = "!HHHHHH", 12
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_INTERNET = 1
# A dot inside a label would let two different questions share one spelling.
_PLAIN = b"abcdefghijklmnopqrstuvwxyz0123456789_-"


class Question:
    def __init__(self, name: str, kind: int, wire: bytes) -> None:
        """`name` is in lower case, with odd bytes as \\DDD."""
        self.name, self.type, self.wire = name, kind, wire


def parse(packet: bytes) -> Question:
    """Raises ValueError unless `packet` is a plain query with one uncompressed question."""
    if len(packet) < _HEADER_SIZE:
        raise ValueError("too short")
    _, flags, questions, *_ = unpack_from(_HEADER, packet)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("not one plain question")
    labels, at = [], _HEADER_SIZE
    while at < len(packet) and 0 < packet[at] < 64:
        label = packet[at + 1 : at + 1 + packet[at]].lower()
        labels.append("".join(chr(byte) if byte in _PLAIN else f"\\{byte:03}" for byte in label))
        at += 1 + packet[at]
    if at + 5 > len(packet) or packet[at] or at - _HEADER_SIZE > 254:
        raise ValueError("bad name")
    kind, family = unpack_from("!HH", packet, at + 1)
    if family != _INTERNET:
        raise ValueError("not an Internet question")
    return Question(".".join(labels) or ".", kind, packet[_HEADER_SIZE : at + 5])


def answer(
    packet: bytes, code: int, question: Question | None = None, address: str | None = None
) -> bytes:
    ident, flags = unpack_from("!HH", packet.ljust(4, b"\0"))
    flags = flags & _RECURSION_DESIRED | _RESPONSE | _RECURSION_AVAILABLE | code
    reply = pack(_HEADER, ident, flags, bool(question), bool(address), 0, 0)
    if question:
        reply += question.wire
    if address:
        # 0xC00C points at the question's name. No caching: each lookup reopens closed listeners.
        reply += pack("!HHHIH", 0xC00C, A, _INTERNET, 0, 4) + _socket.inet_aton(address)
    return reply


def refuse(fd: int, report: Callable[[str], None]) -> None:
    """Take one query from a UDP socket, `report` its name, and answer that there is no such name.

    The code REFUSED would not do: musl ignores it and waits for its timeout.
    """
    stub = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM, 0, fd)
    try:
        packet, sender = stub.recvfrom(MAX_QUERY, _socket.MSG_DONTWAIT)
        try:
            question = parse(packet)
        except ValueError:
            reply = answer(packet, FORMAT_ERROR)
        else:
            report(question.name)  # first, since the program may exit on the answer
            reply = answer(packet, NO_SUCH_NAME, question)
        stub.sendto(reply, _socket.MSG_DONTWAIT, sender)
    except OSError:
        pass  # the sender has gone
    finally:
        stub.detach()
