"""Which addresses a name may lead to without a pin. No I/O."""

from __future__ import annotations

import socket
from ipaddress import IPv4Address, IPv6Address, ip_network

# Our own table, because `is_global` differs between patch releases of Python.
_NOT_PUBLIC = tuple(
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # this host
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier NAT, mesh VPNs, and one cloud's metadata service
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host agent
        "169.254.0.0/16",  # link-local, and most metadata services
        "172.16.0.0/12",
        "192.0.0.0/24",  # protocol assignments
        "192.0.2.0/24",  # documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",
        "198.18.0.0/15",  # benchmarks
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/3",  # multicast, reserved, broadcast
        "2001::/23",  # protocol assignments, Teredo among them
        "2001:db8::/32",  # documentation
        "3fff::/20",  # documentation
    )
)
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def parse(text: str) -> IPv4Address | IPv6Address | None:
    """The address that `text` reaches, in any spelling libc accepts; None if it is no address."""
    try:
        if ":" not in text:
            return IPv4Address(socket.inet_aton(text))
        address = IPv6Address(text.strip("[]").partition("%")[0])
    except (OSError, ValueError):
        return None
    return address.ipv4_mapped or address


def is_public(text: str) -> bool:
    address = parse(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            address = IPv4Address(address.packed[12:])
        elif address.sixtofour:
            address = address.sixtofour
        elif address not in _GLOBAL_UNICAST:
            return False
    return address is not None and not any(address in network for network in _NOT_PUBLIC)


def is_loopback(text: str) -> bool:
    address = parse(text)
    return address is not None and address.is_loopback
