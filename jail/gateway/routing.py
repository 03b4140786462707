"""Make every address local to a jail's network namespace, which has nowhere else to send it.

Then the gateway can listen on an allowed address, and can see the refusal of any other.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from ipaddress import IPv4Network

from jail.gateway.dial import MakeSocket

_NEW_ROUTE, _NEW_RULE, _DELETE_RULE = 24, 32, 33
_REQUEST_ACK, _REQUEST_ACK_CREATE = 0x5, 0x405
_TO_TABLE, _BLACKHOLE = 1, 6
_SOURCE, _PRIORITY, _FIREWALL_MARK, _IP_PROTOCOL = 2, 6, 10, 22
_TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL = 255, 3, 254, 2
_OUTPUT_INTERFACE, _LOOPBACK_INDEX = 4, 1


def claim_all(make_socket: MakeSocket, family: int) -> None:
    """`ip route add local default dev lo table local`. Raises OSError."""
    route = bytes([family, 0, 0, 0, _TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL])
    route += struct.pack("IHHI", 0, 8, _OUTPUT_INTERFACE, _LOOPBACK_INDEX)
    with make_socket(socket.AF_NETLINK, socket.SOCK_DGRAM) as netlink:
        _request(netlink, _NEW_ROUTE, route)


def discard_tcp_from(make_socket: MakeSocket, source: IPv4Network, *, unless_marked: int) -> None:
    """As with `ip rule`. The kernel's rule for the local table comes first, so it has to move."""
    mark = _attribute(_FIREWALL_MARK, struct.pack("I", unless_marked))
    tcp_from = _attribute(_SOURCE, source.network_address.packed)
    tcp_from += _attribute(_IP_PROTOCOL, bytes([socket.IPPROTO_TCP]))
    with make_socket(socket.AF_NETLINK, socket.SOCK_DGRAM) as netlink:
        _request(netlink, _NEW_RULE, _rule(1, _TO_TABLE) + mark)
        _request(netlink, _NEW_RULE, _rule(2, _BLACKHOLE, source.prefixlen) + tcp_from)
        _request(netlink, _NEW_RULE, _rule(3, _TO_TABLE))
        _request(netlink, _DELETE_RULE, _rule(0, _TO_TABLE), _REQUEST_ACK)


def _rule(priority: int, action: int, source_bits: int = 0) -> bytes:
    table = _TABLE_LOCAL if action == _TO_TABLE else 0
    header = struct.pack("8BI", socket.AF_INET, 0, source_bits, 0, table, 0, 0, action, 0)
    return header + _attribute(_PRIORITY, struct.pack("I", priority))


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _request(
    netlink: socket.socket, kind: int, body: bytes, flags: int = _REQUEST_ACK_CREATE
) -> None:
    netlink.send(struct.pack("IHHII", 16 + len(body), kind, flags, 1, 0) + body)
    (code,) = struct.unpack_from("i", netlink.recv(1024), 16)
    if -code not in (0, errno.EEXIST):
        raise OSError(-code, os.strerror(-code))
