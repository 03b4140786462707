"""pyjail's own few words, and the statuses that are its own."""

from __future__ import annotations

import sys

from jail.text import printable

TIME_LIMIT, FAILED, CANNOT_RUN, NOT_FOUND = 124, 125, 126, 127


def say(message: str) -> None:
    """Standard output belongs to the program, so this goes to standard error."""
    try:
        if sys.stderr:
            print(f"pyjail: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        pass  # the reader has gone


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2))
