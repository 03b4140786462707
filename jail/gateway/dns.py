"""The little of DNS that a stub needs: read one question, write one answer. No I/O."""

from __future__ import annotations

import re
import socket
import struct
from typing import NamedTuple

MAX_QUERY = 512
A = 1
NO_ERROR, FORMAT_ERROR, SERVER_FAILURE, NO_SUCH_NAME = range(4)

_HEADER = struct.Struct("!HHHHHH")
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_INTERNET = 1
# A dot inside a label would let two different questions share one spelling.
_ODD = re.compile(rb"[^a-z0-9_-]")


class Question(NamedTuple):
    name: str  # lower case, with odd bytes as \DDD
    type: int
    wire: bytes


def parse(packet: bytes) -> Question:
    """Raises ValueError unless `packet` is a plain query with one uncompressed question."""
    if len(packet) < _HEADER.size:
        raise ValueError("too short")
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("not one plain question")
    labels, at = [], _HEADER.size
    while at < len(packet) and 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]].lower())
        at += 1 + packet[at]
    if at + 5 > len(packet) or packet[at] or at - _HEADER.size > 254:
        raise ValueError("bad name")
    kind, family = struct.unpack_from("!HH", packet, at + 1)
    if family != _INTERNET:
        raise ValueError("not an Internet question")
    name = b".".join(_ODD.sub(lambda odd: b"\\%03d" % odd[0][0], label) for label in labels)
    return Question(name.decode() or ".", kind, packet[_HEADER.size : at + 5])


def answer(
    packet: bytes, code: int, question: Question | None = None, address: str | None = None
) -> bytes:
    ident, flags = struct.unpack_from("!HH", packet.ljust(4, b"\0"))
    flags = flags & _RECURSION_DESIRED | _RESPONSE | _RECURSION_AVAILABLE | code
    reply = _HEADER.pack(ident, flags, bool(question), bool(address), 0, 0)
    if question:
        reply += question.wire
    if address:
        # 0xC00C points at the question's name. No caching: each lookup reopens closed listeners.
        reply += struct.pack("!HHHIH", 0xC00C, A, _INTERNET, 0, 4) + socket.inet_aton(address)
    return reply
