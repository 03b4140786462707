"""Keeping git in the jail from taking a mask for an edit.

A credential that git holds as it is needs no mask, since `git show` prints it. One that differs
shows what git holds. The jail's index marks each covered file as skip-worktree, so that git
neither stages nor replaces it, and an untracked one is added to what git ignores.
"""

from __future__ import annotations

import os

from jail.host import git
from jail.host.git_repository import Repository, repository_at
from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from jail.host.stat_cache import StatCache
    from jail.host.user import User
    from jail.launcher.spec import Mount
    from jail.plan.grants import Grants
    from jail.plan.masks import Masks

_MAX_IGNORE_SIZE = 1 << 20
_MAX_REPOSITORIES = 64
_MAPPED = "mapped"  # a receipt's word for an index that differs from the host's only in its owners


def held_by_git(stats: StatCache, stamps: dict[str, int], home: str) -> list[str]:
    """Those files of `stamps` that are tracked and unchanged, such as a project's test keys."""
    held = []
    for repository, paths in _by_repository(stats, stamps).items():
        # A repository of dotfiles lies around every folder in home, and a jail is not shown it.
        if repository and not within(home, repository.top):
            held += git.unchanged(stats, repository, {path: stamps[path] for path in paths})
    return held


def conceal(
    grants: Grants, masks: Masks, covered: Iterable[str], credentials: Iterable[str], top: str
) -> list[str]:
    """Make git overlook the `covered` paths. Returns the lines left for the global ignore file."""
    stats, credentials, lines = grants.stats, set(credentials), []
    for repository, paths in _by_repository(stats, covered).items():
        if not (repository and masks.holder(repository.own) and masks.holder(repository.common)):
            lines += [_ignore_line(top, path) for path in paths if within(path, top)]
            continue
        tracked = git.tracked(stats, repository, paths, [p for p in paths if p in credentials])
        for path, data in tracked.contents.items():
            grants.add(grants.mounts[path]._replace(data=data))
        index = f"{repository.own}/index"
        # Where git writes to the host's own index, a mask on it would stop all staging. `hide`
        # needs that mask anyway. A credential does not, as it already shows what git holds.
        holder = masks.holder(index)
        is_hosts = holder is not None and holder.kind == "bind" and holder.writable
        if tracked.index and not (is_hosts and len(tracked.contents) == len(tracked.paths)):
            _replace(masks, index, tracked.index)
            # git rereads each file that is as new as the index, so the index keeps its time.
            if index in grants.mounts and (status := stats.lstat(index)):
                grants.add(grants.mounts[index]._replace(mtime=status.st_mtime_ns))
        ignored = set(stats.read(f"{repository.top}/.gitignore", _MAX_IGNORE_SIZE).split())
        wanted = [
            line
            for path in paths
            if path not in tracked.paths
            and ignored.isdisjoint([line := _ignore_line(repository.top, path), line[1:]])
        ]
        if wanted and stats.lstat(exclude := f"{repository.common}/info/exclude"):
            if stats.resolve(exclude) == exclude:
                before = stats.read(exclude, _MAX_IGNORE_SIZE)
                _replace(masks, exclude, b"\n".join([before, *wanted, b""]))
                continue
        lines += wanted
    return [os.fsdecode(line) for line in lines]


def map_owners(grants: Grants, masks: Masks, top: str, user: User) -> None:
    """Root's files have another owner in the jail, so git would take them all for edited."""
    stats, tops = grants.stats, [top]
    if not (stats.lstat(f"{top}/.git") and (status := stats.lstat(top))):
        return
    owner = (status.st_uid, status.st_gid) if user.privileged else user.ids
    for folder in tops:
        if not (repository := repository_at(stats, folder)):
            continue
        mask = grants.mounts.get(index := f"{repository.own}/index")
        holder = masks.holder(repository.own)
        if not (holder and holder.kind in ("overlay", "view")) or (mask and not mask.data):
            continue
        data, submodules = git.with_owner(
            stats, repository, mask.data if mask else b"", owner, user.inside
        )
        inner = [f"{folder}/{os.fsdecode(path)}" for path in submodules[:_MAX_REPOSITORIES]]
        tops += [p for p in inner if stats.resolve(p) == p][: _MAX_REPOSITORIES - len(tops)]
        if not data:
            continue
        if not mask:
            _replace(masks, index, b"")
        if (shown := grants.mounts.get(index)) and (status := stats.lstat(index)):
            shown = shown._replace(
                source=mask.source if mask else _MAPPED, mtime=status.st_mtime_ns
            )
            if isinstance(data, bytes):
                grants.add(shown._replace(data=data))
            elif stats.lstat(data):
                grants.add(shown._replace(data_file=data))
            else:  # another process has just replaced it, and no index is worse than the host's
                del grants.mounts[index]


def without_mapped_owners(mounts: Iterable[Mount]) -> tuple[Mount, ...]:
    """For a runner that does not show the workspace through the plan's id mapping."""
    return tuple(m for m in mounts if (m.kind, m.source) != ("file", _MAPPED))


def _replace(masks: Masks, path: str, data: bytes) -> None:
    for covered in masks.cover({path: data}):
        masks.let_git_replace(covered, is_secret=False)


def _ignore_line(top: str, path: str) -> bytes:
    """A line of a .gitignore cannot hold a line break, so a wildcard stands for one."""
    escaped = ("\\" + char if char in "\\*?[ " else char for char in path[len(top) :])
    return os.fsencode("".join(escaped).replace("\n", "?").replace("\r", "?"))


def _by_repository(stats: StatCache, paths: Iterable[str]) -> dict[Repository | None, list[str]]:
    known: dict[str, Repository | None] = {"": None}
    grouped: dict[Repository | None, list[str]] = {}
    for path in sorted(paths):
        if "/.git/" in f"{path}/":
            continue
        way = [path.rpartition("/")[0]]
        while way[-1] not in known:
            if repository := repository_at(stats, way[-1]):
                known[way[-1]] = repository
            else:
                way.append(way[-1].rpartition("/")[0])
        known |= dict.fromkeys(way, known[way[-1]])
        grouped.setdefault(known[way[-1]], []).append(path)
    return grouped
