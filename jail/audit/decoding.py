"""Stored lines back into receipts. A line may be torn, damaged, or from a later release."""

from __future__ import annotations

import json
import re
from types import NoneType
from typing import Any

from jail.receipt import FORMAT, Assessment, Change, Event, Reason, Receipt, Usage

_OPENING = re.compile(rb'\{"format":(\d{1,9}),"id":"([0-9A-Za-z]{1,64})"')
_NUMBER = (int, float)
_OPTIONAL_TEXT = (str, NoneType)
_LARGEST = 1e18

# Checked once, here, so that no reader trips over a line that is damaged and yet still JSON.
_TYPES: dict[type, dict[str, Any]] = {
    Receipt: {
        "argv": list,
        "cwd": str,
        "started": _NUMBER,
        "duration": _NUMBER,
        "labels": dict,
        "policy": dict,
        "mounts": list,
        "runner": str,
        "runtime": _OPTIONAL_TEXT,
        "returncode": (int, NoneType),
        "reason": str,
        "enforced": dict,
        "sandbox": _OPTIONAL_TEXT,
        "snapshot": _OPTIONAL_TEXT,
    },
    Usage: dict.fromkeys(Usage._fields, _NUMBER),
    Assessment: {"score": int},
    Reason: {"rule": str, "points": int, "message": str, "place": str},
    Change: {"path": str, "kind": str},
    Event: {"time": _NUMBER, "kind": str, "target": str, "allowed": int, "count": int},
}


class Unreadable(Exception):
    """The message completes the sentence "The record ..."."""


def line_id(line: bytes) -> str | None:
    """The run that a line is about, even if the rest cannot be read."""
    opening = _OPENING.match(line)
    return opening[2].decode() if opening else None


def from_line(line: bytes) -> Receipt:
    opening = _OPENING.match(line)
    if opening and int(opening[1]) > FORMAT:
        raise Unreadable(
            f"has format {int(opening[1])}, which is newer than this pyjail; upgrade to read it"
        )
    try:
        receipt = Receipt.from_dict(json.loads(line))
        if opening and receipt.id == opening[2].decode() and _is_sound(receipt):
            return receipt
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Unreadable("is damaged, as by a crash or a full disk; other records are not affected")


def _is_sound(receipt: Receipt) -> bool:
    risk = receipt.risk
    for part in (receipt, receipt.usage, risk, *risk.reasons, *receipt.changes, *receipt.events):
        for name, types in _TYPES[type(part)].items():
            value = part.__dict__[name]
            if not isinstance(value, types) or (types is _NUMBER and not abs(value) < _LARGEST):
                return False
    return all(isinstance(word, str) for word in receipt.argv) and all(
        isinstance(mount, dict) for mount in receipt.mounts
    )
