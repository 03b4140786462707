"""A network namespace with only loopback, whose sockets the test itself can hold.

It lets a test speak to the gateway byte by byte, from where a jailed program would. Run as a
script, this is the process that owns the namespace and makes its sockets.
"""

import ctypes
import fcntl
import socket
import struct
import subprocess
import sys
import threading

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Namespace:
    def __init__(self):
        self._channel, theirs = socket.socketpair()
        self._lock = threading.Lock()
        with theirs:
            self.process = subprocess.Popen([sys.executable, "-IS", __file__], stdin=theirs)
        assert self._channel.recv(1) == b"."

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        with self._lock:
            self._channel.send(bytes([family, kind]))
            _, (descriptor,), _, _ = socket.recv_fds(self._channel, 1, 1)
        return socket.socket(fileno=descriptor)

    def close(self):
        self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()
        self.process.wait()


def main():
    assert ctypes.CDLL(None).unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    channel = socket.socket(fileno=0)
    channel.send(b".")
    while wanted := channel.recv(2):
        protocol = socket.IPPROTO_TCP if wanted[1] == socket.SOCK_RAW else 0
        with socket.socket(*wanted, protocol) as sock:
            socket.send_fds(channel, [b"."], [sock.fileno()])


if __name__ == "__main__":
    main()
