"""Counting changes as the diff shows them: without bytecode, caches and git's own files."""

from __future__ import annotations

from jail import text
from jail.workspace.diff import caches
from jail.workspace.git import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from jail.receipt import Change


def summary(listed: Iterable[Change], noun: str) -> str:
    """The number of files, or where only refs or an index changed, the number of git folders."""
    files, git_folders = 0, set()
    for change in listed:
        folder, name = paths.split(change.path)
        if is_by_product(change.path) or caches.GENERAL in change.path.split("/"):
            continue
        if folder and (paths.is_ref_or_index(name) or _is_from_init(name, change.kind)):
            git_folders.add(folder)
        else:
            files += 1
    if files:
        return text.plural(files, noun)
    return text.plural(len(git_folders), "git folder") if git_folders else ""


def is_by_product(path: str) -> bool:
    """Whether a tool wrote this path for its own use, so that it is no work by itself."""
    folder, name = paths.split(path)
    return paths.is_bookkeeping(name) if folder else caches.is_rebuilt(path)


def _is_from_init(name: str, kind: str) -> bool:
    return kind == "added" and name in ("", "branches", "description", "hooks", "info/exclude")
