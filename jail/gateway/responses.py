"""Turn a server's response into the one that the jail gets. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import h11

from jail.gateway import messages
from jail.gateway.refusal import Unreachable
from jail.gateway.scrub import Inflater, Scrubber
from jail.gateway.websocket import FrameScrubber


class Unchanged:
    """For a host that is sent no secret."""

    changes_body = False

    def head(self, response: h11.Response | h11.InformationalResponse) -> h11.Event:
        headers = self._headers(response)
        if response.status_code == 101:
            protocol = dict(response.headers).get(b"upgrade", b"websocket")
            headers += messages.upgrading(self._text(protocol))
        return type(response)(
            status_code=response.status_code, reason=self._text(response.reason), headers=headers
        )

    def _headers(self, response: h11.Response | h11.InformationalResponse) -> messages.Headers:
        return messages.end_to_end(response.headers.raw_items())

    def _text(self, text: bytes) -> bytes:
        return text

    def body(self, data: bytes) -> Iterable[bytes]:
        return (data,)

    def end(self, trailers: messages.Headers) -> Iterator[h11.Event]:
        yield h11.EndOfMessage(headers=[(self._text(k), self._text(v)) for k, v in trailers])

    def upgraded(self, data: bytes) -> bytes:
        return data


class Scrubbed(Unchanged):
    changes_body = True

    def __init__(self, scrubber: Scrubber, method: str) -> None:
        self._scrubber = scrubber
        self._method = method
        self._inflater: Inflater | None = None
        self._frames = FrameScrubber(scrubber)

    def _headers(self, response: h11.Response | h11.InformationalResponse) -> messages.Headers:
        headers = super()._headers(response)
        status = response.status_code
        if self._method != "HEAD" and status >= 200 and status not in (204, 304):
            codings = [v.lower() for k, v in response.headers if k == b"content-encoding"]
            if codings := [coding for coding in codings if coding not in (b"", b"identity")]:
                if len(codings) > 1 or codings[0] not in Inflater.ENCODINGS:
                    raise Unreachable("the response is compressed in a way that cannot be scrubbed")
                self._inflater = Inflater()
            # Scrubbing may change the length, so h11 sends the body in chunks.
            headers = messages.without(headers, b"content-length", b"content-encoding")
        return [(self._text(name), self._text(value)) for name, value in headers]

    def _text(self, text: bytes) -> bytes:
        return self._scrubber.whole(text)

    def body(self, data: bytes) -> Iterable[bytes]:
        return map(self._scrubber.feed, self._inflater.feed(data) if self._inflater else (data,))

    def end(self, trailers: messages.Headers) -> Iterator[h11.Event]:
        if self._inflater:
            self._inflater.finish()
        if rest := self._scrubber.feed(b"", last=True):
            yield h11.Data(data=rest)
        yield from super().end(trailers)

    def upgraded(self, data: bytes) -> bytes:
        return self._frames.feed(data)
