"""One connection from the jail to an allowed host: find out what it speaks, and serve that."""

from __future__ import annotations

import asyncio
import ssl

from jail.gateway import loop, sniff, tunnel
from jail.gateway.link import Link
from jail.gateway.refusal import Refusal, Unreachable, malformed
from jail.gateway.routes import Destination
from jail.gateway.streams import Stream, TlsStream, reset
from jail.policy.network import WEB_PORTS

HANDSHAKE_TIME = 10.0
_CLIENT_SPEAKS_WITHIN = 0.01  # seconds; after that, assume that the server speaks first


async def serve(link: Link, destination: Destination, client: Stream) -> None:
    gateway = link.gateway
    try:
        if gateway.routes.rules(destination) or gateway.vault.names_for(destination):
            await _inspect(link, destination, client)
        else:
            await _pass_through(link, destination, client)
    except Refusal as refusal:
        link.deny("connect", str(destination), refusal)
        reset(client.sock)
    except Unreachable as failure:
        link.record("connect", str(destination), error=str(failure))
        reset(client.sock)


async def _inspect(link: Link, destination: Destination, client: Stream) -> None:
    """Serve a host with rules or secrets. Only HTTP passes, and it is read even inside TLS."""
    from jail.gateway import http

    start = await _peek(client)
    if sniff.is_tls(start):
        await _check_server_name(destination, client)
        client = await _end_tls(link, destination, client)
    await http.Proxy(link, destination, client).serve()


async def _end_tls(link: Link, destination: Destination, client: Stream) -> Stream:
    assert link.gateway.authority is not None
    secure = TlsStream(client, link.gateway.authority.context_for(destination.spellings[0]), None)
    try:
        async with asyncio.timeout(HANDSHAKE_TIME):
            await secure.handshake()
    except (ssl.SSLError, TimeoutError) as error:
        why = getattr(error, "reason", "timed out")
        message = f"TLS with the gateway failed ({why}); the client must trust $SSL_CERT_FILE"
        raise Refusal("tls", message) from None
    return secure


async def _pass_through(link: Link, destination: Destination, client: Stream) -> None:
    server = None
    try:
        if destination.port not in WEB_PORTS and not await _speaks_soon(client):
            link.charge(requests=1)
            server = await link.gateway.dialer.open(destination)
            await _either_speaks(client, server)
        start = b"" if client.is_quiet() and server else await _peek(client)
        # Always on port 80, or a request sent a byte at a time could name any Host.
        if sniff.is_http(start) or (destination.port == 80 and start):
            from jail.gateway import http

            await http.Proxy(link, destination, client, server).serve()
            return
        if sniff.is_tls(start):
            await _check_server_name(destination, client)
        if server is None:
            link.charge(requests=1)
            server = await link.gateway.dialer.open(destination)
        link.record("connect", str(destination))
        await tunnel.join(client, server, link.delivery(str(destination)), tunnel.metered(link))
    except (Refusal, OSError):
        if server:
            reset(server.sock)
        raise
    finally:
        if server:
            server.close()


async def _speaks_soon(client: Stream) -> bool:
    try:
        async with asyncio.timeout(_CLIENT_SPEAKS_WITHIN):
            await client.readable()
    except TimeoutError:
        return not client.is_quiet()
    return True


async def _either_speaks(client: Stream, server: Stream) -> None:
    async with loop.running(client.readable(), server.readable()) as waits:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)


async def _peek(client: Stream) -> bytes:
    client.unread(start := await client.read())
    return start


async def _check_server_name(destination: Destination, client: Stream) -> None:
    """One address often serves many sites, and the name in the handshake chooses among them."""
    data = b""
    try:
        async with asyncio.timeout(HANDSHAKE_TIME):
            while (hello := sniff.client_hello(data)) is None:
                if not (more := await client.read()):
                    raise ValueError("it ends early")
                data += more
        name = sniff.server_name(hello)
    except TimeoutError:
        raise Refusal("slow", "the TLS handshake took too long") from None
    except ValueError:
        raise malformed("the TLS handshake is malformed") from None
    if name is not None and name not in destination.spellings:
        raise Refusal("mismatch", f"TLS asks for {name[:255]!a}, not for the name dialled")
    client.unread(data)
