"""The program behind each tool's command. It runs inside the jail, on any Python from 3.6.

Arguments: the gateway's address, the tool's name, and the tool's own arguments.
Sent: two lengths, the name and arguments joined by NULs, and standard input.
Received: the exit status and two lengths, standard output, and standard error.
"""

import _socket  # `socket` would double the time that a call takes
import os
import struct
import sys

REQUEST = struct.Struct("!II")
REPLY = struct.Struct("!BII")
MAX_INPUT = 4 << 20
REFUSED = 125


def _input() -> bytes:
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    return sys.stdin.buffer.read(MAX_INPUT + 1)


def _call(address: str, words: bytes, data: bytes) -> int:
    host, _, port = address.partition(":")
    sock = _socket.socket(_socket.AF_INET if port else _socket.AF_UNIX)
    sock.connect((host, int(port)) if port else address)
    sock.sendall(REQUEST.pack(len(words), len(data)) + words + data)
    status, output, errors = REPLY.unpack(_receive(sock, REPLY.size))
    for descriptor, length in ((1, output), (2, errors)):
        if length:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(_receive(sock, length))
    return int(status)


def _receive(sock: _socket.socket, length: int) -> bytes:
    """This uses recv, because read does not wait under older gVisor."""
    data = bytearray()
    while len(data) < length:
        piece = sock.recv(min(length - len(data), 1 << 16))
        if not piece:
            raise ConnectionResetError  # or half the output would pass for all of it
        data += piece
    return bytes(data)


def main() -> int:
    address, *words = sys.argv[1:]
    try:
        return _call(address, b"\0".join(map(os.fsencode, words)), _input())
    except BrokenPipeError:
        return 141  # as if by SIGPIPE, which Python ignores
    except (OSError, struct.error):
        sys.stderr.write(f"pyjail: {words[0]}: the gateway did not answer; try again\n")
        return REFUSED


if __name__ == "__main__":
    sys.exit(main())
