"""What a git repository holds, found out without running git.

A jail may have written the repository. So nothing here follows a symlink or an alternate out of
it: that would let one run have pyjail read another repository on the next run's behalf.
"""

from __future__ import annotations

import os

from jail.host import cache
from jail.host.git_repository import MAX_FILE_SIZE, MAX_INDEX_SIZE, Repository
from jail.host.stat_cache import StatCache, names, read_regular
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    Result = TypeVar("Result")

_MAX_MAPPED_SIZE = 64 << 20  # each jail holds such an index in memory


def unchanged(stats: StatCache, repository: Repository, stamps: dict[str, int]) -> list[str]:
    """Those files of `stamps` whose content the index names, so that git can show it anyway."""

    def compute() -> list[str]:
        index = _index_bytes(repository)
        return [path for path in stamps if any(name in index for name in _object_names(path))]

    return _cached(stats, repository, "unchanged", stamps, compute) or []


def _object_names(path: str) -> list[bytes]:
    import hashlib

    try:
        if os.lstat(path).st_size > MAX_FILE_SIZE:
            return []
        data = read_regular(path, MAX_FILE_SIZE)
    except OSError:
        return []
    blob = b"blob %d\0%s" % (len(data), data)
    return [hashlib.sha1(blob, usedforsecurity=False).digest(), hashlib.sha256(blob).digest()]


class Tracked(Record):
    """What git has to do with some covered paths."""

    paths: list[str]  # those that are tracked, or that are folders with tracked files
    contents: dict[str, bytes]  # what git holds, for those of them that it was asked for
    index: bytes  # the index, with skip-worktree set on all that is covered. Empty if none is


def tracked(
    stats: StatCache, repository: Repository, covered: list[str], with_contents: list[str]
) -> Tracked:
    def compute() -> tuple[list[str], dict[str, bytes], bytes]:
        index = _index_bytes(repository)
        # Most covered files are untracked, and loading dulwich takes longer than a whole command.
        # Version 4 of the index abbreviates paths, so there a miss proves nothing.
        if index[7:8] != b"\4" and not any(repository.relative(p) in index for p in covered):
            return [], {}, b""
        from jail.host import git_index

        return git_index.cover(repository, covered, with_contents)

    fields = _cached(stats, repository, "tracked", (covered, with_contents), compute)
    return Tracked(*fields or ([], {}, b""))


def with_owner(
    stats: StatCache,
    repository: Repository,
    masked: bytes,
    owner: tuple[int, int],
    shown: tuple[int, int],
) -> tuple[str | bytes, list[bytes]]:
    """As `git_stat.with_owner`. `masked` is the index from `tracked`, if the jail gets that.

    Otherwise the index is given as the path of a cached file, unless none can be written.
    """

    def compute() -> tuple[str | bytes, list[bytes]]:
        from jail.host import git_stat

        index = masked or StatCache().read(f"{repository.own}/index", _MAX_MAPPED_SIZE)
        data, submodules = git_stat.with_owner(index, owner, shown)
        file = cache.store_file("index", repository._values(), data) if data and not masked else ""
        return file or data, submodules

    def is_whole(known: tuple[str | bytes, list[bytes]]) -> bool:
        return isinstance(known[0], bytes) or stats.lstat(known[0]) is not None

    question = masked[-32:], owner, shown  # an index ends with its checksum
    return _cached(stats, repository, "owner", question, compute, is_whole) or (b"", [])


def _index_bytes(repository: Repository) -> bytes:
    """With the parts that a split index keeps in other files."""
    parts = ["index", *(n for n in names(repository.own) if n.startswith("sharedindex."))]
    stats = StatCache()
    return b"".join(stats.read(f"{repository.own}/{name}", MAX_INDEX_SIZE) for name in parts[:16])


def _cached(
    stats: StatCache,
    repository: Repository,
    kind: str,
    question: object,
    compute: Callable[[], Result],
    is_whole: Callable[[Result], bool] = lambda _: True,
) -> Result | None:
    """An answer lasts until the index changes. None if the repository has no index."""
    if not (status := stats.lstat(f"{repository.own}/index")):
        return None
    basis = question, status.st_ino, status.st_size, status.st_ctime_ns
    known: tuple[object, Result] | None = cache.fetch(kind, repository._values())
    if known and known[0] == basis and is_whole(known[1]):
        return known[1]
    result = compute()
    cache.store(kind, repository._values(), (basis, result))
    return result
