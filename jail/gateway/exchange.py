"""Carry one permitted request to its server and the response back, both as they come."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Iterator

import h11

from jail.gateway import loop, responses, tunnel
from jail.gateway.link import Delivery, Link
from jail.gateway.peer import Peer
from jail.gateway.refusal import Unanswered, Unreachable

WATCH_EVERY = 1.0
_BULK = 1 << 20  # from this length, h11's copies of a body are worth avoiding


class Exchange:
    def __init__(
        self,
        link: Link,
        delivery: Delivery,
        client: Peer,
        server: Peer,
        rewriter: responses.Unchanged,
        on_status: Callable[[int], None],
    ) -> None:
        self._link = link
        self._delivery = delivery
        self._client = client
        self._server = server
        self._rewriter = rewriter
        self._on_status = on_status
        self._uploaded = self._reusable = False
        self._pieces: list[bytes] = []
        self._upload_over = asyncio.Event()
        self._status = 0

    async def run(self, request: h11.Request, length: int | None) -> bool:
        """`length` is the body's, or None if chunked. Returns whether to reuse the server."""
        self._server.queue(request)
        self._watch_client()
        try:
            with self._delivery.delivering(self._client.stream, self._server.stream):
                if length == 0:
                    await self._upload(length)
                    await self._download(request)
                else:  # the server may answer, or ask for the body, before it has all of it
                    await loop.alongside(self._download_early(request), self._upload(length))
        finally:
            self._timer.cancel()
        if self._server.state.their_state is h11.SWITCHED_PROTOCOL:
            self._delivery.begin()
            inside, outside = self._client.detach(), self._server.detach()
            outward, inward = tunnel.metered(self._link), self._rewriter.upgraded
            await tunnel.join(inside, outside, self._delivery, outward, inward)
        return self._reusable

    def _watch_client(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(WATCH_EVERY, self._pass_on_hang_up)

    def _pass_on_hang_up(self) -> None:
        """Notice a client that hangs up while it waits, so that a silent server is closed too."""
        if self._uploaded and self._client.stream.has_finished():
            with contextlib.suppress(OSError):
                self._server.stream.sock.shutdown(socket.SHUT_WR)
        else:
            self._watch_client()

    async def _upload(self, length: int | None) -> None:
        listening = await self._offer()
        async for data in self._client.body():
            if length is None:  # a stated length was charged in advance
                self._link.charge(upload=len(data))
            listening = listening and await self._offer(h11.Data(data=data))
        if self._client.trailers:  # they would be headers that no check has seen
            reason = "the gateway does not pass on a request's trailers; send them as headers"
            self._link.record("dropped", "trailers", False, reason=reason)
        if listening:
            await self._offer(h11.EndOfMessage())
        self._uploaded = True
        if listening and (length == 0 or await self._server.stream.delivered()):
            self._delivery.finish()
        else:
            self._delivery.give_up()
        self._upload_over.set()

    async def _offer(self, *events: h11.Event) -> bool:
        """Send, and say whether the server is still listening. If not, it may yet have answered."""
        try:
            await self._server.send(*events)
        except OSError:
            return False
        return True

    async def _download_early(self, request: h11.Request) -> None:
        """A server that accepts a request before it has read the body still gets all of it."""
        awaits_leave = any(name == b"expect" for name, _ in request.headers)
        await self._download(request)
        if 200 <= self._status < 300 and not self._reusable and not awaits_leave:
            if self._client.state.our_state is h11.MUST_CLOSE:
                await self._client.stream.finish()  # this may be what ends the response
            await self._upload_over.wait()

    async def _download(self, request: h11.Request) -> None:
        received = self._server.received
        try:
            response = await self._relay_heads()
        except Unreachable as failure:
            if self._server.received > received or isinstance(failure.__context__, ssl.SSLError):
                raise
            raise Unanswered("the server hung up without an answer") from None
        self._status = response.status_code
        if response.status_code == 101:
            await self._client.send()
        elif length := self._bulk_length(request, response):
            await self._relay_bulk(length)
        else:
            await self._relay_body()

    async def _relay_heads(self) -> h11.Response | h11.InformationalResponse:
        while isinstance(head := await self._next(), h11.Response | h11.InformationalResponse):
            self._client.queue(self._rewriter.head(head))
            if head.status_code >= 200 or head.status_code == 101:
                self._on_status(head.status_code)
                return head
        raise Unreachable("the server hung up without an answer")

    async def _relay_body(self) -> None:
        client, server = self._client, self._server
        while isinstance(event := await self._next(), h11.Data):
            for number, piece in enumerate(self._rewriter.body(event.data)):
                if number:  # one read can inflate a thousandfold
                    await self._flush()
                    await asyncio.sleep(0)
                self._pieces.append(piece)
        assert isinstance(event, h11.EndOfMessage)
        takes_trailers = client.state.their_http_version == b"1.1"
        *rest, end = self._rewriter.end(event.headers.raw_items() if takes_trailers else [])
        self._pieces += [data.data for data in rest if isinstance(data, h11.Data)]
        await self._flush(end)
        self._reusable = server.start_next() and not server.state.trailing_data[0]

    def _bulk_length(
        self, request: h11.Request, response: h11.Response | h11.InformationalResponse
    ) -> int:
        """The length of a large body that can pass unread; 0 for any other."""
        fields = dict(response.headers)
        length = int(fields.get(b"content-length", 0))
        has_body = request.method != b"HEAD" and response.status_code not in (204, 304)
        plain = b"transfer-encoding" not in fields and not self._rewriter.changes_body
        return length if length >= _BULK and has_body and plain else 0

    async def _relay_bulk(self, length: int) -> None:
        stream = self._server.detach()
        await self._client.send()
        while length:
            with _blaming_server():
                if not (data := await stream.read()):
                    raise ConnectionResetError
            stream.unread(data[length:])
            data = data[:length]
            length -= len(data)
            await self._client.send(h11.Data(data=data))
        await self._client.send(h11.EndOfMessage())
        if self._server.state.our_state is h11.DONE:  # not MUST_CLOSE, nor still uploading
            self._server.start_afresh()
            self._reusable = True

    async def _flush(self, *events: h11.Event) -> None:
        """Send one chunk. A border before held-back bytes would reveal how a secret begins."""
        data, self._pieces = b"".join(self._pieces), []
        if data:
            self._client.queue(h11.Data(data=data))
        await self._client.send(*events)

    async def _next(self) -> object:
        """The server's next event. What is queued for the client goes out before any wait."""
        with _blaming_server():
            event = await self._server.arrived()
        if event is None:
            await self._flush()
            with _blaming_server():
                event = await self._server.receive()
        return event


@contextlib.contextmanager
def _blaming_server() -> Iterator[None]:
    try:
        yield
    except (OSError, h11.RemoteProtocolError):
        # h11's own message quotes the response, which may hold a secret.
        raise Unreachable("the server hung up, or its response is not valid HTTP") from None
