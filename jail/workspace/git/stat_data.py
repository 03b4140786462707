"""Giving each index in a copy the inodes, owners and change times of the copy's files.

git trusts an entry only if its file is older than the index, and otherwise compares the contents.
So the index is dated back to its oldest file, and no edit can pass for clean. Knowing which files
were clean in the source would not be enough: git compares whole seconds, and would miss a `cp -p`
in the second in which the copy was made.
"""

from __future__ import annotations

import contextlib
import os

from jail.workspace.files import content, tree
from jail.workspace.files.cursor import Cursor, descend
from jail.workspace.git.refresh import MAX_INDEX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from jail.workspace.files.cursor import Task
    from jail.workspace.files.tree import Node, Stamp

_SECOND = 10**9
_LOW = 0xFFFFFFFF  # the index keeps 32 bits of each number
_MAX_POINTER = 4096


def rewrite(fd: int, root: Node, shown: tuple[int, int] | None) -> None:
    """`root` has the stamps of the files at `fd`, where no program may be at work.

    `shown` is their owner as the jail sees it, or None if the jail maps no ids. An index's node
    gets its new stamp and keeps its old content, so the rewriting is no change.
    """
    status = os.fstat(fd)
    with Cursor(fd, unlock=True) as jail:
        rewriter = _Rewriter(fd, root, jail, shown or (status.st_uid, status.st_gid))
        descend(rewriter.folder(root))


class _Rewriter:
    def __init__(self, fd: int, root: Node, jail: Cursor, owner: tuple[int, int]) -> None:
        self._fd, self._root, self._jail, self._owner = fd, root, jail, owner
        self._done: set[Node] = set()  # or many `.git` files could name one large index

    def folder(self, folder: Node) -> Task:
        for name, node in folder.children.items():
            if name == ".git":
                with contextlib.suppress(OSError):  # git then reads the files again
                    self._repository(folder, node)
            elif node.children:
                self._jail.enter(name)
                yield self.folder(node)
                self._jail.leave()

    def _repository(self, top: Node, git: Node) -> None:
        way = self._jail.path(".git")
        if tree.is_file(git) and git.size <= _MAX_POINTER:
            line = os.fsdecode(content.join(git.size, self._jail.pieces(".git", git.size)))
            way = os.path.join(os.path.dirname(way), line.removeprefix("gitdir: ").rstrip("\r\n"))
        names = os.path.normpath(way).split("/")
        node = _find(self._root, [*names, "index"])
        if not (node and tree.is_file(node) and node.seen and ".git" in names):
            return
        if node.link or node.size > MAX_INDEX or node in self._done:
            return
        self._done.add(node)
        with Cursor(self._fd, unlock=True) as there:
            for name in names:
                there.enter(name)
            fd = os.open("index", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=there.fd)
        with open(fd, "r+b") as file:
            data, oldest = self._rewritten(file.read(MAX_INDEX), top)
            if data:
                dated = min(oldest, os.fstat(fd).st_mtime_ns // _SECOND * _SECOND or oldest)
                file.seek(0)
                file.write(data)
                file.flush()
                os.utime(fd, ns=(dated, dated))
                node.is_rewritten = True
            node.seen = tree.jail_stamp(os.fstat(fd))

    def _rewritten(self, data: bytes, top: Node) -> tuple[bytes, int]:
        """The new index, or b"" if no entry fits a file, and the time of its oldest file."""
        from jail.host.git_stat import FIELDS, Index

        index, oldest = Index(data), _LOW
        for path, at in index.entries:
            names = os.fsdecode(path).split("/")
            if not (node := _find(top, names)) or tree.is_folder(node):
                continue
            inode, size, mtime, ctime = self._stamp(node, names)[:4]
            was = FIELDS.unpack_from(data, at)
            # git takes an index's time of 0 for no time at all.
            if (mtime // _SECOND, size & _LOW) == (was[2], was[9]) and was[2]:
                times = *divmod(ctime, _SECOND), *was[2:4]
                ids = was[4], inode & _LOW, was[6], *self._owner
                FIELDS.pack_into(index.data, at, *times, *ids, was[9])
                oldest = min(oldest, was[2])
        return index.to_bytes() if oldest < _LOW else b"", oldest * _SECOND

    def _stamp(self, node: Node, names: list[str]) -> Stamp:
        """A symlink's node has none."""
        return node.seen or tree.host_stamp(self._status([*self._jail.names, *names]))

    def _status(self, names: Sequence[str]) -> os.stat_result:
        with Cursor(self._fd, unlock=True) as there:
            for name in names[:-1]:
                there.enter(name)
            return os.lstat(names[-1], dir_fd=there.fd)


def _find(node: Node, names: Sequence[str]) -> Node | None:
    """Only through real folders, so no name leads out of the copy."""
    for name in names:
        if (inner := node.children.get(name)) is None:
            return None
        node = inner
    return node
