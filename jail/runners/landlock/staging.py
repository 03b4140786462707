"""A run's private folders. They are on a real disk, so they have to be measured and removed.

The program decides what is in them, so nothing here follows a symlink or trusts a mode.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jail import errors
from jail.host.state import state_folder, state_path
from jail.text import printable

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LEAST_PER_FILE = 1024  # as in a jail, so that the disk limit also caps the number of files
_MAX_OPEN = 128


class Staging:
    """Locked for as long as its caller lives. One that is not locked is a leftover."""

    def __init__(self) -> None:
        try:
            parent = os.path.realpath(state_folder("landlock"))
            self.path = f"{parent}/{os.urandom(8).hex()}"
            with _opened(os.open(parent, _FOLDER)) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX)  # or a sweep could come between the next lines
                try:
                    os.mkdir(self.path, 0o700)
                    self._lock = os.open(self.path, _FOLDER)
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                    leftovers = list(_unlocked(parent))
                finally:
                    fcntl.flock(fd, fcntl.LOCK_UN)  # a forked child may share the descriptor
            self.places = [f"{self.path}/{name}" for name in ("work", "home", "tmp")]
            self.work, self.home, self.tmp = self.places
            for place in self.places:
                os.mkdir(place, 0o700)
        except OSError as error:
            raise errors.UnavailableError(
                f"cannot make the run's private folders in {printable(state_path())}:"
                f" {error.strerror or error}; set PYJAIL_HOME to a folder that you can write"
            ) from None
        for path, lock in leftovers:
            _remove(path, lock)

    def holds(self, size: int) -> bool:
        """Whether there are that many bytes. A tree too tangled to measure counts as full."""
        total = 0
        stack = [(os.dup(self._lock), [os.path.basename(place) for place in self.places])]
        try:
            while stack and total < size:
                if len(stack) > _MAX_OPEN:
                    return True
                parent, names = stack[-1]
                name, found = names.pop(), []
                with suppress(OSError), _entered(parent, name) as fd:  # it may have just gone
                    for entry, status in _entries(fd):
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

    def remove(self) -> None:
        _remove(self.path, self._lock)

    def disown(self) -> None:
        os.close(self._lock)


def _unlocked(parent: str) -> Iterator[tuple[str, int]]:
    for name in os.listdir(parent):
        with suppress(OSError), _opened(os.open(f"{parent}/{name}", _FOLDER)) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield f"{parent}/{name}", os.dup(fd)


def _remove(path: str, top: int) -> None:
    """Folders are moved up to the top, so depth costs nothing. What fails, the next run retries."""
    with _opened(top), suppress(OSError):
        queue, prefix, numbers = os.listdir(top), os.urandom(4).hex(), itertools.count()
        while queue:
            with _entered(top, name := queue.pop(), restore=False) as fd:
                for entry, status in list(_entries(fd)):
                    if not stat.S_ISDIR(status.st_mode):
                        os.unlink(entry, dir_fd=fd)
                        continue
                    queue.append(f"{prefix}-{next(numbers)}")
                    with _entered(fd, entry, restore=False):  # a move writes to its `..`
                        os.rename(entry, queue[-1], src_dir_fd=fd, dst_dir_fd=top)
            os.rmdir(name, dir_fd=top)
        os.rmdir(path)


def _entries(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(f"/proc/self/fd/{folder}") as listing:
        for entry in listing:
            with suppress(FileNotFoundError):
                yield entry.name, entry.stat(follow_symlinks=False)


@contextmanager
def _entered(parent: int, name: str, *, restore: bool = True) -> Iterator[int]:
    """Open up a folder that the program has locked, or it could hide its files there."""
    with _opened(_reach(parent, name)) as fd:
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
def _opened(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
