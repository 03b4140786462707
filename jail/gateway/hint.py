"""From a run's denials to the flags that would have allowed them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from jail.receipt import Event

_MOST_FLAGS = 3
# The jail chooses these texts, and a person will paste the result: no wildcard, nothing odd.
_HOST = r"(?P<name>(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62})(?P<port>:\d{1,5})?"
_TARGET = re.compile(_HOST, re.ASCII)
_REQUEST = re.compile(rf"(?P<method>[A-Z]+) https?://{_HOST}(?P<path>/[\w/.~%@:+=-]*)", re.ASCII)


def hint(events: Iterable[Event]) -> str | None:
    """Flags for the first few things that the gateway denied, safe to print and to paste."""
    flags = dict.fromkeys(flag for event in events if not event.allowed and (flag := _flag(event)))
    return " ".join(list(flags)[:_MOST_FLAGS]) or None


def _flag(event: Event) -> str | None:
    cause = (event.details or {}).get("cause", "")
    host, request = _TARGET.fullmatch(event.target), _REQUEST.fullmatch(event.target)
    if cause in ("unlisted", "approval") and event.kind != "tool":
        is_plain = host and not host["name"].endswith(".arpa")
        return f"--allow-host {event.target}" if is_plain else None
    if cause == "private" and (named := host or request):
        return f"--resolve {named['name']}=ADDRESS"
    if cause == "rule" and request:
        rule = f"{request['method']} {request['name']}{request['port'] or ''}{request['path']}"
        return f"--http {shlex.quote(rule)}"
    if cause in ("budget.requests", "budget.upload", "budget.spend"):
        return f"--budget {cause.removeprefix('budget.')}=AMOUNT"
    if cause == "approval":
        return "--yes"
    return None
