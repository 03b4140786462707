"""`changes="apply"` in a sandbox, whose calls share their files.

A file is unfinished if it changed while a call that then failed was under way, or if a program
still has it open for writing. It stays in the sandbox until the user applies it, or a call that
succeeds writes it afresh. Adding to half a file, or editing it, does not make it whole.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from jail import text
from jail.workspace.changes import Applied, for_this_process
from jail.workspace.diff.changeset import ChangeSet
from jail.workspace.files import tree
from jail.workspace.files.cursor import Cursor
from jail.workspace.rewrites import Rewrites
from jail.workspace.storage.capture import has_writer
from jail.workspace.store import Store

_NAMED = 5


class AutoApply:
    """Use it under the sandbox's lock, and `check` or `apply` only while no call can write."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._whole_again: set[str] = set()  # unfinished until the next check, if nothing fails

    def failed(self) -> None:
        """A call has failed, or programs were killed."""
        self._store.distrust()
        self._whole_again.clear()

    def replaced(self, path: str) -> None:
        """A call that succeeded has given this file all of its content."""
        self._whole_again.add(path)

    def watch(self, fd: int) -> Rewrites | None:
        """For a call that is about to start: which unfinished files will it write afresh?"""
        if self._store.is_being_written or not (paths := self._store.unfinished):
            return None
        # In a git folder one file proves nothing, since the folder is finished only as a whole.
        return Rewrites(fd, (path for path in paths if "/.git/" not in f"/{path}"))

    def check(self, fd: int) -> ChangeSet:
        """Bring the store's list of unfinished files up to date. Returns what is not applied."""
        store = self._store
        pending = store.change_set(fd)
        known = store.unfinished
        earlier = {p: key for p, key in known.items() if p not in self._whole_again}
        paths, contents = earlier.keys() | store.unchecked(), set(earlier.values()) - {""}
        unfinished = {}
        for path, edit in tree.by_path(pending.edits).items():
            key = edit.after.data if edit.after and edit.after.size else ""
            is_gone = edit.after is None and path in known  # deleted, not rewritten
            # Moving or copying half a file leaves it half.
            if path in paths or key in contents or is_gone:
                unfinished[path] = key
        self._whole_again = set(_open_for_writing(fd, pending)) - unfinished.keys()
        store.set_checked(unfinished | dict.fromkeys(self._whole_again, ""))
        return pending

    def apply(self, fd: int, only: str | None) -> tuple[Applied | None, list[str]]:
        """Apply what is finished, or `only` one path of that. Also returns the paths that wait."""
        changes = for_this_process(self.check(fd))
        paths = [change.path for change in changes]
        waiting = _bound_to(self._store.unfinished, paths)
        chosen = [path for path in paths if path not in waiting and only in (None, path)]
        done = changes.apply(None if chosen == paths else chosen) if chosen else None
        return done, sorted(waiting)


def _open_for_writing(fd: int, pending: ChangeSet) -> Iterator[str]:
    with Cursor(fd, unlock=True) as jail:
        for _, edit in tree.each_edit(pending.edits, jail):
            if tree.is_file(edit.after) and (file := jail.open(edit.name)) is not None:
                try:
                    if has_writer(file):
                        yield jail.path(edit.name)
                finally:
                    os.close(file)


def _bound_to(unfinished: Iterable[str], paths: list[str]) -> set[str]:
    """The `paths` that are unfinished, or lie above or beneath one that is.

    A git folder counts as one path, since a ref without its objects breaks the repository.
    """
    wholes = tree.nest_paths("".join(f"/{p}".partition("/.git/")[:2]) for p in unfinished)
    found = set()
    for path in paths if wholes else ():
        level = wholes
        for name in path.split("/"):
            if "" in level or not (level := level.get(name, {})):
                break
        if level:
            found.add(path)
    return found


def notice(waiting: list[str], sandbox: str | None) -> str:
    rest = len(waiting) - _NAMED
    names = text.printable(", ".join(waiting[:_NAMED])) + (f" and {rest} more" if rest > 0 else "")
    how = f"`pyjail apply --sandbox {sandbox}` or " if sandbox else ""
    return (
        f"not applied, since a call that failed or a program that is still running may have left"
        f" them half written: {names}; review them, and use {how}Sandbox.changes().apply()"
    )
