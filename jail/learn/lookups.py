"""Sorting the system calls of a run into the paths that it found and those that it missed."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass

from jail.receipt import SystemCall

MAX_PATHS = 200_000
MAX_TEXT = 32 << 20

_MISSES = (-errno.ENOENT, -errno.EACCES, -errno.EROFS)
_OPEN_FLAGS = {"open": 1, "openat": 2}  # the argument that holds them
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES = ("creat", "mkdir", "rename", "unlink", "rmdir", "truncate", "symlink")
_USES = ("open", "exec", "chdir")  # as opposed to asking about a path


@dataclass
class Miss:
    is_used: bool = False  # it was to be opened, run or entered, not only asked about
    is_run: bool = False
    is_written: bool = False
    is_changed_in_folder: bool = False  # made, renamed or removed, which takes a writable folder
    is_found_elsewhere: bool = False  # a search went on, and found that name in another folder


class Lookups:
    """Pass `add` as a call's `on_lookups`."""

    def __init__(self) -> None:
        self.misses: dict[str, Miss] = {}
        self.found: set[str] = set()
        self.opened: set[str] = set()
        self.unreachable: dict[str, None] = {}  # ADDRESS:PORT, in order
        self.is_full = False
        self._text = 0
        self._searches: dict[int, tuple[str, set[str]]] = {}  # by thread: a name, and its misses

    def add(self, calls: list[SystemCall]) -> bool:
        for call in calls:
            for path in call.paths:
                if path.startswith("/"):
                    self._add_path(call, path)
                elif call.result == -errno.ENETUNREACH and path not in self.unreachable:
                    self.unreachable[path] = None
        count = len(self.misses) + len(self.found) + len(self.unreachable)
        self.is_full = count >= MAX_PATHS or self._text >= MAX_TEXT
        return not self.is_full

    def add_program(self, path: str) -> None:
        """A program that could not start. No call is reported then."""
        self.misses[path] = Miss(is_used=True, is_run=True)

    def _add_path(self, call: SystemCall, path: str) -> None:
        if path not in self.misses and path not in self.found:
            self._text += len(path)
        name = os.path.basename(path)
        sought, tried = self._searches.pop(call.thread, ("", set()))
        if sought != name:
            tried = set()
        if call.result in _MISSES:
            miss = self.misses.setdefault(path, Miss())
            changes = call.name.startswith(_CHANGES)
            flags = call.args[_OPEN_FLAGS[call.name]] if call.name in _OPEN_FLAGS else 0
            miss.is_used |= call.name.startswith(_USES)
            miss.is_run |= call.name.startswith("exec")
            miss.is_written |= changes or bool(flags & _WRITES)
            miss.is_changed_in_folder |= changes and call.name not in ("creat", "truncate")
            tried.add(path)
            self._searches[call.thread] = name, tried
        elif call.result is not None and call.result >= 0:
            self.found.add(path)
            if call.name.startswith("open"):
                self.opened.add(path)
            for earlier in tried - {path}:
                self.misses[earlier].is_found_elsewhere = True
