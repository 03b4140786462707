"""Parsers for host names, addresses and ports."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping

from jail.policy.amounts import count
from jail.policy.checking import Invalid, distinct, shown, table, text
from jail.policy.network import WEB_PORTS, HostPattern, Publish

_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
# The C library reads a name that ends in a number, such as 127.1 or 0x7f000001, as an address.
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*")
# The standard library's IDNA 2003 rewrites these, so it would name another host than browsers do.
_AMBIGUOUS = frozenset("\u00df\u1e9e\u03c2\u200c\u200d")


def _address(spelling: str) -> str | None:
    try:
        return None if "%" in spelling else str(ipaddress.ip_address(spelling))
    except ValueError:
        return None


def _domain(spelling: str) -> str:
    if not _AMBIGUOUS.isdisjoint(spelling):
        raise Invalid(f"{shown(spelling)} has two encodings, so write its xn-- form")
    if "*" in spelling:
        raise Invalid("a wildcard fits only before an allowed domain, as in *.example.com")
    try:
        name = spelling[:1024].encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        name = ""
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)) or _NUMBER.fullmatch(labels[-1]):
        raise Invalid(f"expected a host such as api.example.com, got {shown(spelling)}")
    return name


def pattern(value: object) -> HostPattern:
    spelling = text(str(value) if isinstance(value, HostPattern) else value, "a host").strip()
    if "/" in spelling or "@" in spelling:  # not quoted, since a URL may hold a password
        raise Invalid("expected HOST or HOST:PORT, not a URL or a range; http rules take paths")
    if address := _address(spelling):
        return HostPattern(address)
    name, colon, tail = spelling.rpartition(":")
    if not colon or spelling.endswith("]"):
        name, ports = spelling, tuple[int, ...](WEB_PORTS)
    else:
        ports = tuple(sorted({_port(port) for port in tail.split(",")}))
    if name.startswith("*."):
        return HostPattern("*." + _domain(name[2:]), ports)
    bare = name[1:-1] if name.startswith("[") and name.endswith("]") else name
    return HostPattern(_address(bare) or _domain(name), ports)


def _port(spelling: str, low: int = 1) -> int:
    try:
        return count(spelling, low, 65535)
    except Invalid:
        raise Invalid(f"expected a port from {low} to 65535, got {shown(spelling)}") from None


def patterns(value: object, folder: str | None = None) -> tuple[HostPattern, ...]:
    return distinct(value, pattern)


def pins(value: object, folder: str | None) -> Mapping[str, str]:
    return table(value, lambda name: _domain(text(name, "a host").strip()), _pin)


def _pin(name: str, value: object) -> str:
    if isinstance(value, Mapping):
        raise Invalid('put a name with dots in quotes, as in "db.example.com" = "10.0.0.7"')
    if isinstance(value, ipaddress.IPv4Address | ipaddress.IPv6Address):
        value = str(value)
    address = _address(text(value, "an IP address").strip().removeprefix("[").removesuffix("]"))
    if address is None:
        raise Invalid(f"expected an IP address, got {shown(value)}")
    return address


def published(value: object, folder: str | None) -> tuple[Publish, ...]:
    entries = distinct(value, _publish)
    taken = set()
    for entry in entries:
        if entry.host and entry.host in taken:
            raise Invalid(f"host port {entry.host} is given twice")
        taken.add(entry.host)
    return entries


def _publish(value: object) -> Publish:
    if type(value) is int:
        value = str(count(value, 1, 65535))
    spelling = text(str(value) if isinstance(value, Publish) else value, "[HOST:]JAIL ports")
    host, colon, jail = spelling.rpartition(":")
    return Publish(_port(host, 0) if colon else _port(jail), _port(jail))
