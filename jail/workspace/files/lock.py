"""Locks on folders, which the kernel drops if their holder is killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_RETRY = 0.02  # seconds
_QUIET_TRIES = 25


@contextlib.contextmanager
def locked(folder: str, *, wait: bool = True) -> Iterator[None]:
    """Unless told to `wait`, raises BlockingIOError if another holds it."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
        os.close(fd)


@contextlib.contextmanager
def tree_locked(table: str, folder: str, waiting: Callable[[], None] | None) -> Iterator[None]:
    """Keep out other holders of `folder`, of the folders above it and of those beneath it.

    Each folder is one byte of the empty file `table`, and those above are locked as shared. The
    folders themselves are not locked, since any program that sees one could then hold us up.
    `waiting` is called once if the wait is long. Without it, a busy lock raises BlockingIOError.
    """
    paths = [os.path.realpath(folder)]
    while paths[-1] != "/":
        paths.append(os.path.dirname(paths[-1]))
    kinds = {_byte(path): fcntl.F_RDLCK for path in paths[1:]} | {_byte(paths[0]): fcntl.F_WRLCK}
    fd = os.open(table, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        tries = 0
        while not all(_set_lock(fd, kind, byte, 1) for byte, kind in kinds.items()):
            _set_lock(fd, fcntl.F_UNLCK, 0, 0)  # holding some while waiting could deadlock
            if waiting is None:
                raise BlockingIOError
            if (tries := tries + 1) == _QUIET_TRIES:
                waiting()
            time.sleep(_RETRY)
        yield
    finally:
        _set_lock(fd, fcntl.F_UNLCK, 0, 0)  # a child forked meanwhile shares the descriptor
        os.close(fd)


def _byte(path: str) -> int:
    import hashlib

    return int.from_bytes(hashlib.sha256(os.fsencode(path)).digest()[:7])


def _set_lock(fd: int, kind: int, start: int, length: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except BlockingIOError:
        return False
    return True
