"""Open connections to the world: resolve once, check the address, dial that address."""

from __future__ import annotations

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence

from jail.gateway import addresses, loop, proxies, trust
from jail.gateway.refusal import Refusal, Unreachable
from jail.gateway.routes import Destination
from jail.gateway.streams import Stream, TlsStream

MakeSocket = Callable[[int, int], socket.socket]

LOOPBACK = ("127.0.0.1", "::1")
_CONNECT_TIME = 30.0
_TIME_PER_ADDRESS = 3.0  # when there is another to try
_LOOKUP_TIME_BEHIND_PROXY = 2.0
_MAX_PROXY_REPLY = 16 * 1024


async def connect(candidates: Sequence[str], port: int, make: MakeSocket = socket.socket) -> Stream:
    """Connect to the first of these numeric addresses that answers."""
    for address in candidates[:-1]:
        try:
            async with asyncio.timeout(_TIME_PER_ADDRESS):
                return await connect([address], port, make)
        except OSError:
            continue
    family = socket.AF_INET6 if ":" in candidates[-1] else socket.AF_INET
    sock = loop.own_if_room(make(family, socket.SOCK_STREAM))
    try:
        await asyncio.get_running_loop().sock_connect(sock, (candidates[-1], port))
        return Stream(sock)
    except BaseException:
        sock.close()
        raise


async def _look_up(name: str) -> list[str]:
    found = await loop.in_thread(socket.getaddrinfo, name, None, 0, socket.SOCK_STREAM)
    # IPv4 first: a broken IPv6 route is common, and shows only as a timeout.
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]


class Dialer:
    def __init__(self, pins: Mapping[str, str], trusted: tuple[trust.Source, ...]) -> None:
        self._pins = pins
        self._proxies = proxies.Proxies(os.environ)
        self.trusted = trusted
        self._trusted_folder = os.environ.get("SSL_CERT_DIR")
        self._slow_names: set[str] = set()

    def _fixed(self, name: str) -> Sequence[str]:
        """The addresses that the policy itself gives for `name`, and so permits."""
        if name in self._pins:
            return [self._pins[name]]
        if name == "localhost":
            return LOOPBACK
        return [name] if addresses.parse(name) else []

    def stays_on_host(self, name: str) -> bool:
        return any(map(addresses.is_loopback, self._fixed(name)))

    def _direct(self, name: str) -> bool:
        # A proxy would resolve a pinned name for itself, and its loopback is not ours.
        return name in self._pins or self.stays_on_host(name)

    def forward_proxy(self, destination: Destination) -> proxies.Proxy | None:
        """The proxy that takes this destination's plain HTTP requests, if any."""
        return None if self._direct(destination.name) else self._proxies.plain(*destination)

    async def open(
        self, destination: Destination, tls_name: str | None = None, *, forward: bool = False
    ) -> Stream:
        """Connect, or raise Refusal or Unreachable. `forward` connects to `forward_proxy`."""
        stream = None
        try:
            async with asyncio.timeout(_CONNECT_TIME):
                stream = await self._open(destination, forward)
                return await self._secure(stream, tls_name) if tls_name else stream
        except BaseException as error:
            if stream:
                stream.close()
            if isinstance(error, OSError):
                raise Unreachable(f"cannot reach {destination}: {_why(error)}") from None
            raise

    async def _open(self, destination: Destination, forward: bool) -> Stream:
        name, port = destination
        if forward:
            proxy = self.forward_proxy(destination)
        else:
            proxy = None if self._direct(name) else self._proxies.tunnel(name, port)
        if proxy is None:
            return await connect(self._fixed(name) or await self._public(name), port)
        if not self._fixed(name):
            await self._check_behind_proxy(name)
        stream = None
        try:
            stream = await connect(await _look_up(proxy.name), proxy.port)
            if proxy.tls:
                stream = await self._secure(stream, proxy.name)
            if not forward:
                await _ask_for_tunnel(stream, proxy, destination)
            return stream
        except BaseException as error:
            if stream:
                stream.close()
            if isinstance(error, OSError):
                raise Unreachable(f"cannot use the caller's proxy: {_why(error)}") from None
            raise

    async def _public(self, name: str) -> list[str]:
        found = await _look_up(name)
        if not all(map(addresses.is_public, found)):
            # The address stays out of the message: the jail has no business knowing it.
            raise Refusal("private", f"{name} resolves to a private address, and is not pinned")
        return found

    async def _check_behind_proxy(self, name: str) -> None:
        """The proxy resolves the name, but an address that we can resolve is checked too."""
        try:
            if name not in self._slow_names:
                async with asyncio.timeout(_LOOKUP_TIME_BEHIND_PROXY):
                    await self._public(name)
        except TimeoutError:
            self._slow_names.add(name)
        except socket.gaierror:
            pass  # many such networks have no DNS for outside names

    async def _secure(self, stream: Stream, name: str) -> Stream:
        secure = TlsStream(stream, trust.client_context(self.trusted, self._trusted_folder), name)
        await secure.handshake()
        return secure


async def _ask_for_tunnel(stream: Stream, proxy: proxies.Proxy, destination: Destination) -> None:
    lines = [f"CONNECT {destination} HTTP/1.1".encode(), f"Host: {destination}".encode()]
    lines += map(b": ".join, proxy.headers)
    await stream.write(b"\r\n".join([*lines, b"", b""]))
    reply = b""
    while b"\r\n\r\n" not in reply and len(reply) < _MAX_PROXY_REPLY:
        if not (data := await stream.read()):
            break
        reply += data
    head, ended, rest = reply.partition(b"\r\n\r\n")
    status = re.match(rb"HTTP/1\.[01] (\d{3})", head)
    if not (status and ended and status[1].startswith(b"2")):
        said = f"status {status[1].decode()}" if status else "no status"
        raise Unreachable(f"the caller's proxy refused {destination}, with {said}")
    stream.unread(rest)


def _why(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); see SSL_CERT_FILE"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    return os.strerror(error.errno) if error.errno else "timed out"
