"""The index as a set of staged entries, and the merging of the jail's into the host's.

Only a path's mode, id and stage are taken from the jail. Its stat data and its skip-worktree and
assume-unchanged bits could hide an edit from `git status`, and its cached trees could put content
into the next commit that no entry shows.
"""

from __future__ import annotations

import hashlib
import io
import os
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from dulwich import index as indexfile
from dulwich.index import SerializedIndexEntry
from dulwich.object_format import SHA1, SHA256, ObjectFormat
from dulwich.objects import ObjectID

from jail.workspace.git.files import Unreadable, parsing

if TYPE_CHECKING:
    from jail.workspace.git.history import Entry

MAX_ENTRIES = 2_000_000
_MAX_NAMES = 256 << 20  # version 4 can spell a long name in a few bytes
_MODES = (0o100644, 0o100755, 0o120000, 0o160000)


class Staged(NamedTuple):
    mode: int
    oid: bytes
    stage: int = 0  # 1 to 3 for the sides of an unresolved merge
    intent: bool = False  # from `git add -N`


Index: TypeAlias = dict[bytes, list[SerializedIndexEntry]]
Content: TypeAlias = dict[bytes, tuple[Staged, ...]]


def parse(data: bytes | None, form: ObjectFormat) -> Index:
    entries: Index = {}
    if data is None:
        return entries
    with parsing("the index"):
        version, count = indexfile.read_index_header(file := io.BytesIO(data))
        if count > MAX_ENTRIES:
            raise Unreadable(f"the index has more than {MAX_ENTRIES:,} entries")
        name, room = b"", _MAX_NAMES
        for _ in range(count):
            (flags,) = struct.unpack_from(">H", data, file.tell() + 40 + form.oid_length)
            length = flags & indexfile.FLAG_NAMEMASK
            if version == 4 and data.find(b"\0", file.tell() + 45 + form.oid_length) < 0:
                raise ValueError("a name without an end")
            entry = indexfile.read_cache_entry(file, version, name, form)
            name, room = entry.name, room - length
            # dulwich cuts a very long name short, and misreads some in version 4.
            if len(name) != length or length == indexfile.FLAG_NAMEMASK or room < 0:
                raise Unreadable("the index has paths that are too long")
            entries.setdefault(name, []).append(entry)
        while file.tell() < len(data) - form.oid_length:
            signature, size = struct.unpack(">4sI", file.read(8))
            if not signature[:1].isupper():  # git's sign for an extension that must be understood
                raise Unreadable("the index is split or sparse")
            file.seek(size, os.SEEK_CUR)
        if file.tell() != len(data) - form.oid_length:
            raise ValueError("no checksum")
    return entries


def content(entries: Index) -> Content:
    return {path: tuple(map(_staged, stages)) for path, stages in entries.items()}


def _staged(entry: SerializedIndexEntry) -> Staged:
    intent = bool(entry.extended_flags & indexfile.EXTENDED_FLAG_INTEND_TO_ADD)
    return Staged(entry.mode, entry.sha, entry.stage().value, intent)


def committed(entry: Entry | None) -> tuple[Staged, ...]:
    """What the index holds for a file that is as it was committed."""
    return (Staged(*entry),) if entry else ()


def is_refresh(before: bytes, after: bytes) -> bool:
    """Whether two indexes stage the same, as they do before and after `git status`."""
    for form in (SHA1, SHA256):
        try:
            return content(parse(before, form)) == content(parse(after, form))
        except Unreadable:
            continue
    return False


def check(path: bytes, stages: tuple[Staged, ...]) -> None:
    """git trusts its index, and would check out a path into `.git` or out of the tree."""
    names = {name.lower() for name in path.split(b"/")}
    numbers = [staged.stage for staged in stages]
    if (
        b"\0" in path
        or names & {b"", b".", b"..", b".git", b"git~1"}
        or any(staged.mode not in _MODES for staged in stages)
        or (numbers != [0] and (0 in numbers or numbers != sorted(set(numbers))))
    ):
        raise Unreadable(f"the index has a bad entry for {os.fsdecode(path):.200}")


def clashes(paths: set[bytes]) -> Iterable[tuple[bytes, bytes]]:
    """Each path that is staged as a file, with one that needs it to be a folder."""
    for path in paths:
        folder = path
        while folder := folder.rpartition(b"/")[0]:
            if folder in paths:
                yield folder, path


def merged(host: Index, taken: Content, form: ObjectFormat) -> bytes:
    """The host's index with some paths replaced. Without stat data, git reads those files again."""
    entries = dict(host)
    for path, stages in taken.items():
        entries[path] = [_entry(path, staged, host.get(path)) for staged in stages]
    rows = [entry for path in sorted(entries) for entry in entries[path]]
    indexfile.write_index(file := io.BytesIO(), rows, 2, object_format=form)
    return file.getvalue() + hashlib.new(form.name, file.getvalue()).digest()


def _entry(
    path: bytes, staged: Staged, host: list[SerializedIndexEntry] | None
) -> SerializedIndexEntry:
    flags = staged.stage << indexfile.FLAG_STAGESHIFT
    extended = indexfile.EXTENDED_FLAG_INTEND_TO_ADD if staged.intent else 0
    if host and not staged.stage:
        flags |= host[0].flags & indexfile.FLAG_VALID
        extended |= host[0].extended_flags & indexfile.EXTENDED_FLAG_SKIP_WORKTREE
    oid, never = ObjectID(staged.oid), (0, 0)
    return SerializedIndexEntry(
        path, never, never, 0, 0, staged.mode, 0, 0, 0, oid, flags, extended
    )
