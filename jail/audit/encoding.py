"""Receipts as single lines of ASCII JSON, without importing `json`, which imports `re`."""

from __future__ import annotations

from jail.bounded_cache import BoundedCache
from jail.receipt import Entry, Event, Receipt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

# However a receipt was built, its line starts with `format` and `id`: every release looks there.
_FIELD_ORDER: dict[str, object] = dict.fromkeys(Receipt._fields)
# These fields are most of a line, and the same objects from run to run, so their JSON is cached.
_SHARED = ("enforced", "policy", "mounts")
_MAX_REMEMBERED = 96

# Keyed by address. Holding the object keeps that address from passing to another.
_remembered: BoundedCache[int, tuple[object, str]] = BoundedCache(_MAX_REMEMBERED)


def _plain(value: object) -> object:
    if isinstance(value, Event):
        return value.to_dict()
    # An odd detail in an event, such as bytes, must not cost the whole receipt.
    return value.__dict__ if isinstance(value, Entry) else str(value)


def _make_encoder() -> Callable[[Any, int], Iterable[str]]:
    try:
        from _json import encode_basestring_ascii, make_encoder

        return make_encoder(
            None, _plain, encode_basestring_ascii, None, ":", ",", False, False, True
        )
    except (ImportError, TypeError):  # private to CPython, so it may go or change
        from json import JSONEncoder

        encoder = JSONEncoder(separators=(",", ":"), default=_plain)
        return lambda value, _level: encoder.iterencode(value)


_pieces = _make_encoder()


def to_json(value: object) -> str:
    """Compact and all ASCII: newlines and undecodable bytes become escapes."""
    return "".join(_pieces(value, 0))


def to_line(receipt: Receipt) -> bytes:
    """The stored form. `enforced`, `policy` and `mounts` must not change once passed here."""
    own = _FIELD_ORDER | receipt.__dict__
    shared = "".join([f',"{name}":{_shared_json(own.pop(name))}' for name in _SHARED])
    return f"{to_json(own)[:-1]}{shared}}}".encode()


def id_mark(prefix: str) -> bytes:
    """What the line of a run holds if its id starts with `prefix`, in any format."""
    return b',"id":' + to_json(prefix)[:-1].encode()


def _shared_json(value: object) -> str:
    known = _remembered.get(id(value))
    if known is None:
        known = _remembered[id(value)] = (value, to_json(value))
    return known[1]
