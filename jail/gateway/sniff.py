"""What a client's first bytes say about its protocol and the server it wants. No I/O."""

from __future__ import annotations

import re

MAX_HELLO = 32 * 1024
_MAX_RECORDS = 64
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0

# HTTP/2's "PRI * HTTP/2.0" does not match, and so is tunnelled.
_HTTP = re.compile(rb"[\r\n]*[A-Za-z-]{3,20} \S+ HTTP/1\.|[A-Z]{3,7} (?:/|https?://)\S{1000}")


def is_http(start: bytes) -> bool:
    return _HTTP.match(start) is not None


def is_tls(start: bytes) -> bool:
    return start[:2] in (b"\x16", b"\x16\x03")


def client_hello(data: bytes) -> bytes | None:
    """The first handshake message's body, however it is split; None if more must be read."""
    message, at = b"", 0
    for _ in range(_MAX_RECORDS):
        if len(data) < at + 5:
            return None
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if data[at] != _HANDSHAKE or end > MAX_HELLO:
            raise ValueError("not a handshake record of a sane size")
        if len(data) < end:
            return None
        message, at = message + data[at + 5 : end], end
        length = int.from_bytes(message[1:4])
        if message and message[0] != _CLIENT_HELLO:
            raise ValueError("not a ClientHello")
        if len(message) >= 4 + length:
            return message[4 : 4 + length]
    raise ValueError("too many records")


def server_name(hello: bytes) -> str | None:
    """The one name that a ClientHello asks for, if any. Raises ValueError if that is in doubt."""
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # session, ciphers, compression methods
        _, rest = _vector(rest, width)
    extensions, rest = _vector(rest, 2) if rest else (b"", b"")
    names = []
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _vector(extensions[2:], 2)
        if kind == _SERVER_NAME:
            entries, after_list = _vector(body, 2)
            name, after_name = _vector(entries[1:], 2)
            rest += after_list + after_name
            names.append(name)
    if rest or len(names) > 1:
        raise ValueError("more than one name, or stray bytes")
    return names[0].decode("ascii").lower().removesuffix(".") if names else None


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that starts with its own length, `width` bytes wide."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("truncated")
    return data[width:end], data[end:]
