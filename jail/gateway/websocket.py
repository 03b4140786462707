"""Scrub what a WebSocket server sends, across the borders of reads and of frames. No I/O."""

from __future__ import annotations

import struct

from jail.gateway.refusal import Unreachable
from jail.gateway.scrub import Scrubber

_FINAL, _RESERVED, _OPCODE, _CONTROL, _MASKED = 0x80, 0x70, 0x0F, 0x08, 0x80
_CONTINUATION = 0
_MAX_CONTROL = 125
_WHOLE_FRAME = 64 * 1024  # a larger frame is passed on in fragments as it arrives


class FrameScrubber:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._buffer = b""

    def feed(self, data: bytes) -> bytes:
        data, at, frames = self._buffer + data, 0, []
        while header := _header(data[at : at + 10]):
            first, length, size = header
            payload = data[at + size : at + size + length]
            if len(payload) == length:
                frames.append(self._frame(first, payload))
                at += size + length
            elif len(payload) >= _WHOLE_FRAME:
                frames.append(self._frame(first & _OPCODE, payload))
                data, at = _pack(first & _FINAL | _CONTINUATION, length - len(payload)), 0
            else:
                break
        self._buffer = data[at:]
        return b"".join(frames)

    def _frame(self, first: int, payload: bytes) -> bytes:
        if first & _CONTROL:
            payload = self._scrubber.whole(payload)[:_MAX_CONTROL]
        else:
            payload = self._scrubber.feed(payload, last=bool(first & _FINAL))
        return _pack(first, len(payload)) + payload


def _header(data: bytes) -> tuple[int, int, int] | None:
    """A frame's first byte, its payload's length and its header's; None if more must be read."""
    if len(data) < 2:
        return None
    first, length = data[:2]
    if first & _RESERVED or length & _MASKED or (first & _CONTROL and length > _MAX_CONTROL):
        raise Unreachable("the server sent a WebSocket frame that cannot be scrubbed")
    size = {126: 4, 127: 10}.get(length, 2)
    if len(data) < size:
        return None
    return first, int.from_bytes(data[2:size]) if size > 2 else length, size


def _pack(first: int, length: int) -> bytes:
    if length < 126:
        return bytes([first, length])
    if length < 1 << 16:
        return struct.pack("!BBH", first, 126, length)
    return struct.pack("!BBQ", first, 127, length)
