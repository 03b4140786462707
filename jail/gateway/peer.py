"""One end of an HTTP connection: h11's state machine on a stream."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import h11

from jail.gateway import paths
from jail.gateway.messages import MAX_HEAD
from jail.gateway.streams import Stream

_EVENTS_PER_TURN = 64


class Peer:
    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self._queued: list[bytes] = []
        self._events = 0
        self.received = 0  # bytes
        self.trailers: list[tuple[bytes, bytes]] = []

    async def arrived(self) -> object:
        """The next event, or None if it has yet to be read."""
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:  # one read can hold thousands
            await asyncio.sleep(0)
        event = self.state.next_event()
        return None if event is h11.NEED_DATA else event

    async def receive(self) -> object:
        while (event := await self.arrived()) is None:
            self.state.receive_data(data := await self.stream.read())
            self.received += len(data)
        return event

    async def await_request(self) -> None:
        """Wait for a request's first byte. Empty lines may come before it (RFC 9112, 2.2)."""
        stream = self.detach()
        self.start_afresh()
        while (data := await stream.read()) and not data.lstrip(b"\r\n"):
            pass
        stream.unread(data.lstrip(b"\r\n"))

    async def request(self) -> tuple[h11.Request, bytes] | None:
        """The next request, and its target as it was sent. Call `await_request` first.

        h11 takes only ASCII in a target, but curl and others send what the user typed.
        """
        data = await self.stream.read()
        while data[:1].isalpha() and b"\n" not in data and len(data) <= MAX_HEAD:
            if not (more := await self.stream.read()):
                break
            data += more
        line, end, rest = data.partition(b"\n")
        self.state.receive_data(paths.escaped(line.decode("latin-1")).encode() + end + rest)
        request = await self.receive()
        return (request, line.split(b" ")[1]) if isinstance(request, h11.Request) else None

    async def body(self) -> AsyncIterator[bytes]:
        """Afterwards, `trailers` holds the fields that followed it."""
        while isinstance(event := await self.receive(), h11.Data):
            yield event.data
        self.trailers = event.headers.raw_items() if isinstance(event, h11.EndOfMessage) else []

    def queue(self, *events: h11.Event) -> None:
        for event in events:
            self._queued += self.state.send_with_data_passthrough(event) or ()

    async def send(self, *events: h11.Event) -> None:
        """Write these and all that is queued, together: each write wakes the reader."""
        self.queue(*events)
        data, self._queued = b"".join(self._queued), []
        await self.stream.write(data)

    def start_next(self) -> bool:
        """Whether the connection can carry another exchange."""
        if done := self.state.our_state is self.state.their_state is h11.DONE:
            self.state.start_next_cycle()
        return done

    def start_afresh(self) -> None:
        """Forget the exchanges so far, and all that h11 has read."""
        self.state = h11.Connection(self.state.our_role, max_incomplete_event_size=MAX_HEAD)

    def detach(self) -> Stream:
        """The stream, from where h11 has read to."""
        self.stream.unread(self.state.trailing_data[0])
        return self.stream
