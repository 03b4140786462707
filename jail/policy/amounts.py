"""Parsers for sizes, times and counts."""

from __future__ import annotations

import resource
from _collections_abc import Callable, Mapping
from numbers import Real

from jail import text
from jail.policy.checking import Invalid, is_none, known_name, shown, table

_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_MAX_LENGTH = 79

_SIZE_UNITS = dict.fromkeys(("b", "byte", "bytes"), 1) | {
    spelling: 1024**power
    for power, word in enumerate(("kilo", "mega", "giga", "tera"), 1)
    for spelling in (
        *(word[0] + end for end in ("", "b", "i", "ib")),
        f"{word}byte",
        f"{word}bytes",
    )
}
TIME_UNITS = {
    spelling: seconds
    for seconds, spellings in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for spelling in spellings.split()
}

_MAX_SIZE = 1 << 50
_MAX_SECONDS = 365 * 86400
_MAX_COUNT = 10**15
_MAX_PROCESSES = 1 << 22  # PID_MAX_LIMIT: pids.max takes no more

_RLIMITS = [
    name.removeprefix("RLIMIT_").lower()
    for name in dir(resource)
    if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE"  # which is nofile again
]
_RLIMITS_IN_BYTES = ("as", "core", "data", "fsize", "memlock", "msgqueue", "rss", "stack")


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        # Clamped first, since float() overflows on a long enough integer.
        return float(value) if abs(value) < 1e30 or value != value else 1e30  # type: ignore[operator]
    if isinstance(value, str) and len(value) <= _MAX_LENGTH:
        word = value.strip().lower()
        digits = word.rstrip(_LETTERS)
        unit = word[len(digits) :]
        # float() would also take "inf", "nan" and the digits of other scripts.
        if word.isascii() and "n" not in digits and (not unit or unit in units):
            try:
                return float(digits) * units.get(unit, 1)
            except ValueError:
                pass
    raise Invalid(f"expected {expected}, got {shown(value)}")


def _in_range(
    amount: float, value: object, low: float, high: float, show: Callable[[float], str] = str
) -> float:
    if not low <= amount <= high:  # NaN fails too
        raise Invalid(f"must be from {show(low)} to {show(high)}, got {shown(value)}")
    return amount + 0.0  # never -0.0


def number(value: object, low: float = 0, high: float = _MAX_COUNT) -> float:
    return _in_range(_quantity(value, {}, "a number"), value, low, high)


def count(value: object, low: int = 0, high: int = _MAX_COUNT) -> int:
    amount = number(value, low, high)
    if not amount.is_integer():
        raise Invalid(f"expected a whole number, got {shown(value)}")
    return int(amount)


def size(value: object, low: int = 0) -> int:
    amount = _quantity(value, _SIZE_UNITS, "a size such as 512M or 1.5G")
    if 0 < amount < low and not str(value).strip()[-1].isalpha():
        raise Invalid(f"{shown(value)} means bytes, which is too few; add a unit, as in 512M")
    return int(_in_range(amount, value, low, _MAX_SIZE, text.size))


def seconds(value: object) -> float:
    if hasattr(value, "total_seconds"):  # a timedelta
        value = value.total_seconds()
    parts = _time_parts(value)
    amount = sum(_quantity(part, TIME_UNITS, "a time such as 500ms, 30s or 1h") for part in parts)
    return round(_in_range(amount, value, 0.001, _MAX_SECONDS, text.duration), 6)


def _time_parts(value: object) -> list[object]:
    """Split "1h30m" into "1h" and "30m". Any other value is one part."""
    word = value.lower() if isinstance(value, str) and len(value) <= _MAX_LENGTH else ""
    if not any(map(str.isalpha, word.rstrip(_LETTERS))):
        return [value]
    import re

    parts = re.findall(r"\d+ ?[a-z]+ ?", word)
    return parts if len(parts) > 1 and "".join(parts) == word else [value]


def _limit(parser: Callable[[object], float]) -> Callable[[object, str | None], float | None]:
    """A key's parser for which "none" lifts the limit. Zero never does, as it would in Docker."""

    def parse(value: object, folder: str | None) -> float | None:
        if is_none(value):
            return None
        try:
            return parser(value)
        except Invalid as mistake:
            raise Invalid(f"{mistake.found[0][1]} ('none' lifts it)") from None

    return parse


time_limit = _limit(seconds)
memory = _limit(lambda value: size(value, 1 << 20))
disk = _limit(lambda value: size(value, 4096))
output = _limit(lambda value: size(value, 1))
processes = _limit(lambda value: count(value, 1, _MAX_PROCESSES))
cpus = _limit(lambda value: number(value, 0.01, 8192))  # the kernel's least quota is 1 ms in 100
threshold = _limit(lambda value: count(value, 0, 100))


def rlimits(value: object, folder: str | None) -> Mapping[str, int | None]:
    return table(value, _rlimit_name, _rlimit)


def _rlimit_name(spelling: object) -> str:
    if isinstance(spelling, str):
        spelling = spelling.lower().removeprefix("rlimit_")
    return known_name(spelling, _RLIMITS)


def _rlimit(name: str, value: object) -> int | None:
    if is_none(value) or (isinstance(value, str) and value.lower() == "unlimited"):
        return None
    if name == "cpu":
        return count(seconds(value))
    return size(value) if name in _RLIMITS_IN_BYTES else count(value)
