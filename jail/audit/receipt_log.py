"""The receipts of ended runs: a line each, in segments that every process appends to.

The kernel keeps appends whole and apart, so writers take no lock. A segment holds one day at most,
so expiry deletes files and never rewrites one.
"""

from __future__ import annotations

import errno
import os
import time

from jail.audit import folders, schedule
from jail.audit.encoding import id_mark
from jail.host.state import state_folder
from jail.kernel.descriptors import Descriptor, hold

FOLDER = "receipts"
SEGMENT_SIZE = 4 << 20
_SUFFIX = ".jsonl"
_APPEND = os.O_WRONLY | os.O_APPEND

# The state folder, day and path of the segment that this process used last.
_current = ("", 0, "")


def append(root: str, line: bytes) -> None:
    """Add a record to the log of `root`, the current state folder."""
    # The first newline ends whatever a torn write left, which would otherwise spoil this record.
    record = b"\n%b\n" % line
    day = int(time.time() // 86400)
    with _reopen(root, day) or _open_newest(root, day) as file:
        # The rest cannot follow a short write: another record may already lie between.
        if os.write(file.fileno(), record) < len(record):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), _current[2])


def segments(folder: str, since: float | None = None) -> list[str]:
    """Paths, newest first; with `since`, only of those written to from then on."""
    found = [(number, name) for name in folders.names(folder) if (number := _number(name))]
    paths = [f"{folder}/{name}" for _, name in sorted(found, reverse=True)]
    return paths if since is None else [path for path in paths if _written_since(path, since)]


def holds(folder: str, run_id: str, since: float) -> bool:
    """Whether a run that began at `since` has a whole line here."""
    mark = id_mark(run_id) + b'"'
    for path in segments(folder, since):
        data = folders.content(path)
        lines = data.split(b"\n") if mark in data else []
        if any(mark in line and _is_whole(line, run_id) for line in lines):
            return True
    return False


def _is_whole(line: bytes, run_id: str) -> bool:
    import json

    try:
        return bool(json.loads(line)["id"] == run_id)
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def _reopen(root: str, day: int) -> Descriptor | None:
    """Open the last segment again by name, which notices if it was expired, moved or deleted."""
    known_root, known_day, path = _current
    if known_root != root or known_day != day:
        return None
    try:
        file = hold(os.open, path, _APPEND)
    except FileNotFoundError:
        return None
    status = os.fstat(file.fileno())
    if status.st_size < SEGMENT_SIZE and status.st_uid == os.geteuid():
        return file
    file.close()
    return None


def _open_newest(root: str, day: int) -> Descriptor:
    global _current
    folder = state_folder(FOLDER)
    ending = time.strftime("-%Y%m%d", time.gmtime(day * 86400)) + _SUFFIX
    path = next(iter(segments(folder)), "")
    size = _size(path)
    if not path.endswith(ending) or size >= SEGMENT_SIZE:
        # Processes that get here together choose the same name, and share the file.
        path = f"{folder}/{_number(os.path.basename(path)) + 1:08}{ending}"
        schedule.note_written(size)
    file = hold(os.open, path, _APPEND | os.O_CREAT, 0o600)
    _current = (root, day, path)
    return file


def _number(name: str) -> int:
    """A segment's place in the order, from 1; 0 for any other file."""
    number, _, rest = name.partition("-")
    return int(number) if number.isdecimal() and rest[8:] == _SUFFIX else 0


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _written_since(path: str, moment: float) -> bool:
    try:
        return os.stat(path).st_mtime >= moment - 2  # file times are coarser than the clock
    except FileNotFoundError:
        return False
