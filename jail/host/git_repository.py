"""Where the parts of a git repository lie, and how much of them pyjail is willing to read."""

from __future__ import annotations

import os

from jail.host.stat_cache import StatCache
from jail.record import Record

MAX_INDEX_SIZE = 256 << 20
MAX_FILE_SIZE = 16 << 20


class Repository(Record):
    """A work tree and the folders of its repository, as real paths."""

    top: str
    own: str  # the folder of this work tree's index
    common: str  # the folder of the objects, which linked worktrees share

    def relative(self, path: str) -> bytes:
        return os.fsencode(path[len(self.top) + 1 :])


def repository_at(stats: StatCache, folder: str) -> Repository | None:
    """The repository whose work tree starts at `folder`."""
    if not stats.lstat(own := f"{folder}/.git"):
        return None
    try:
        if pointer := _line(stats, own).removeprefix("gitdir: "):
            own = os.path.join(folder, pointer)
        own = stats.resolve(own)
        return Repository(folder, own, stats.resolve(f"{own}/{_line(stats, f'{own}/commondir')}"))
    except (OSError, ValueError):
        return None


def repository_around(stats: StatCache, folder: str) -> Repository | None:
    """The repository that git would find from `folder`. It looks on one filesystem only."""
    start = stats.lstat(folder)
    while start and (status := stats.lstat(folder)) and status.st_dev == start.st_dev:
        if (found := repository_at(stats, folder)) and stats.lstat(f"{found.own}/HEAD"):
            return found
        folder = folder.rpartition("/")[0]
    return None


def _line(stats: StatCache, path: str) -> str:
    return os.fsdecode(stats.read(path, 4096)).rstrip("\r\n")
