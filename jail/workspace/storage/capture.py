"""Reading a sandbox's files into packs, while its programs may still be changing them."""

from __future__ import annotations

import os
import stat
import time
from typing import TYPE_CHECKING

from jail.workspace.files import content, pack, tree
from jail.workspace.files.cursor import Cursor, descend
from jail.workspace.files.tree import Node
from jail.workspace.files.writers import is_being_written
from jail.workspace.storage import objects

if TYPE_CHECKING:
    from jail.workspace.files.cursor import Task
    from jail.workspace.files.tree import Paths, Stamp


def capture(fd: int, last: Node | None, masks: Paths, writer: pack.Writer) -> Node:
    """The tree at `fd`. Files whose stamps are those in the tree `last` are not read."""
    status = os.fstat(fd)
    root = Node(status.st_mode, 0, status.st_mtime_ns)
    with Cursor(fd, unlock=True) as jail:
        descend(_Capture(jail, writer).folder(root, last, masks))
    return root


class _Capture:
    def __init__(self, jail: Cursor, writer: pack.Writer) -> None:
        self._jail = jail
        self._writer = writer
        self._began = tree.file_clock()
        self._linked: dict[int, Node] = {}

    def folder(self, folder: Node, last: Node | None, masks: Paths) -> Task:
        known = last.children if last else {}
        for name, status in self._jail.listing():
            was = known.get(name)
            node: Node | None
            if was and tree.is_untouched(was, status):
                node = was
            elif "" in masks.get(name, ()):
                node = was or self._placeholder(name, status)
            elif stat.S_ISREG(status.st_mode):
                node = self._file(name, was)
            elif (node := Node.of(self._jail, name, status)) and tree.is_folder(node):
                self._jail.enter(name)
                yield self.folder(node, was, masks.get(name, {}))
                self._jail.leave()
            if node:
                folder.children[name] = node
        if last and tree.is_folder(last) and _same_entries(known, folder.children):
            folder.data = last.data
        else:
            objects.add_folder(self._writer, folder)

    def _placeholder(self, name: str, status: os.stat_result) -> Node:
        """A node for a masked path, with what the mask shows. Its time of 0 marks it as such."""
        if stat.S_ISDIR(status.st_mode):
            objects.add_folder(self._writer, folder := Node(stat.S_IFDIR | 0o755))
            return folder
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        key = self._writer.add(self._jail.pieces(name, size) if size else ())
        return Node(stat.S_IFREG | 0o644, size, data=key)

    def _file(self, name: str, was: Node | None) -> Node | None:
        if (file := self._jail.open(name)) is None:
            return None
        with file:
            fd = file.fileno()
            status = os.fstat(fd)
            if linked := self._linked.get(status.st_ino):
                return linked
            node = Node.of(self._jail, name, status)
            assert node is not None
            node.seen = self._reliable_stamp(fd, status)
            likely_same = was and tree.is_file(was) and was.mtime == node.mtime
            if was and likely_same and pack.digest(content.pieces(fd, node.size)) == was.data:
                node.data = was.data
            else:
                node.data = self._writer.add(content.pieces(fd, node.size))
        if node.link:
            self._linked[node.link] = node
        return node

    def _reliable_stamp(self, fd: int, status: os.stat_result) -> Stamp:
        """The file's stamp, or an empty one if the file could change without changing its stamp."""
        is_recent = status.st_ctime_ns >= self._began
        just_used = self._began <= status.st_atime_ns <= time.time_ns()
        return () if is_recent or just_used or is_being_written(fd) else tree.jail_stamp(status)


def _same_entries(old: dict[str, Node], new: dict[str, Node]) -> bool:
    return old.keys() == new.keys() and all(
        node is old[name] or node.row() == old[name].row() for name, node in new.items()
    )
