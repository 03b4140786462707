"""Carry bytes both ways between the jail and the outside."""

from __future__ import annotations

from collections.abc import Callable

from jail.gateway import loop
from jail.gateway.link import Delivery, Link
from jail.gateway.streams import Stream

Filter = Callable[[bytes], bytes]


def metered(link: Link) -> Filter:
    def charge(data: bytes) -> bytes:
        link.charge(upload=len(data))
        return data

    return charge


async def join(
    inside: Stream,
    outside: Stream,
    delivery: Delivery,
    outward: Filter = bytes,
    inward: Filter = bytes,
) -> None:
    """Relay until both sides have finished. The first to finish can still be answered."""

    async def carry_outward() -> None:
        if await _carry(inside, outside, outward) and await outside.delivered():
            delivery.finish()
        else:
            delivery.give_up()

    with delivery.delivering(inside, outside):
        await loop.both(carry_outward(), _carry(outside, inside, inward))


async def _carry(source: Stream, sink: Stream, change: Filter) -> bool:
    """Copy one direction, and return whether the sink took everything."""
    while data := await source.read():
        try:
            await sink.write(change(data))
        except ConnectionError:
            return False  # the sink's reply may be unread, so let the other direction end
    await sink.finish()
    return True
