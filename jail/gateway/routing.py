"""Make every address local to a jail's network namespace, which has nowhere else to send it.

Then the gateway can listen on an allowed address, and can see the refusal of any other.
"""

from __future__ import annotations

import errno
import os
import socket
import struct

from jail.gateway.dial import MakeSocket

_NEW_ROUTE, _REQUEST_ACK_CREATE = 24, 0x405
_TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL = 255, 3, 254, 2
_OUTPUT_INTERFACE, _LOOPBACK_INDEX = 4, 1


def claim_all(make_socket: MakeSocket, family: int) -> None:
    """`ip route add local default dev lo table local`. Raises OSError."""
    route = bytes([family, 0, 0, 0, _TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL])
    route += struct.pack("IHHI", 0, 8, _OUTPUT_INTERFACE, _LOOPBACK_INDEX)
    header = struct.pack("IHHII", 16 + len(route), _NEW_ROUTE, _REQUEST_ACK_CREATE, 1, 0)
    with make_socket(socket.AF_NETLINK, socket.SOCK_DGRAM) as netlink:
        netlink.send(header + route)
        (code,) = struct.unpack_from("i", netlink.recv(1024), 16)
    if -code not in (0, errno.EEXIST):
        raise OSError(-code, os.strerror(-code))
