"""The steps of an apply, and the passes over them that change the host.

New content is first staged under a temporary name beside its place. Renames then swap it in, and
set the old content aside until every swap is made. Each pass but staging reads its progress from
the names that exist, so it can be run again after a crash at any point.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from jail import errors, text
from jail.workspace import tree
from jail.workspace.builder import Builder
from jail.workspace.cursor import Cursor, descend, remove
from jail.workspace.pack import Packs
from jail.workspace.tree import Edit

if TYPE_CHECKING:
    from jail.workspace.cursor import Task

# Errors that pass, so that what they stopped is worth trying again.
PASSING = frozenset((errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE))


@dataclasses.dataclass(eq=False, slots=True)
class Swap:
    """Replace, add or delete one entry, with all that is beneath it."""

    name: str
    fingerprint: str  # of what is there now
    has_new: bool
    edit: Edit | None = None  # needed only for staging


@dataclasses.dataclass(eq=False, slots=True)
class Folder:
    """A folder that the host has, and the steps to take in it."""

    name: str
    mode: int
    final: int
    remove: bool = False  # if it ends up empty
    emptied: bool = False  # whether it will; needed only for planning
    steps: list[Swap | Folder] = dataclasses.field(default_factory=list)


# Called for each swap, in its folder, with the names for its new and its old content.
_Act: TypeAlias = Callable[[Builder, Swap, str, str], None]
# Gives the mode to leave a folder with, and whether to remove it if it is empty.
_Settle: TypeAlias = Callable[[Folder], tuple[int, bool]]


def to_rows(root: Folder) -> list[list[object]]:
    rows: list[list[object]] = []

    def add(step: Swap | Folder, depth: int) -> Task:
        if isinstance(step, Swap):
            rows.append([depth, "swap", step.name, step.fingerprint, step.has_new])
        else:
            rows.append([depth, "folder", step.name, step.mode, step.final, step.remove])
            yield from (add(inner, depth + 1) for inner in step.steps)

    descend(add(root, 0))
    return rows


def from_rows(rows: list[list[Any]]) -> Folder:
    folders = [Folder(*rows[0][2:])]
    for depth, kind, *fields in rows[1:]:
        step = Swap(*fields) if kind == "swap" else Folder(*fields)
        folders[depth - 1].steps.append(step)
        if isinstance(step, Folder):
            folders[depth:] = [step]
    return folders[0]


def fingerprint(host: Cursor, name: str, status: os.stat_result | None) -> str:
    """Changes when an entry, or anything beneath it, is edited. Empty if there is none."""
    hasher = hashlib.sha256()

    def add(name: str, status: os.stat_result) -> Task:
        # Not the change time, which our own renames move.
        hasher.update(b"%d %d %d," % (status.st_ino, status.st_size, status.st_mtime_ns))
        if stat.S_ISDIR(status.st_mode):
            host.enter(name)
            yield from (add(*entry) for entry in host.listing())
            host.leave()

    if not status:
        return ""
    descend(add(name, status))
    return hasher.hexdigest()[:32]


class Passes:
    def __init__(self, workspace: str, root: Folder, token: str) -> None:
        self._workspace = workspace
        self._root = root
        self._token = token

    def stage(self, packs: Packs) -> None:
        def stage_one(host: Builder, swap: Swap, new: str, _: str) -> None:
            if swap.edit and swap.has_new:
                host.make_writable()
                descend(_build(host, new, swap.edit, packs))
                _take_over(host, swap.name, new)

        self._each(stage_one)

    def swap(self) -> None:
        def swap_one(host: Builder, swap: Swap, new: str, old: str) -> None:
            if not _swap_in(host, swap, new, old):
                raise errors.ConflictError(
                    f"nothing was applied: the host changed {text.printable(host.path(swap.name))}"
                    " during the apply; apply again"
                )

        self._each(swap_one)

    def resume(self) -> list[str]:
        """Make the swaps that are left. Returns the paths that must stay as the host has them."""
        left = []

        def resume_one(host: Builder, swap: Swap, new: str, old: str) -> None:
            try:
                if _swap_in(host, swap, new, old):
                    return
            except OSError as error:
                if error.errno in PASSING:
                    raise
                _swap_back(host, swap, new, old)
            left.append(host.path(swap.name))

        self._each(resume_one)
        return left

    def unswap(self) -> None:
        self._each(_swap_back)

    def discard(self) -> None:
        self._each(_remove_temporaries, settle=lambda folder: (folder.mode, False))

    def finish(self) -> None:
        self._each(_remove_temporaries, settle=lambda folder: (folder.final, folder.remove))

    def _each(self, act: _Act, settle: _Settle | None = None) -> None:
        bases = (f".pyjail-{self._token}-{number}" for number in itertools.count())
        with Builder(self._workspace, None, tree.PERMISSIONS) as host:
            descend(_visit(host, self._root, bases, act, settle))


def _visit(
    host: Builder, folder: Folder, bases: Iterator[str], act: _Act, settle: _Settle | None
) -> Task:
    for step in folder.steps:
        if isinstance(step, Swap):
            base = next(bases)
            act(host, step, base + ".new", base + ".old")
            continue
        host.enter(step.name)
        yield _visit(host, step, bases, act, settle)
        host.leave()
        if settle and settle(step)[1]:
            _remove_if_empty(host, step.name)
    if settle:
        _settle_mode(host, folder, settle(folder)[0])


def _build(host: Builder, name: str, edit: Edit, packs: Packs) -> Task:
    if not (node := edit.after):
        return
    if tree.is_folder(node):
        host.begin_folder(name)
        yield from (_build(host, inner.name, inner, packs) for inner in edit.children)
        host.finish_folder(node)
        host.leave()
    elif tree.is_file(node):
        host.file(name, node, packs.pieces(node.data))
    else:
        host.symlink(name, node)


def _take_over(host: Builder, name: str, new: str) -> None:
    """A file that replaces another keeps its owner, as an edit in place would have."""
    was, now = host.status(name), host.status(new)
    if was and now and stat.S_ISREG(was.st_mode) and (fd := host.open(new)) is not None:
        try:
            if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
                with contextlib.suppress(PermissionError):
                    os.fchown(fd, was.st_uid, was.st_gid)
            os.fsync(fd)  # or a power cut could leave neither the old content nor the new
        finally:
            os.close(fd)


def _swap_in(host: Builder, swap: Swap, new: str, old: str) -> bool:
    """False if the host has put something else in the place."""
    if swap.has_new and not host.status(new):
        return host.status(swap.name) is not None
    set_aside = host.status(old) is not None
    expected = "" if set_aside else swap.fingerprint
    if fingerprint(host, swap.name, host.status(swap.name)) != expected:
        return False
    if swap.fingerprint and not set_aside:
        _rename(host, swap.name, old)
    if swap.has_new:
        _rename(host, new, swap.name)
    return True


def _swap_back(host: Builder, swap: Swap, new: str, old: str) -> None:
    if swap.has_new and not host.status(new) and host.status(swap.name):
        _rename(host, swap.name, new)
    if host.status(old) and not host.status(swap.name):
        _rename(host, old, swap.name)


def _rename(host: Builder, source: str, target: str) -> None:
    host.make_writable()
    os.rename(source, target, src_dir_fd=host.fd, dst_dir_fd=host.fd)


def _remove_temporaries(host: Builder, _: Swap, new: str, old: str) -> None:
    for name in (new, old):
        if host.status(name):
            host.make_writable()
            descend(remove(host, name))


def _settle_mode(host: Builder, folder: Folder, mode: int) -> None:
    # Even an unchanged mode is set if permissions were lent, since a crash may have left them on.
    if (mode != folder.mode or mode & 0o700 != 0o700) and (status := host.status(".")):
        if status.st_uid == os.geteuid() or os.geteuid() == 0:
            host.set_mode(mode)


def _remove_if_empty(host: Builder, name: str) -> None:
    """What the host has added since, and what was masked, keeps its folder."""
    if host.status(name):
        host.make_writable()
        try:
            os.rmdir(name, dir_fd=host.fd)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EBUSY, errno.ENOTDIR):
                raise
