"""Editing the stat data in git's index, in place, so that all else in it stays byte for byte.

dulwich would drop the extensions, and takes seconds over a large index. See gitformat-index(5).
"""

from __future__ import annotations

import hashlib
import struct

# ctime and mtime (each seconds, nanoseconds), device, inode, mode, uid, gid, size
FIELDS = struct.Struct(">10I")
_OWNER, _OWNER_AT = struct.Struct(">2I"), 28
_GITLINK = b"\0\0\xe0\0"  # the mode of a submodule
_EXTENDED = 0x40
_OVERFLOW_ID = 65534  # how a user namespace shows an id that it does not map
_MAX_NAME = 4096  # version 4 can spell a long name in a few bytes


class Index:
    """`entries` are each path with the offset of its FIELDS in `data`.

    There are none for an index that is split, sparse, damaged or of an unknown version.
    """

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        self.entries: list[tuple[bytes, int]] = []
        for self._hash in ("sha1", "sha256"):
            self._size = size = hashlib.new(self._hash, usedforsecurity=False).digest_size
            if data[-size:] in (bytes(size), self._checksum()):  # zeros with index.skipHash
                try:
                    self.entries = _entries(data, size)
                    return
                except (ValueError, IndexError, struct.error):
                    continue

    def to_bytes(self) -> bytes:
        self.data[-self._size :] = self._checksum()
        return bytes(self.data)

    def _checksum(self) -> bytes:
        return hashlib.new(self._hash, self.data[: -self._size], usedforsecurity=False).digest()


def with_owner(
    data: bytes, owner: tuple[int, int], shown: tuple[int, int]
) -> tuple[bytes, list[bytes]]:
    """The index for a jail that sees `owner` as `shown`, or b"". Also its submodules' paths."""
    index, submodules = Index(data), []
    mapped: dict[bytes, bytes] = {}
    for path, start in index.entries:
        at = start + _OWNER_AT
        if (ids := data[at : at + 8]) not in mapped:
            pairs = zip(_OWNER.unpack(ids), owner, shown, strict=True)
            mapped[ids] = _OWNER.pack(*(new if n == old else _OVERFLOW_ID for n, old, new in pairs))
        index.data[at : at + 8] = mapped[ids]
        if data[at - 4 : at] == _GITLINK:
            submodules.append(path)
    return index.to_bytes() if index.entries else b"", submodules


def _entries(data: bytes, id_size: int) -> list[tuple[bytes, int]]:
    magic, version, count = struct.unpack_from(">4sII", data)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("an unknown format")
    entries, at, path = [], 12, b""
    for _ in range(count):
        start, at = at, at + FIELDS.size + id_size
        at += 4 if data[at] & _EXTENDED else 2
        kept = b""
        if version == 4:  # the number of bytes to drop from the last path comes first
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped <= len(path):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            if dropped > len(path):
                raise ValueError("a bad path")
            kept, at = path[: len(path) - dropped], at + 1
        end = data.index(0, at, at + _MAX_NAME - len(kept))
        entries.append((path := kept + data[at:end], start))
        at = end + 1 if version == 4 else start + (end - start + 8 & ~7)
    while at < len(data) - id_size:
        signature, size = struct.unpack_from(">4sI", data, at)
        if not signature[:1].isupper():  # git's sign for an extension that must be understood
            raise ValueError("a split or sparse index")
        at += 8 + size
    if at != len(data) - id_size:
        raise ValueError("no checksum")
    return entries
