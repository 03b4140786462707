"""Lines that the user must see at once, whatever the caller does with results and warnings."""

from __future__ import annotations

import contextlib
import sys

from jail.text import printable


def say_always(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the stream is closed, or its reader has gone
        if sys.stderr:
            print(f"pyjail: {printable(message)}", file=sys.stderr, flush=True)
