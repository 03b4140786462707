"""pyjail's own few words, and the statuses that are its own."""

from __future__ import annotations

import sys

from jail.text import RESET_ATTRIBUTES, printable

TIME_LIMIT, FAILED, CANNOT_RUN, NOT_FOUND = 124, 125, 126, 127


def say(message: str) -> None:
    """Standard output belongs to the program, so this goes to standard error."""
    try:
        if sys.stderr:
            reset = RESET_ATTRIBUTES if sys.stderr.isatty() else ""
            print(f"{reset}pyjail: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        pass  # the reader has gone


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2))
