"""Check a request's head, and decide which headers cross the gateway. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

import h11

from jail.gateway.refusal import Refusal, malformed
from jail.gateway.routes import Destination

Headers = list[tuple[bytes, bytes]]

MAX_HEAD = 64 * 1024
MAX_HEADERS = 256

# These headers concern only one hop. Transfer-Encoding stays, since h11 frames by it.
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection upgrade http2-settings".split()
)
# Were `Connection` able to remove these, the server would read another request than we did.
_FRAMING = frozenset((b"host", b"content-length", b"transfer-encoding"))
# Some servers let these overrule the method, path or host that a rule was matched on.
_OVERRIDES = frozenset(
    b"x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url "
    b"x-forwarded-host".split()
)
_ABSOLUTE = re.compile(r"https?://([^/?]*)/?(.*)", re.IGNORECASE)
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::(\d{1,5}))?")


class Head(NamedTuple):
    """A request that can be read in only one way."""

    method: str
    host: str  # the spelling of the destination that the client used
    path: str  # bytes as Latin-1, like the query; empty for `OPTIONS *`
    query: str  # with its "?"
    headers: Headers  # end-to-end ones, with Host
    length: int | None  # of the body; None when chunked
    upgrade: bytes | None
    last: bool  # no request may follow on this connection

    @property
    def size(self) -> int:
        """Bytes in the request line and headers."""
        fields = sum(len(name) + len(value) + 4 for name, value in self.headers)
        fields += len(self.upgrade or b"")
        return len(f"{self.method} {self.path}{self.query} HTTP/1.1\r\n\r\n") + fields


def check(request: h11.Request, sent_target: bytes, destination: Destination) -> Head:
    fields = dict(request.headers)
    chunked = b"transfer-encoding" in fields
    if request.http_version not in (b"1.0", b"1.1"):
        raise malformed("only HTTP/1.0 and HTTP/1.1 are spoken here", 505)
    if chunked and (b"content-length" in fields or request.http_version == b"1.0"):
        raise malformed("the length of the body is ambiguous")
    if request.method == b"CONNECT":
        raise malformed("CONNECT would lead past the gateway", 405)
    target = sent_target.decode("latin-1")
    if absolute := _ABSOLUTE.fullmatch(target):
        _named_host(absolute[1], destination)
        is_bare = absolute.end(1) == len(target)
        target = "*" if is_bare and request.method == b"OPTIONS" else "/" + absolute[2]
    if (request.method, target) == (b"OPTIONS", "*"):  # RFC 9112, 3.2.4
        target = ""
    elif not target.startswith("/") or "#" in target:
        raise malformed("the request's target is not a path")
    headers = end_to_end(request.headers.raw_items())
    if b"host" not in fields:
        fields[b"host"] = str(destination).encode()
        headers.insert(0, (b"Host", fields[b"host"]))
    host = _named_host(fields[b"host"].decode("latin-1"), destination)
    path, mark, query = target.partition("?")
    length = None if chunked else int(fields.get(b"content-length", 0))
    upgrade = fields.get(b"upgrade") if length == 0 else None
    last = request.http_version == b"1.0" or b"close" in fields.get(b"connection", b"").lower()
    head = Head(request.method.decode(), host, path, mark + query, headers, length, upgrade, last)
    if head.size > MAX_HEAD or len(request.headers) > MAX_HEADERS:
        raise malformed("the request's headers are too large or too many", 431)
    return head


def _named_host(authority: str, destination: Destination) -> str:
    parts = _AUTHORITY.fullmatch(authority.lower()) if len(authority) < 300 else None
    if parts and int(parts[3] or destination.port) == destination.port:
        if (name := parts[1] or parts[2]) in destination.spellings:
            return name
    raise Refusal("mismatch", f"the request is for {authority[:255]!a}, not for {destination}")


def refuse_overrides(headers: Headers) -> None:
    for name, _ in headers:
        if name.lower().replace(b"_", b"-") in _OVERRIDES:
            raise Refusal("override", f"the header {name.decode()} could overrule an http rule")


def end_to_end(headers: Headers) -> Headers:
    """Without the fields for one hop, which `Connection` may add to (RFC 9110, 7.6.1)."""
    options = b",".join(value for name, value in headers if name.lower() == b"connection")
    named = {option.strip() for option in options.lower().split(b",")} - _FRAMING
    dropped = _HOP_BY_HOP | named
    return [field for field in headers if field[0].lower() not in dropped]


def without(headers: Headers, *names: bytes) -> Headers:
    return [field for field in headers if field[0].lower() not in names]


def upgrading(protocol: bytes) -> Headers:
    return [(b"Connection", b"Upgrade"), (b"Upgrade", protocol)]
