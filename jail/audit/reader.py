"""Finding and listing stored runs. Reading takes no lock and changes nothing."""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Callable, Iterator

from jail import errors
from jail.audit import folders, receipt_log, slots
from jail.audit.decoding import Unreadable, from_line, line_id
from jail.audit.encoding import id_mark
from jail.audit.query import Query
from jail.audit.slots import Slot
from jail.receipt import Receipt
from jail.text import printable

Warn = Callable[[str], None]

SHORT_ID = 8
_EVERY_RUN = Query()
_IDS_TO_NAME = 4
_SIGNATURE = 64  # enough of a segment to hold its first id


def _ignore(_message: str) -> None:
    pass


def runs(query: Query = _EVERY_RUN, warn: Warn = _ignore) -> Iterator[Receipt]:
    """Ended runs, the last to end first. `warn` hears of each record that had to be skipped."""
    # Slots come first: a receipt on its way from a slot to the log is then seen at least once.
    left = interrupted(warn)
    stored = (
        receipt
        for path in receipt_log.segments(folders.existing(receipt_log.FOLDER), query.since)
        for receipt in _receipts(_lines(folders.content(path), query)[::-1], query, warn)
        if receipt.id not in left
    )
    unstored = sorted(_receipts(list(left.values()), query, warn), key=_ended, reverse=True)
    return heapq.merge(stored, unstored, key=_ended, reverse=True)


def latest(
    predicate: Callable[[Receipt], bool] | None = None, query: Query = _EVERY_RUN
) -> Receipt | None:
    """The last run to end that passes both tests. `query` is much the faster of the two."""
    return next(filter(predicate, runs(query)), None)


def find(prefix: str) -> Receipt:
    """The one ended run whose id starts with `prefix`. Otherwise raises a JailError."""
    receipt, running = lookup(prefix)
    if running:
        short = receipt.id[:SHORT_ID]
        raise errors.ConflictError(
            f"run {short} is still running; wait for it, or end it with `pyjail kill {short}`"
        )
    return receipt


def lookup(prefix: str) -> tuple[Receipt, bool]:
    """Like `find`, for live runs too: the receipt so far, and whether the run is live."""
    prefix = prefix.lower()
    if not (prefix.isascii() and prefix.isalnum()):
        raise errors.JailError(
            f"'{printable(prefix[:40])}' is not the start of a run's id; `pyjail log` lists the ids"
        )
    unfinished = [(slot, live) for slot, live in filled_slots() if slot.id.startswith(prefix)]
    found = _search_log(prefix)
    for slot, live in unfinished:
        found.setdefault(slot.id, []).append((slot.line, live))
    run_id = _only(prefix, sorted(found))
    for line, live in found[run_id]:  # after a torn write, a whole copy may follow
        try:
            return from_line(line), live
        except Unreadable as error:
            problem = error
    raise errors.JailError(f"the record of run {run_id} {problem}")


def follow(
    query: Query = _EVERY_RUN, warn: Warn = _ignore, interval: float = 0.2
) -> Iterator[Receipt]:
    """Runs that end from the moment of this call, as they do. It never stops."""
    offsets: dict[bytes, int] = {}
    reported = set(interrupted())
    for signature, descriptor in _open_segments():
        offsets[signature] = _last_line_end(descriptor)

    def poll() -> Iterator[Receipt]:
        while True:
            lines = [line for line in _new_lines(offsets, query) if line_id(line) not in reported]
            left = {key: line for key, line in interrupted().items() if key not in reported}
            reported.update(left)
            yield from _receipts([*lines, *left.values()], query, warn)
            time.sleep(interval)

    return poll()


def filled_slots(warn: Warn = _ignore) -> Iterator[tuple[Slot, bool]]:
    """Each unfinished run, and whether its caller is alive."""
    for path, descriptor in _opened(slots.paths(folders.existing(slots.FOLDER))):
        slot = slots.read(descriptor)
        live = slots.is_locked(descriptor)
        # Otherwise the run ended meanwhile, and the lock's state says nothing about it.
        if slot and slot == slots.read(descriptor):
            yield slot, live
        elif slots.is_foreign(descriptor):
            warn(f"skipped {printable(path)}: it is newer than this pyjail; upgrade to read it")


def interrupted(warn: Warn = _ignore) -> dict[str, bytes]:
    """By id, the lines that dead callers left in slots and that are not in the log yet."""
    folder = folders.existing(receipt_log.FOLDER)
    return {
        slot.id: slot.line
        for slot, live in filled_slots(warn)
        if not live and not receipt_log.holds(folder, slot.id, slot.started)
    }


def _ended(receipt: Receipt) -> float:
    return receipt.started + receipt.duration


def _lines(data: bytes, query: Query) -> list[bytes]:
    if not query.may_match(data):
        return []
    # What follows the last newline is still being written.
    return [line for line in data.split(b"\n")[:-1] if line]


def _receipts(lines: list[bytes], query: Query, warn: Warn) -> Iterator[Receipt]:
    for line in filter(query.may_match_line, lines):
        try:
            receipt = from_line(line)
        except Unreadable as error:
            warn(f"skipped a record that {error}")
        else:
            if query.matches(receipt):
                yield receipt


def _search_log(prefix: str) -> dict[str, list[tuple[bytes, bool]]]:
    found: dict[str, list[tuple[bytes, bool]]] = {}
    mark = id_mark(prefix)
    for path in receipt_log.segments(folders.existing(receipt_log.FOLDER)):
        data = folders.content(path)
        for line in reversed(data.split(b"\n")) if mark in data else ():
            if (run_id := line_id(line)) and run_id.startswith(prefix):
                found.setdefault(run_id, []).append((line, False))
        if prefix in found or len(found) > _IDS_TO_NAME:
            break
    return found


def _only(prefix: str, ids: list[str]) -> str:
    if not ids:
        raise errors.JailError(
            f"no run's id starts with '{prefix[:40]}', or its record has expired; "
            "`pyjail log` lists the runs"
        )
    if len(ids) > 1:
        named = ", ".join(ids[:_IDS_TO_NAME]) + (", ..." if len(ids) > _IDS_TO_NAME else "")
        raise errors.JailError(
            f"several runs start with '{prefix}' ({printable(named)}); type more of the id"
        )
    return ids[0]


def _opened(paths: list[str]) -> Iterator[tuple[str, int]]:
    """Each file that still exists, open until the next is asked for."""
    for path in paths:
        try:
            file = open(path, "rb", buffering=0)
        except FileNotFoundError:
            continue
        with file:
            yield path, file.fileno()


def _open_segments() -> Iterator[tuple[bytes, int]]:
    """Oldest first, each under its first bytes: after expiry, names and inodes are used again."""
    for path, descriptor in _opened(
        receipt_log.segments(folders.existing(receipt_log.FOLDER))[::-1]
    ):
        yield os.fsencode(path) + os.pread(descriptor, _SIGNATURE, 0), descriptor


def _last_line_end(descriptor: int) -> int:
    size = os.fstat(descriptor).st_size
    if size and os.pread(descriptor, 1, size - 1) != b"\n":
        return os.pread(descriptor, size, 0).rfind(b"\n") + 1
    return size


def _new_lines(offsets: dict[bytes, int], query: Query) -> Iterator[bytes]:
    for signature, descriptor in _open_segments():
        offset = offsets.get(signature, 0)
        data = os.pread(descriptor, max(os.fstat(descriptor).st_size - offset, 0), offset)
        offsets[signature] = offset + data.rfind(b"\n") + 1
        yield from _lines(data, query)
