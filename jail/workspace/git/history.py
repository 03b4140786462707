"""Walking commits and trees, within a bound. Grafts and replace refs are not obeyed."""

from __future__ import annotations

import heapq
import math
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from dulwich.objects import S_ISGITLINK, parse_tree

from jail.workspace.git.files import Unreadable, parsing
from jail.workspace.git.objects import Objects

Entry: TypeAlias = tuple[int, bytes]  # a mode and an object's id
Difference: TypeAlias = tuple[bytes, Entry | None, Entry | None]  # a path, before and after

MAX_STEPS = 20_000_000  # commits and tree entries looked at; a few trees can name a billion files
_MAX_PATH = 4095
_CLOCK_SKEW = 24 * 3600
_CACHED_ENTRIES = 500_000


class Commit(NamedTuple):
    tree: bytes
    parents: list[bytes]
    time: int


class History:
    def __init__(self, objects: Objects, tips: Iterable[bytes], shallow: set[bytes]) -> None:
        """`tips` are what the host's refs name. `shallow` commits may do without their parents."""
        self.objects = objects
        self.new_commits: dict[bytes, Commit] = {}  # those that `is_whole` has passed
        self.new_shallow: set[bytes] = set()
        self._shallow = shallow
        self._known = _Ancestors(self, tips)
        self._peeled: dict[bytes, bytes] = {}
        self._whole: set[bytes] = set()
        self._commits: dict[bytes, Commit | None] = {}
        self._trees: dict[bytes, dict[bytes, Entry]] = {}
        self._cached = self._steps = 0
        oid = rb"[0-9a-f]{%d}" % objects.form.hex_length
        # As strict as git. dulwich would believe a second `tree` line, which git ignores.
        self._commit_header = re.compile(rb"tree (%s)\n((?:parent %s\n)*)author " % (oid, oid))
        self._tag_header = re.compile(rb"object (%s)\n" % oid)

    def peel(self, oid: bytes) -> bytes:
        """What a tag, or a chain of tags, names."""
        self._step()
        if oid not in self._peeled:
            inner = oid
            while (found := self.objects.get(inner)) and found.kind == b"tag":
                inner = self._tagged(inner, found.data)
            self._peeled[oid] = inner
        return self._peeled[oid]

    def _tagged(self, oid: bytes, data: bytes) -> bytes:
        self._step()
        if not (match := self._tag_header.match(data)):
            raise Unreadable(f"the tag {oid.decode():.12} is damaged")
        return match[1]

    def commit(self, oid: bytes) -> Commit | None:
        """None if the object is missing, or is no commit."""
        self._step()
        if oid not in self._commits:
            found, parsed = self.objects.get(oid), None
            if found and found.kind == b"commit":
                if not (match := self._commit_header.match(found.data)):
                    raise Unreadable(f"the commit {oid.decode():.12} is damaged")
                when = re.search(rb"> (\d{1,18}) [+-]\d+\n(?!committer )", found.data)
                parsed = Commit(match[1], match[2].split()[1::2], int(when[1]) if when else 0)
            self._commits[oid] = parsed
        return self._commits[oid]

    def tree_of(self, oid: bytes | None) -> bytes | None:
        commit = self.commit(self.peel(oid)) if oid else None
        return commit.tree if commit else None

    def reaches(self, tips: Iterable[bytes], wanted: bytes) -> bool:
        """Whether an object is among `tips` or their ancestors. Bad dates can give a false no."""
        return wanted in _Ancestors(self, tips)

    def is_whole(self, tip: bytes) -> bool:
        """Whether all that an object needs is on the host, or is about to be."""
        pending: list[tuple[bytes, bytes | None]] = [(tip, None)]
        seen, shallow, commits = set(), set(), {}
        while pending:
            oid, kind = pending.pop()
            self._step()
            if oid in seen or oid in self._whole:
                continue
            seen.add(oid)
            # An earlier apply may have brought a commit that no ref reaches and no diff showed,
            # so such a commit counts as new.
            if self.objects.on_host(oid) and (kind in (b"tree", b"blob") or oid in self._known):
                continue
            if kind == b"blob" and oid in self.objects:
                continue
            if not (found := self.objects.get(oid)):
                if self.objects.is_partial and kind in (b"tree", b"blob"):
                    continue
                return False
            if kind not in (None, found.kind):
                return False
            if found.kind == b"tag":
                pending.append((self._tagged(oid, found.data), None))
            elif found.kind == b"tree":
                for mode, inner in self.entries(oid).values():
                    if not S_ISGITLINK(mode):
                        pending.append((inner, b"tree" if stat.S_ISDIR(mode) else b"blob"))
            elif commit := self.commit(oid):
                commits[oid] = commit
                if oid in self._shallow and not all(p in self.objects for p in commit.parents):
                    shallow.add(oid)
                else:
                    pending += [(parent, b"commit") for parent in commit.parents]
                pending.append((commit.tree, b"tree"))
        self._whole |= seen
        self.new_shallow |= shallow
        self.new_commits |= commits
        return True

    def entries(self, oid: bytes | None) -> dict[bytes, Entry]:
        if oid is None:
            return {}
        if oid not in self._trees:
            found, name = self.objects.get(oid), f"the tree {oid.decode():.12}"
            if not found or found.kind != b"tree":
                raise Unreadable(f"{name} is missing")
            with parsing(name):
                rows = list(parse_tree(found.data, self.objects.form.oid_length))
            entries = {path: (mode, inner) for path, mode, inner in rows}
            if len(entries) != len(rows):  # the diff would show one, and git use the other
                raise Unreadable(f"{name} has a name twice")
            self._cached += len(rows) + 1
            if self._cached > _CACHED_ENTRIES:
                self._trees.clear()
                self._cached = len(rows)
            self._trees[oid] = entries
        return self._trees[oid]

    def lookup(self, root: bytes | None, path: bytes) -> Entry | None:
        *folders, name = path.split(b"/")
        self._step(len(folders) + 1)
        for folder in folders:
            root = _as_tree(self.entries(root).get(folder))
        return _as_file(self.entries(root).get(name))

    def differences(self, before: bytes | None, after: bytes | None) -> Iterator[Difference]:
        """The files that differ between two trees."""
        pending = [(b"", before, after)]
        while pending:
            prefix, before, after = pending.pop()
            if len(prefix) > _MAX_PATH:
                raise Unreadable("a tree is nested too deeply")
            old, new = self.entries(before), self.entries(after)
            self._step(len(old) + len(new))
            for name in sorted({name for name, _ in old.items() ^ new.items()}):
                was, now = old.get(name), new.get(name)
                if _as_file(was) != _as_file(now):
                    yield prefix + name, _as_file(was), _as_file(now)
                if _as_tree(was) != _as_tree(now):
                    pending.append((prefix + name + b"/", _as_tree(was), _as_tree(now)))

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise Unreadable(f"it takes more than {MAX_STEPS:,} commits and tree entries to check")


class _Ancestors:
    """Some objects and their ancestors, walked from the newest only as far as a question needs."""

    def __init__(self, history: History, tips: Iterable[bytes]) -> None:
        self._history = history
        self._seen = set(tips)
        self._unpeeled = list(self._seen)
        self._queue: list[tuple[float, bytes]] = []

    def __contains__(self, wanted: bytes) -> bool:
        history = self._history
        if wanted in self._seen or not (goal := history.commit(wanted)):
            return wanted in self._seen
        while self._unpeeled:
            self._add(history.peel(self._unpeeled.pop()))
        # The date spares a walk through all of the host's history for every "no".
        while self._queue and -self._queue[0][0] >= goal.time - _CLOCK_SKEW:
            if wanted in self._seen:
                break
            commit = history.commit(heapq.heappop(self._queue)[1])
            for parent in set(commit.parents if commit else ()) - self._seen:
                self._add(parent)
        return wanted in self._seen

    def _add(self, oid: bytes) -> None:
        self._seen.add(oid)
        if commit := self._history.commit(oid):
            is_new = oid in self._history.new_commits  # its date is the jail's to choose
            heapq.heappush(self._queue, (-math.inf if is_new else -commit.time, oid))


def _as_tree(entry: Entry | None) -> bytes | None:
    return entry[1] if entry and stat.S_ISDIR(entry[0]) else None


def _as_file(entry: Entry | None) -> Entry | None:
    return entry if entry and not stat.S_ISDIR(entry[0]) else None
