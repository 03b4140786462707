"""Measuring a run's private folders, which are on a real disk.

The program decides what is in them, so nothing here follows a symlink or trusts a mode.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PLACES = ("work", "home", "tmp")
_LEAST_PER_FILE = 1024  # as in a jail, so that the disk limit also caps the number of files
_MAX_OPEN = 128


def holds(top: int, size: int) -> bool:
    """Whether there are that many bytes. A tree too tangled to measure counts as full."""
    total = 0
    stack = [(os.dup(top), list(PLACES))]
    try:
        while stack and total < size:
            if len(stack) > _MAX_OPEN:
                return True
            parent, names = stack[-1]
            name, found = names.pop(), []
            with suppress(OSError), entered(parent, name) as fd:  # it may have just gone
                for entry, status in entries(fd):
                    share = status.st_nlink if stat.S_ISREG(status.st_mode) else 1
                    total += max(status.st_blocks * 512 // max(share, 1), _LEAST_PER_FILE)
                    found += [entry] if stat.S_ISDIR(status.st_mode) else []
                stack += [(os.dup(fd), found)] if found else []
            if not names:
                stack.remove((parent, names))
                os.close(parent)
    finally:
        for fd, _ in stack:
            os.close(fd)
    return total >= size


def entries(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(f"/proc/self/fd/{folder}") as listing:
        for entry in listing:
            with suppress(FileNotFoundError):
                yield entry.name, entry.stat(follow_symlinks=False)


@contextmanager
def entered(parent: int, name: str, *, restore: bool = True) -> Iterator[int]:
    """Open up a folder that the program has locked, or it could hide its files there."""
    with opened(_reach(parent, name)) as fd:
        needed = stat.S_IRUSR | stat.S_IXUSR if restore else stat.S_IRWXU
        with _widened(fd, needed, restore=restore):
            yield fd


def _reach(parent: int, name: str) -> int:
    with _widened(parent, stat.S_IXUSR, restore=True):
        return os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def _widened(folder: int, bits: int, *, restore: bool) -> Iterator[None]:
    mode, path = stat.S_IMODE(os.fstat(folder).st_mode), f"/proc/self/fd/{folder}"
    if mode & bits != bits:
        os.chmod(path, mode | bits)
    try:
        yield
    finally:
        if restore and mode & bits != bits:
            os.chmod(path, mode)


@contextmanager
def opened(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
