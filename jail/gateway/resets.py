"""See the connections that the jail's kernel refuses, which no listener ever hears of."""

from __future__ import annotations

import ctypes
import socket
import struct

_SO_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x15, 0x06
_RST_ACK = 0x14
PACKET_SIZE = 40  # a reset has no options in either header

# Classic BPF over an IPv4 packet. A reset with sequence number 0 is the answer to a SYN.
_PROGRAM = (
    (_LOAD_BYTE, 0, 0, 33),  # TCP flags
    (_JUMP_IF_EQUAL, 0, 5, _RST_ACK),
    (_LOAD_WORD, 0, 0, 24),  # sequence number
    (_JUMP_IF_EQUAL, 0, 3, 0),
    (_LOAD_WORD, 0, 0, 12),  # source: a program polling for its own server is no event
    (_JUMP_IF_EQUAL, 1, 0, 0x7F000001),
    (_RETURN, 0, 0, PACKET_SIZE),
    (_RETURN, 0, 0, 0),
)
_CODE = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _PROGRAM))


def watch(raw: socket.socket) -> None:
    """Make a raw TCP socket receive refusals and nothing else."""
    program = struct.pack("HP", len(_PROGRAM), ctypes.addressof(_CODE))
    raw.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def refused(packet: bytes) -> tuple[str, int]:
    """The address and port that were dialled."""
    return socket.inet_ntoa(packet[12:16]), int.from_bytes(packet[20:22])
