"""Take secrets out of a stream, however it is cut up or compressed. No I/O."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from jail.gateway.refusal import Unreachable

_STEP = 64 * 1024
_SHORTEST_BASE64 = 8  # anything shorter turns up by chance in ordinary data


def spellings(value: bytes) -> set[bytes]:
    """`value` as servers commonly echo it: raw, in JSON, in a URL, or inside base64."""
    in_json = json.dumps(value.decode(errors="replace"))[1:-1]
    texts = {
        in_json,
        in_json.replace("/", "\\/"),
        quote(value),
        quote(value, ""),
        quote_plus(value),
    }
    found = {value, *(text.encode() for text in texts)}
    for lead in range(3):
        # Only the characters that depend on nothing before or after the value.
        core = base64.b64encode(bytes(lead) + value)[
            (lead * 4 + 2) // 3 : (lead + len(value)) * 4 // 3
        ]
        if len(core) >= _SHORTEST_BASE64:
            found |= {core, core.replace(b"+", b"-").replace(b"/", b"_")}
    return found


class Scrubber:
    """Replaces each key of `replacements` with its value; the longest wins."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = replacements
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Scrub something complete, apart from the stream."""
        return self._replace(data, len(data))[0]

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Only a tail that could begin a secret is held back, so events in a stream do not wait."""
        data = self._held + data
        clean, self._held = self._replace(data, len(data) if last else self._doubtful_from(data))
        return clean

    def _doubtful_from(self, data: bytes) -> int:
        earliest = len(data)
        for secret in self._replacements:
            at = data.find(secret[0], max(0, len(data) - len(secret) + 1), earliest)
            while at >= 0 and not secret.startswith(data[at:]):
                at = data.find(secret[0], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest

    def _replace(self, data: bytes, limit: int) -> tuple[bytes, bytes]:
        """Replace what starts before `limit`. Returns the clean part and the rest."""
        present = [secret for secret in self._replacements if secret in data]
        pieces, at = [], 0
        if present:
            pattern = b"|".join(map(re.escape, sorted(present, key=len, reverse=True)))
            for match in re.finditer(pattern, data):
                if match.start() >= limit:
                    break
                pieces += [data[at : match.start()], self._replacements[match[0]]]
                at = match.end()
        return b"".join([*pieces, data[at:limit]]), data[max(at, limit) :]


class Inflater:
    """Undoes gzip or deflate in small steps, so that a bomb takes no memory."""

    ENCODINGS = (b"gzip", b"x-gzip", b"deflate")

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._member is None:
                # "deflate" comes with zlib's header or with none; 47 detects zlib and gzip.
                wrapped = data[0] == 0x1F or data[0] & 0x0F == 8
                self._member = zlib.decompressobj(47 if wrapped else -15)
            member = self._member
            try:
                while piece := member.decompress(data, _STEP):
                    yield piece
                    if member.eof:
                        break
                    data = member.unconsumed_tail
            except zlib.error:
                raise Unreachable("the response's compression is corrupt") from None
            data = member.unused_data
            if member.eof:
                self._member = None

    def finish(self) -> None:
        if self._member is not None:
            raise Unreachable("the compressed response ends early")
