"""Pairing deleted files with added ones, in time that grows only with their total size."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from jail.workspace.files import content, pack, tree
from jail.workspace.files.cursor import Cursor
from jail.workspace.files.pack import Packs
from jail.workspace.files.tree import Edit, Node

_MAX_COMPARED = 1 << 20  # one file that may have been edited as well
_MAX_COMPARED_TOTAL = 32 << 20
_MAX_HASHED = 1 << 30  # of the host's files whose originals were not kept
_LEAST_SIMILARITY = 50  # git's own


class Rename(NamedTuple):
    """Where an added file came from. A similarity of 100 means the same bytes."""

    path: str
    edit: Edit
    similarity: int = 100


def find(
    workspace: str, edits: list[Edit], packs: Packs, may_pair: Callable[[Cursor, Edit], bool]
) -> dict[Edit, Rename]:
    """The source of each added file that has one."""
    added = {
        edit: edit.after
        for edit in _files(workspace, edits, may_pair)
        if edit.after and not edit.before
    }
    sizes, room = {node.size for node in added.values()}, _MAX_HASHED
    deleted: list[tuple[Rename, str]] = []
    with Cursor(workspace) as host:
        for _, edit in tree.each_edit(edits if added else [], host):
            node = edit.before
            if node and tree.is_file(node) and not edit.after and may_pair(host, edit):
                key = node.data
                if not key and node.size in sizes and node.size <= room:
                    room -= node.size
                    key = _digest_on_host(host, edit.name, node)
                if key and node.host != tree.CHANGED_DURING_RUN:
                    deleted.append((Rename(host.path(edit.name), edit), key))
    found: dict[Edit, Rename] = {}
    for by_name in (True, False):
        sources = defaultdict(list)
        for source, key in reversed(deleted):
            sources[key, source.edit.name if by_name else ""].append(source)
        for edit, node in added.items():
            # All empty files are alike, so only a name can pair two of them.
            if edit not in found and (by_name or node.size):
                if same := sources.get((node.data, edit.name if by_name else "")):
                    found[edit] = same.pop()
        taken = {source.edit for source in found.values()}
        deleted = [(source, key) for source, key in deleted if source.edit not in taken]
    rest = [edit for edit in added if edit not in found]
    return found | _edited([source for source, _ in deleted], rest, packs)


def _files(
    workspace: str, edits: list[Edit], may_pair: Callable[[Cursor, Edit], bool]
) -> list[Edit]:
    with Cursor(workspace) as host:
        each = (edit for _, edit in tree.each_edit(edits, host))
        return [edit for edit in each if tree.is_file(edit.after) and may_pair(host, edit)]


def _digest_on_host(host: Cursor, name: str, node: Node) -> str:
    with contextlib.suppress(OSError):
        key = pack.digest(host.pieces(name, node.size))
        if tree.is_intact(host, name, node):
            return key
    return ""


def _edited(deleted: list[Rename], added: list[Edit], packs: Packs) -> dict[Edit, Rename]:
    """Files that kept their name and most of their lines. Each is compared with one other."""
    sources = {source.edit.name: source for source in deleted}
    found, room = {}, _MAX_COMPARED_TOTAL
    for edit in added:
        if not (source := sources.pop(edit.name, None)):
            continue
        nodes = [node for node in (source.edit.before, edit.after) if node and node.data in packs]
        size = max((node.size for node in nodes), default=0)
        if len(nodes) == 2 and 0 < size <= min(_MAX_COMPARED, room):
            room -= size
            old, new = (content.join(node.size, packs.pieces(node.data)) for node in nodes)
            shared = Counter(old.splitlines(True)) & Counter(new.splitlines(True))
            similarity = 100 * sum(len(line) * count for line, count in shared.items()) // size
            if similarity >= _LEAST_SIMILARITY and b"\0" not in old + new:
                found[edit] = source._replace(similarity=min(similarity, 99))
    return found
