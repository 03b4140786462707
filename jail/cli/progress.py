"""Progress on standard error, for work that takes a while."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from jail import text

_SHOW_AFTER, _EVERY_ON_TERMINAL, _EVERY_IN_LOG = 0.5, 0.1, 5.0  # seconds


def redraw(line: str) -> None:
    """Replace the terminal's current line. An empty `line` clears it."""
    with contextlib.suppress(OSError):  # the terminal may have hung up
        room = (os.get_terminal_size(2).columns or 80) - 1
        print(f"\r{line[:room]}\x1b[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def copy_progress(quiet: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes the number of files and bytes copied so far."""
    on_terminal = sys.stderr.isatty()
    interval = _EVERY_ON_TERMINAL if on_terminal else _EVERY_IN_LOG
    due, shown = time.monotonic() + _SHOW_AFTER, False

    def show(files: int, size: int) -> None:
        nonlocal due, shown
        if not quiet and time.monotonic() >= due:
            due, shown = time.monotonic() + interval, True
            line = f"pyjail: copying the workspace: {text.plural(files, 'file')}, {text.size(size)}"
            redraw(line) if on_terminal else print(line, file=sys.stderr)

    try:
        yield show
    finally:
        if shown and on_terminal:
            redraw("")
