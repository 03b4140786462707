"""Descriptors that are closed when they are collected, so that Ctrl-C cannot leak one.

Python raises KeyboardInterrupt as a call returns. After `fd = os.dup(1)` is interrupted there, the
descriptor is open and nothing knows its number. So these functions let `map` pass each new number
straight to a `FileIO`, with no bytecode in between. `FileIO` also closes itself without bytecode,
whereas a `__del__` method can be interrupted, and closing it twice does no harm.
"""

from __future__ import annotations

import os
from io import FileIO
from itertools import chain, starmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def own(opener: Callable[..., int], *args: object, mode: str = "r") -> FileIO:
    """Call a built-in such as `os.open`, and own its result. `FileIO` refuses a directory."""
    return next(map(FileIO, starmap(opener, [args]), [mode]))


def pipe() -> tuple[FileIO, FileIO]:
    """The reading end and the writing end of a new pipe."""
    read, write = map(FileIO, chain.from_iterable(starmap(os.pipe, [()])), "rw")
    return read, write
