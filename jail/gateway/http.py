"""Serve the HTTP requests on one connection: check each, then refuse, mock or forward it."""

from __future__ import annotations

import asyncio
from http import HTTPStatus

import h11

from jail.gateway import messages, paths, responses, routes
from jail.gateway.exchange import Exchange
from jail.gateway.link import MAX_DETAIL, Link, excerpt
from jail.gateway.messages import Head, Headers
from jail.gateway.peer import Peer
from jail.gateway.refusal import Refusal, Unanswered, Unreachable, malformed
from jail.gateway.streams import Stream, TlsStream, reset
from jail.policy.network import Mock

HEAD_TIME = 10.0
_LINGER_TIME = 5.0
_TAKE_BODIES = ("POST", "PUT", "PATCH")
_REASONS = {status.value: status.phrase for status in HTTPStatus}


class Proxy:
    def __init__(
        self,
        link: Link,
        destination: routes.Destination,
        client: Stream,
        server: Stream | None = None,
    ) -> None:
        self._link = link
        self._delivery = link.delivery(str(destination))
        self._destination = destination
        self._client = Peer(h11.SERVER, client)
        self._server = Peer(h11.CLIENT, server) if server else None
        self._prepaid = int(server is not None)  # dialling it was charged as a request
        self._tls = isinstance(client, TlsStream)
        self._rules = link.gateway.routes.rules(destination)
        self._secrets = link.gateway.vault.names_for(destination)
        self._forward_headers: Headers | None = None  # set while the server is a forward proxy
        scheme, usual_port = ("https", 443) if self._tls else ("http", 80)
        self._origin = f"{scheme}://{destination}".removesuffix(f":{usual_port}")
        self._method = self._target = ""

    async def serve(self) -> None:
        try:
            while await self._serve_one():
                self._delivery.begin()
        finally:
            self._drop_server()
        self._delivery.finish()
        await self._linger()

    async def _serve_one(self) -> bool:
        """Returns whether another request may follow."""
        self._method, self._target = "", self._origin
        try:
            if request := await self._next_request():
                await self._answer(*request)
        except h11.RemoteProtocolError as error:
            await self._deny(malformed("the request is not valid HTTP", error.error_status_hint))
        except Refusal as refusal:
            await self._deny(refusal)
        except Unanswered as failure:
            # Hang up too. A client retries after that (RFC 9112, 9.3.1), but not after a 502.
            self._link.record("http", self._target, error=str(failure))
            return False
        except Unreachable as failure:
            self._link.record("http", self._target, error=str(failure))
            await self._fail(502, str(failure), [])
        return self._client.start_next()

    async def _next_request(self) -> tuple[h11.Request, bytes] | None:
        await self._client.await_request()  # an idle connection may stay open
        try:
            async with asyncio.timeout(HEAD_TIME):
                return await self._client.request()
        except TimeoutError:
            raise Refusal("slow", "the request's headers took too long", 408) from None

    async def _answer(self, request: h11.Request, target: bytes) -> None:
        self._method = request.method.decode()
        self._target = f"{self._method} {self._origin}"
        head = messages.check(request, target, self._destination)
        self._target += paths.escaped(head.path)
        if not self._rules:
            self._link.charge(1 - self._prepaid, head.size + (head.length or 0))
            self._prepaid = 0
            return await self._forward(head)
        path = head.path and paths.canonical(paths.escaped(head.path))
        head = head._replace(path=path, query=paths.escaped(head.query))
        self._target = f"{self._method} {self._origin}{head.path}"
        messages.refuse_overrides(head.headers)
        # `OPTIONS *` concerns the whole server, and so needs a rule for every path.
        rule = routes.choose(self._rules, head.method, head.path or "/*", head.query[1:])
        if rule.given.mock:
            self._link.admit(rule.window, 0, rule.given.cost)
            return await self._mock(head, rule.given.mock)
        self._link.admit(rule.window, head.size + (head.length or 0), rule.given.cost)
        return await self._forward(head)

    async def _mock(self, head: Head, mock: Mock) -> None:
        if self._client.state.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        body, size = b"", 0
        async for data in self._client.body():
            body, size = body + data[: MAX_DETAIL - len(body)], size + len(data)
        intent = {"query": head.query[1 : MAX_DETAIL + 1], "body": excerpt(body), "size": size}
        self._link.record("http", self._target, True, mock=True, status=mock.status, **intent)
        headers = [(name.encode(), value.encode()) for name, value in mock.headers]
        await self._respond(mock.status, headers, mock.body)

    async def _forward(self, head: Head) -> None:
        answered = False

        def record(status: int) -> None:
            nonlocal answered
            answered = True
            self._link.record("http", self._target, status=status)

        try:
            server = await self._reach(head)
            request, rewriter = self._outgoing(head)
            exchange = Exchange(self._link, self._delivery, self._client, server, rewriter, record)
            reusable = await exchange.run(request, head.length)
        except (asyncio.CancelledError, OSError):
            if not answered:
                self._link.record("http", self._target, error="it ended before the response")
            raise
        if not reusable:
            self._drop_server()

    async def _reach(self, head: Head) -> Peer:
        if self._server and not self._server.stream.is_quiet():  # it hung up while idle
            self._drop_server()
        if self._server is None:
            dialer = self._link.gateway.dialer
            proxy = None if self._tls else dialer.forward_proxy(self._destination)
            self._forward_headers = proxy.headers if proxy else None
            tls_name = head.host if self._tls else None
            stream = await dialer.open(self._destination, tls_name, forward=bool(proxy))
            self._server = Peer(h11.CLIENT, stream)
        return self._server

    def _drop_server(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None

    def _outgoing(self, head: Head) -> tuple[h11.Request, responses.Unchanged]:
        headers, rewriter = self._with_secrets(head)
        # After any other upgrade, such as to HTTP/2, requests would pass unread.
        inspected = self._rules or self._secrets
        if head.upgrade and (head.upgrade.lower() == b"websocket" or not inspected):
            headers = headers + messages.upgrading(head.upgrade)
        elif head.last or (self._rules and head.length != 0 and head.method not in _TAKE_BODIES):
            # A server that ignores this body would read it as a request that no rule has seen.
            headers = [*headers, (b"Connection", b"close")]
        target = head.path + head.query
        if self._forward_headers is not None:
            target, headers = self._origin + target, headers + self._forward_headers
        request = h11.Request(method=head.method, target="*", headers=headers)
        if target:  # set past h11's check, which it has passed but for bytes beyond ASCII
            object.__setattr__(request, "target", target.encode("latin-1"))
        return request, rewriter

    def _with_secrets(self, head: Head) -> tuple[Headers, responses.Unchanged]:
        gateway, host = self._link.gateway, str(self._destination)
        if not gateway.vault.placeholders:
            return head.headers, responses.Unchanged()
        private = self._tls or gateway.dialer.stays_on_host(self._destination.name)
        swap = gateway.vault.swap(head.headers, self._secrets if private else set())
        for name in sorted(swap.used):
            self._link.record("secret", name, host=host)
        for name in sorted(swap.withheld):
            why = "needs TLS" if name in self._secrets else "is not one of its hosts"
            self._link.record("secret", name, False, host=host, reason=f"{host} {why}")
        if not self._secrets:
            return swap.headers, responses.Unchanged()
        # Scrub even if this request has no secret, since the server may repeat an earlier one.
        headers = messages.without(swap.headers, b"accept-encoding", b"sec-websocket-extensions")
        headers.append((b"Accept-Encoding", b"identity"))
        return headers, responses.Scrubbed(swap.scrubber, head.method)

    async def _deny(self, refusal: Refusal) -> None:
        self._link.deny("http", self._target, refusal)
        wait = [(b"Retry-After", b"%d" % refusal.retry_after)] if refusal.retry_after else []
        await self._fail(refusal.status, str(refusal), wait)

    async def _fail(self, status: int, message: str, headers: Headers) -> None:
        self._drop_server()
        self._delivery.finish()
        if self._client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            reset(self._client.stream.sock)  # part of a response is out, and must not look whole
            raise ConnectionAbortedError
        headers += [(b"Content-Type", b"text/plain; charset=utf-8"), (b"Connection", b"close")]
        await self._respond(status, headers, f"pyjail: {message}\n".encode())

    async def _respond(self, status: int, headers: Headers, body: bytes) -> None:
        if status != 204:
            headers = [*headers, (b"Content-Length", b"%d" % len(body))]
        reason = _REASONS.get(status, "")
        self._client.queue(h11.Response(status_code=status, reason=reason, headers=headers))
        if body and self._method != "HEAD":
            self._client.queue(h11.Data(data=body))
        await self._client.send(h11.EndOfMessage())

    async def _linger(self) -> None:
        """Closing over unread input resets the connection, and the client may lose the answer."""
        async with asyncio.timeout(_LINGER_TIME):
            await self._client.stream.finish()
            while await self._client.stream.read():
                pass
