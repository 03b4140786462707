"""A sandbox's contents: files and folders by digest, in packs that its forks share by hard link."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jail import errors, text
from jail.workspace.files import pack, tree
from jail.workspace.files.pack import Pack, Packs
from jail.workspace.files.tree import Node

if TYPE_CHECKING:
    from jail.workspace.files.cursor import Task

MAX_PACKS = 24  # each holds a descriptor, and is asked in turn
_LARGE_PACKS = 8  # how many are spared when packs are merged


def add_folder(writer: pack.Writer, folder: Node) -> None:
    folder.data = writer.add_document({name: node.row() for name, node in folder.children.items()})


class Objects:
    """A sandbox's open packs. This deletes no file: `StateFile.remove_strays` does."""

    def __init__(self, folder: int, names: Iterable[str], *, durable: bool, place: str) -> None:
        """`place` is the folder's path, for messages."""
        self._place = place
        self._opener = functools.partial(os.open, mode=0o600, dir_fd=folder)
        self._durable = durable
        self.by_name: dict[str, Pack] = {}
        self.lost: dict[str, str] = {}  # why each cannot be read; a backup may yet turn up
        self._complete: set[str] = set()  # the digests of trees that were found whole
        for name in names:
            try:
                self.by_name[name] = Pack(open(name, "rb", opener=self._opener))
            except FileNotFoundError:
                self.lost[name] = "missing"
            except errors.JailError:
                self.lost[name] = "damaged"

    @property
    def losses(self) -> str:
        """The packs that cannot be read, for a message."""
        found = (f"{self._place}/{name}: it is {why}" for name, why in self.lost.items())
        return text.printable(", and ".join(found))

    @property
    def packs(self) -> Packs:
        return Packs(*self.by_name.values(), lost=self.losses if self.lost else "")

    @property
    def size(self) -> int:
        return sum(member.size for member in self.by_name.values())

    @contextlib.contextmanager
    def adding(self, known: Packs) -> Iterator[pack.Writer]:
        """Write a new pack, unless it turns out that there is nothing new."""
        name = os.urandom(8).hex() + ".pack"
        with open(name, "xb", 1 << 18, opener=self._opener) as file:
            yield (writer := pack.Writer(file, known))
            if not writer.added:
                return
            writer.finish()
            if self._durable:
                os.fsync(file.fileno())
        self.by_name[name] = Pack(open(name, "rb", opener=self._opener))

    def entries(self, folder: Node | None) -> dict[str, Node]:
        if not folder or not tree.is_folder(folder):
            return {}
        if not folder.data:  # it was put together in memory
            return folder.children
        return {name: Node(*row) for name, row in self.packs.document(folder.data).items()}

    def load(self, folder: Node, like: Node | None) -> Task:
        """Read all that is beneath `folder`, sharing whatever nodes of the tree `like` agree."""
        if like and like.data == folder.data and tree.is_folder(like):
            folder.children = like.children
            return
        folder.children = self.entries(folder)
        for name, node in folder.children.items():
            other = like.children.get(name) if like else None
            if other and other.row() == node.row():
                folder.children[name] = other
            elif tree.is_folder(node):
                yield self.load(node, other)

    def load_differences(self, before: Node, after: Node) -> Task:
        """Read two trees, leaving out what is the same in both."""
        if (
            before.data
            and before.data == after.data
            and tree.is_folder(before) == tree.is_folder(after)
        ):
            return
        before.children, after.children = self.entries(before), self.entries(after)
        for name in before.children.keys() | after.children.keys():
            was, now = before.children.get(name), after.children.get(name)
            if tree.is_folder(was) or tree.is_folder(now):
                yield self.load_differences(was or Node(0), now or Node(0))

    def compact(self, roots: Iterable[Node]) -> None:
        """Merge the packs that hold much that `roots` do not need, and small ones if too many."""
        needed = self._reachable(roots)
        self._complete.clear()
        packs = self.by_name
        names = sorted(packs, key=lambda name: packs[name].size, reverse=True)
        spared = names[:_LARGE_PACKS] if len(names) > MAX_PACKS else names
        kept = {name: packs[name] for name in spared if _waste(packs[name], needed) < 0.25}
        with self.adding(Packs()) as writer:
            for name in packs.keys() - kept.keys():
                for key in packs[name].index:
                    if key in needed:
                        writer.add(packs[name].pieces(key))
        for name in set(names) - kept.keys():
            del packs[name]

    def is_complete(self, root: Node) -> bool:
        """Whether all the contents of a tree are in the packs that could be opened."""
        packs = self.packs
        if root.data in self._complete:
            return True
        is_whole = all(key in packs for key in self._reachable([root]))
        if is_whole and root.data:  # a tree that is only in memory has no digest
            self._complete.add(root.data)
        return is_whole

    def _reachable(self, roots: Iterable[Node]) -> set[str]:
        files, folders = set(), set()  # apart, since a file may have the same bytes as a folder
        pending, packs = list(roots), self.packs
        while pending:
            node = pending.pop()
            if tree.is_file(node):
                files.add(node.data)
            elif tree.is_folder(node) and node.data not in folders:
                folders.add(node.data)
                if node.data in packs:  # or else it was lost with its pack
                    pending += self.entries(node).values()
        return files | folders


def _waste(member: Pack, needed: set[str]) -> float:
    return sum(size for key, (_, size) in member.index.items() if key not in needed) / member.size
