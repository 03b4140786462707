"""When a sweep is due. One small file holds the time of the last, and a tally of writes since."""

from __future__ import annotations

import os
import time

from jail.host.state import state_path
from jail.kernel import descriptors

_INTERVAL = 24 * 3600
_MUCH = 64 << 20
# The tally is a dot for each unit, since appending needs no lock among processes.
_UNIT = 64 << 10
_DOTS = _MUCH // _UNIT


def due() -> bool:
    """Whether a day has passed, or much was written, since the last sweep. Never raises."""
    try:
        with _open() as file:
            stamp = os.read(file.fileno(), 2 * _DOTS)
    except OSError:
        return False  # no state folder, or one that a sweep could not change either
    if not stamp:
        restart()
        return False
    try:
        version, swept, tally = stamp.split(b" ")
        elapsed = abs(time.time() - int(swept))  # the clock may have been set back
    except (ValueError, OverflowError):
        return True
    return version != b"1" or elapsed >= _INTERVAL or len(tally) >= _DOTS


def note_written(size: int) -> None:
    """Count `size` more bytes in the state folder towards the next sweep. Never raises."""
    _write(os.O_APPEND, b"." * min(-(-size // _UNIT), _DOTS))


def restart() -> None:
    """Start the day and the tally afresh. Never raises."""
    _write(os.O_TRUNC, b"")


def _open(flags: int = 0) -> descriptors.Descriptor:
    root = state_path()
    if os.stat(root).st_uid != os.geteuid():
        raise PermissionError(f"{root} belongs to another user")
    return descriptors.hold(os.open, root + "/swept", os.O_RDWR | os.O_CREAT | flags, 0o600)


def _write(flags: int, dots: bytes) -> None:
    try:
        with _open(flags) as file:
            start = b"" if os.fstat(file.fileno()).st_size else b"1 %d " % time.time()
            os.write(file.fileno(), start + dots)
    except OSError:
        pass  # the schedule is a hint, and a sweep must work on a full disk
