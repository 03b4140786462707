"""inotify, to learn which folders have changed without an lstat of each."""

from __future__ import annotations

import ctypes
import os
from struct import unpack_from

from jail.kernel.libc import library

# IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE and IN_DELETE
_CHANGES = 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x1000000
IN_DONT_FOLLOW = 0x2000000
_HEADER_SIZE = 16


class Inotify:
    """Raises OSError when the user's quota of instances or of watches is used up."""

    def __init__(self) -> None:
        self._file = open(_checked(library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)), "rb", 0)
        self._folders: dict[int, str] = {}

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def watch(self, folder: str) -> None:
        mask = _CHANGES | IN_ONLYDIR | IN_DONT_FOLLOW
        watch = library.inotify_add_watch(self._file.fileno(), os.fsencode(folder), mask)
        self._folders[_checked(watch)] = folder

    def changed(self) -> set[str] | None:
        """The folders that have changed since the last call. None if the kernel lost count."""
        folders, overflowed = set(), False
        while events := self._file.read(1 << 16):
            at = 0
            while at < len(events):
                watch, mask, _, name_size = unpack_from("iIII", events, at)
                at += _HEADER_SIZE + name_size
                overflowed |= bool(mask & IN_Q_OVERFLOW)
                if watch in self._folders:
                    folders.add(self._folders[watch])
                    if mask & IN_IGNORED:
                        del self._folders[watch]
        return None if overflowed else folders


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
