"""Swapping one entry of the host's for another, while the host's programs may be writing to it.

A swap uses three names: the entry's own, `new` for staged content that is not in place, and `old`
for what was set aside. No rename overwrites an entry, and nothing is unlinked unless it is exactly
what was planned for or staged. Each step reads its progress from the names that exist, so it can be
taken again after a crash.
"""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import os
import stat
import zlib
from typing import TYPE_CHECKING

from jail.host.removal import remove_tree
from jail.workspace.apply import attributes, rename
from jail.workspace.files.cursor import Cursor, descend
from jail.workspace.files.tree import Edit
from jail.workspace.files.writers import Writers

if TYPE_CHECKING:
    from jail.workspace.files.cursor import Task

ANYTHING = "*"  # in place of a fingerprint: the user has given up whatever is there
_LONGEST_STEM = 200  # bytes of a name that leave room for a suffix


@dataclasses.dataclass(eq=False, slots=True)
class Swap:
    """Replace, add or delete one entry, with all that is beneath it."""

    name: str
    fingerprint: str  # of what is there now
    has_new: bool
    edit: Edit | None = None  # needed only for staging
    staged: str = ""  # the fingerprint of the new content, once all of it is staged


def fingerprint(host: Cursor, name: str, status: os.stat_result | None) -> str:
    """The stamps of an entry and of everything beneath it. Empty if there is no entry."""
    stamps = []

    def add(name: str, status: os.stat_result) -> Task:
        stamps.append(_stamp(host, name, status))
        if stat.S_ISDIR(status.st_mode):
            host.enter(name)
            yield from (add(*entry) for entry in host.listing())
            host.leave()

    if status:
        descend(add(name, status))
    return ",".join(stamps)


def _stamp(host: Cursor, name: str, status: os.stat_result) -> str:
    """Leaves out the change time and a folder's mode, since the apply itself changes both."""
    rights = 0
    if stat.S_ISREG(status.st_mode):
        described = status.st_mode, status.st_uid, status.st_gid, attributes.read(host, name)
        rights = zlib.crc32(ascii(described).encode())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {rights}"


def _matches(found: str, expected: str) -> bool:
    if expected in (found, ANYTHING):
        return True
    if not expected or " " in expected:
        return False
    # A journal in format 1 has only a hash of the stamps, without their last field.
    stamps = "".join(stamp.rpartition(" ")[0] + "," for stamp in found.split(","))
    return hashlib.sha256(stamps.encode()).hexdigest()[:32] == expected


class Swapper:
    """One swap, with `host` in its folder. `base` starts its temporary names."""

    def __init__(self, host: Cursor, swap: Swap, base: str, writers: Writers) -> None:
        self.host, self.swap = host, swap
        self.new, self.old = base + ".new", base + ".old"
        self._writers = writers

    @property
    def path(self) -> str:
        return self.host.path(self.swap.name)

    def has_writer(self, name: str) -> bool | None:
        """Whether anything at or beneath `name` is open for writing; None if that is unknown."""
        host, answers = self.host, set()

        def ask(name: str, status: os.stat_result) -> Task:
            answers.add(self._writers.has_writer(host, name, status))
            if stat.S_ISDIR(status.st_mode):
                host.enter(name)
                yield from (ask(*entry) for entry in host.listing())
                host.leave()

        if status := host.status(name):
            descend(ask(name, status))
        return True if True in answers else None if None in answers else False

    def swap_in(self) -> bool:
        """False if the host has put something else in the place."""
        host, swap = self.host, self.swap
        self._complete_exchange()
        set_aside = host.status(self.old) is not None
        if swap.has_new and not host.status(self.new):
            return set_aside or host.status(swap.name) is not None
        if swap.fingerprint and not set_aside:
            if not _matches(self._fingerprint(swap.name), swap.fingerprint):
                return False
            # With an exchange the name is never missing, so an append cannot start a new file.
            if swap.staged and self._exchange():
                self._rename(self.new, self.old)
                return True
            self._rename(swap.name, self.old)
        return not swap.has_new or self._move(self.new, swap.name)

    def old_is_untouched(self) -> bool:
        """False if a program that opened the entry before the swap has written to it since."""
        return not self.host.status(self.old) or self._is_untouched(self.old, self.swap.fingerprint)

    def swap_back(self) -> bool:
        """False if the host has written to the place since the swap, which therefore stays."""
        host, swap = self.host, self.swap
        self._complete_exchange()
        if swap.has_new and not host.status(self.new):
            if not host.status(swap.name):  # the host has deleted or moved the new content
                return not host.status(self.old)
            if not (self._is_untouched(swap.name, swap.staged) and self._take_out()):
                return False
        return not host.status(self.old) or self._move(self.old, swap.name)

    def _take_out(self) -> bool:
        """Move the new content back to `new`, unless the host writes to it in that instant."""
        name, staged = self.swap.name, self.swap.staged
        if self.host.status(self.old):
            self._rename(self.old, self.new)
            if self._exchange():
                if self._is_untouched(self.new, staged) or not self._exchange():
                    return True
                self._rename(self.new, self.old)
                return False
            self._rename(self.new, self.old)
        self._rename(name, self.new)
        return self._is_untouched(self.new, staged) or not self._move(self.new, name)

    def clean_up(self) -> list[str]:
        """Remove the temporary entries. Returns the paths given to those that the host wrote to."""
        host, swap, saved = self.host, self.swap, []
        # Without an exchange, the host can take the name between the two renames. Nothing has
        # replaced the old content then, so it must not go.
        displaced = host.status(self.new) is not None
        old = self.old, "" if displaced else swap.fingerprint
        for name, expected in old, (self.new, swap.staged or ANYTHING):
            if not (status := host.status(name)):
                continue
            host.make_writable()
            if expected == ANYTHING:
                remove_tree(name, dir_fd=host.fd)
                continue
            if " " not in expected and _matches(found := self._fingerprint(name), expected):
                expected = found
            descend(self._remove_known(name, status, set(expected.split(","))))
            if host.status(name):
                stem = os.fsdecode(os.fsencode(swap.name)[:_LONGEST_STEM])
                visible = stem + name
                saved.append(host.path(visible if self._move(name, visible) else name))
        return saved

    def _remove_known(self, name: str, status: os.stat_result, stamps: set[str]) -> Task:
        host = self.host
        if stat.S_ISDIR(status.st_mode):
            host.enter(name)
            host.make_writable()
            yield from (self._remove_known(*entry, stamps) for entry in host.listing())
            host.leave()
            remove_if_empty(host, name)
        elif not self._writers.has_writer(host, name, status):
            if (now := host.status(name)) and _stamp(host, name, now) in stamps:
                os.unlink(name, dir_fd=host.fd)

    def _complete_exchange(self) -> None:
        """After a crash just past an exchange, move the host's entry from `new` to `old`."""
        status = self.host.status(self.new) if self.swap.staged and self.swap.fingerprint else None
        if status and not self.swap.staged.startswith(f"{status.st_ino} "):
            self._move(self.new, self.old)

    def _is_untouched(self, name: str, expected: str) -> bool:
        # Writers are checked first, so that one which closes meanwhile shows in the fingerprint.
        return expected == ANYTHING or (
            not self.has_writer(name) and _matches(self._fingerprint(name), expected)
        )

    def _fingerprint(self, name: str) -> str:
        return fingerprint(self.host, name, self.host.status(name))

    def _exchange(self) -> bool:
        self.host.make_writable()
        return rename.exchange(self.host.fd, self.new, self.swap.name)

    def _move(self, source: str, target: str) -> bool:
        self.host.make_writable()
        return rename.move(self.host.fd, source, target)

    def _rename(self, source: str, target: str) -> None:
        """A plain rename, which is safe only because `target` is an unused temporary name."""
        self.host.make_writable()
        os.rename(source, target, src_dir_fd=self.host.fd, dst_dir_fd=self.host.fd)


def remove_if_empty(host: Cursor, name: str) -> None:
    """A folder stays if it still holds masked files, or files that the host has added."""
    if host.status(name):
        host.make_writable()
        try:
            os.rmdir(name, dir_fd=host.fd)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EBUSY, errno.ENOTDIR, errno.ENOENT):
                raise
