"""Carry bytes both ways between the jail and the outside."""

from __future__ import annotations

from collections.abc import Callable

from jail.gateway import loop
from jail.gateway.link import Debt, Link
from jail.gateway.streams import Stream

Filter = Callable[[bytes], bytes]


def metered(link: Link) -> Filter:
    def charge(data: bytes) -> bytes:
        link.charge(upload=len(data))
        return data

    return charge


async def join(
    inside: Stream, outside: Stream, debt: Debt, outward: Filter = bytes, inward: Filter = bytes
) -> None:
    """Until both sides have finished. Either may finish first, and still be answered."""

    async def carry_outward() -> None:
        if await _carry(inside, outside, outward) and await outside.delivered():
            debt.settle()
        else:
            debt.write_off()

    with debt.delivering(inside, outside):
        await loop.both(carry_outward(), _carry(outside, inside, inward))


async def _carry(source: Stream, sink: Stream, change: Filter) -> bool:
    """Whether the sink took all of it."""
    while data := await source.read():
        try:
            await sink.write(change(data))
        except ConnectionError:
            return False  # its last words may still be unread; the other direction ends it all
    await sink.finish()
    return True
