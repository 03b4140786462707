"""Deleting old records. Only their age and size decide which go."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from jail.audit import attachments, folders, reader, receipt_log, schedule, slots
from jail.host.removal import remove_tree

MAX_AGE = 30 * 24 * 3600
MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Expired:
    """How many receipts went, how many runs lost their attachments, and the bytes freed."""

    receipts: int
    attachments: int
    size: int


@dataclass(frozen=True, order=True)
class _Item:
    written: float
    path: str
    size: int


def expire(max_age: float | None = MAX_AGE, max_bytes: int | None = MAX_BYTES) -> Expired:
    """Delete what is older than `max_age` seconds, then the oldest until `max_bytes` are left.

    None lifts a limit. Live runs keep everything. Raises OSError if a file cannot be deleted.
    """
    segments = sorted(_items(receipt_log.segments(folders.existing(receipt_log.FOLDER))))
    schedule.restart()  # at once, so that other processes do not start the same sweep
    attached = sorted(_items(_attachment_folders()))
    cutoff = float("-inf") if max_age is None else time.time() - max_age
    room = float("inf") if max_bytes is None else max_bytes
    # Receipts and attachments each get half of the room, and whatever the other leaves unused.
    # A flood of output therefore cannot evict the receipts.
    receipts_size = _total([item for item in segments if item.written > cutoff])
    old_attached = _excess(attached, cutoff, max(room - receipts_size, room / 2))
    old_segments = _excess(segments, cutoff, room - _total(attached) + _total(old_attached))

    for item in old_attached:
        remove_tree(item.path)
    receipts = sum(_delete_segment(item.path) for item in old_segments)
    receipts += sum(
        _empty_slot(path, cutoff) for path in slots.paths(folders.existing(slots.FOLDER))
    )
    return Expired(receipts, len(old_attached), _total(old_attached + old_segments))


def _attachment_folders() -> list[str]:
    folder = folders.existing(attachments.FOLDER)
    paths = {name: f"{folder}/{name}" for name in folders.names(folder) if name.isalnum()}
    running = {slot.id for slot, live in reader.filled_slots() if live}
    return [path for name, path in paths.items() if name not in running and os.path.isdir(path)]


def _items(paths: list[str]) -> Iterator[_Item]:
    for path in paths:
        with suppress(FileNotFoundError):  # another sweep was quicker
            inside = [entry.stat() for entry in os.scandir(path)] if os.path.isdir(path) else []
            parts = [os.stat(path), *inside]
            # Blocks count too, since many small files take far more room than their lengths.
            size = sum(max(part.st_size, part.st_blocks * 512) for part in parts)
            yield _Item(max(part.st_mtime for part in parts), path, size)


def _total(items: list[_Item]) -> int:
    return sum(item.size for item in items)


def _excess(oldest_first: list[_Item], cutoff: float, room: float) -> list[_Item]:
    remaining = _total(oldest_first)
    for index, item in enumerate(oldest_first):
        if item.written > cutoff and remaining <= room:
            return oldest_first[:index]
        remaining -= item.size
    return oldest_first


def _delete_segment(path: str) -> int:
    count = folders.content(path).count(b"}\n")
    try:
        os.unlink(path)
    except FileNotFoundError:
        return 0
    return count


def _empty_slot(path: str, cutoff: float) -> bool:
    """Wipe what earlier runs left in a slot. True if an old interrupted run went with it."""
    with suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
        descriptor = file.fileno()
        # While this holds the lock on a filled slot, its run looks live; so look before locking.
        if _may_empty(descriptor, cutoff) and slots.try_lock(descriptor):
            if _may_empty(descriptor, cutoff):
                slot = slots.read(descriptor)
                file.truncate(0)
                return slot is not None
    return False


def _may_empty(descriptor: int, cutoff: float) -> bool:
    old = os.fstat(descriptor).st_mtime <= cutoff
    return not slots.is_foreign(descriptor) and (old or slots.read(descriptor) is None)
