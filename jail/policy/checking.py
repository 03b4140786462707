"""What the parsers share: walking lists and tables while gathering every mistake on the way.

A key's parser is `parser(value, folder)`, where `folder` holds the policy file, if the value came
from one. It returns the normal form, accepts that form again, and otherwise raises `Invalid`.
"""

from __future__ import annotations

import os
from _collections_abc import Iterable, Mapping
from itertools import islice

from jail import errors
from jail.policy.frozen import FrozenMap
from jail.record import Record
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any, TypeVar

    T = TypeVar("T")

MAX_ITEMS = 10_000
_MAX_REPORTED = 20


class Invalid(Exception):
    """One or more mistakes, each as (where in the value, what is wrong)."""

    def __init__(self, message: str = "") -> None:
        self.found = [("", message)] if message else []

    def add(self, place: str, message: str) -> None:
        self.found.append((place, message))

    def at(self, place: str) -> _MistakesAt:
        """Note the block's mistakes under `place`, and go on."""
        return _MistakesAt(self, place)

    def check(self) -> None:
        if self.found:
            raise self

    def error(self, heading: str) -> errors.PolicyError:
        parts = [f"{place}: {why}" if place else why for place, why in self.found]
        if len(parts) > _MAX_REPORTED:
            parts[_MAX_REPORTED:] = [f"and {len(parts) - _MAX_REPORTED} more"]
        return errors.PolicyError(printable(f"{heading}: {'; '.join(parts)}"))


class _MistakesAt:
    def __init__(self, mistakes: Invalid, place: str) -> None:
        self._mistakes, self._place = mistakes, place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Invalid):
            return False
        for below, message in error.found:
            place = ".".join(filter(None, (self._place, below))).replace(".[", "[")
            self._mistakes.add(place, message)
        return True


def brief(string: str) -> str:
    return string if len(string) <= 60 else string[:57] + "..."


def shown(value: object) -> str:
    """A value for a message. A container is only named, since it may hold a secret."""
    if isinstance(value, str):
        return repr(brief(value))
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return "a table" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def text(value: object, what: str = "text", *, empty: bool = False) -> str:
    """A string that the kernel can take. Its content is never quoted."""
    if not isinstance(value, str):
        raise Invalid(f"expected {what} as a string, got {type(value).__name__}")
    if "\0" in value:
        raise Invalid("holds a NUL character")
    if not value and not empty:
        raise Invalid(f"expected {what}, got an empty string")
    try:
        os.fsencode(value)
    except UnicodeError:
        raise Invalid("holds a character that cannot be encoded") from None
    return str.__str__(value)  # a subclass, such as an enum, may print as something else


def suggestion(word: str, known: Collection[str], otherwise: str = "") -> str:
    """The nearest known word, as the end of a message."""
    from difflib import get_close_matches

    word = word[:60].lower()
    near = get_close_matches(word, known, n=1) or [k for k in known if len(word) > 2 and word in k]
    if near:
        return f"did you mean {near[0]!r}?"
    return otherwise or f"use one of {', '.join(known)}"


def choice(value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str):
        raise Invalid(f"expected one of {', '.join(choices)}, got {shown(value)}")
    word = value.strip().lower().replace("_", "-")
    if word not in choices:
        raise Invalid(f"unknown value {shown(value)}, {suggestion(word, choices)}")
    return word


def listed(value: object, parser: Callable[[Any], T]) -> tuple[T, ...]:
    """Parse each item. Anything that is not a collection is a list of one."""
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping | os.PathLike) or not isinstance(value, Iterable):
        return (parser(value),)
    items = list(islice(value, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise Invalid(f"has more than {MAX_ITEMS} entries")
    if isinstance(value, set | frozenset):
        items.sort(key=str)
    mistakes, parsed = Invalid(), []
    for index, item in enumerate(items):
        with mistakes.at(f"[{index}]" if len(items) > 1 else ""):
            parsed.append(parser(item))
    mistakes.check()
    return tuple(parsed)


def distinct(value: object, parser: Callable[[Any], T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(listed(value, parser)))


def table(
    value: object, parse_name: Callable[[Any], str], parser: Callable[[str, Any], Any]
) -> FrozenMap:
    """Parse each name, then its value by `parser(name, value)`."""
    if value is None:
        return FrozenMap()
    if not isinstance(value, Mapping):
        raise Invalid(f"expected a table of names and values, got {type(value).__name__}")
    if len(value) > MAX_ITEMS:
        raise Invalid(f"has more than {MAX_ITEMS} entries")
    mistakes, parsed = Invalid(), {}
    for spelling, item in value.items():
        # What follows "=" in a mistyped name is likely to be a secret.
        with mistakes.at(brief(str(spelling).partition("=")[0])):
            name = parse_name(spelling)
            if name in parsed:
                raise Invalid("is given twice")
            parsed[name] = parser(name, item)
    mistakes.check()
    return FrozenMap(parsed)


def known_name(spelling: object, known: Collection[str], otherwise: str = "") -> str:
    name = text(spelling, "a key").strip().lower().replace("-", "_")
    if name not in known:
        raise Invalid(f"unknown key, {suggestion(name, known, otherwise)}")
    return name


def fields(value: object, /, **parsers: Callable[[Any], Any]) -> dict[str, Any]:
    """Parse a table with fixed names, or the record made from one. None means not given."""
    if isinstance(value, Record):
        value = vars(value)
    parsed = table(
        value,
        lambda name: known_name(name, parsers),
        lambda name, item: None if item is None else parsers[name](item),
    )
    return {name: item for name, item in parsed.items() if item is not None}


def exactly_one(found: Mapping[str, Any], *names: str) -> None:
    if sum(name in found for name in names) != 1:
        raise Invalid(f"needs exactly one of {', '.join(names)}")
