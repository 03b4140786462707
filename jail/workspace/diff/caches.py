"""Bytecode and tools' caches, which a reviewer cannot read and the host would trust."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from jail.workspace.files import tree
from jail.workspace.files.cursor import Cursor
from jail.workspace.files.tree import Edit

BYTECODE = "__pycache__"
# The tools make these again. Some hold pickles, and a forged result would hide a failing check.
REBUILT = frozenset((".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"))
# This may hold anything, downloads and programs included.
GENERAL = ".cache"
SUMMARISED = REBUILT | {BYTECODE, GENERAL}


def is_bytecode(edit: Edit) -> bool:
    """Python imports a `.pyc` that lies beside the sources too, if no source has its name."""
    return edit.name.casefold().endswith((".pyc", ".pyo")) and not edit.children


def is_rebuilt(path: str) -> bool:
    """Whether the path is bytecode, or lies in a cache that its tool makes again."""
    path = path.casefold()
    names = path.split("/")
    return path.endswith((".pyc", ".pyo")) or BYTECODE in names or not REBUILT.isdisjoint(names)


def stale_bytecode(workspace: str, edits: list[Edit]) -> Iterator[tuple[str, Edit]]:
    """Deletions of the host's bytecode for the sources that `edits` change.

    Python compares only a source's size and its time in seconds, both of which a jail can keep.
    """
    listings: dict[str, dict[str, list[str]]] = {}
    with Cursor(workspace) as host:
        for _, edit in tree.each_edit(edits, host):
            if not edit.name.endswith(".py") or not edit.listed:
                continue
            folder = host.path(BYTECODE)
            host.enter(BYTECODE)
            if folder not in listings:
                listings[folder] = _by_module(host)
            for name in listings[folder].get(edit.name.partition(".")[0], ()):
                if name.startswith(edit.name[:-2]) and (status := host.status(name)):
                    yield host.path(name), Edit(name, tree.host_node(status), None)
            host.leave()


def _by_module(host: Cursor) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, status in host.listing():
        if name.endswith(".pyc") and stat.S_ISREG(status.st_mode) and _can_delete(host):
            found.setdefault(name.partition(".")[0], []).append(name)
    return found


def _can_delete(host: Cursor) -> bool:
    """Bytecode that `sudo python` left cannot be deleted, and trying would fail every apply."""
    return os.access(".", os.W_OK, dir_fd=host.fd) or os.fstat(host.fd).st_uid == os.geteuid()
