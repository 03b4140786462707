"""Storing the receipt of a run. Safe from many threads and processes, and after a fork.

`begin` and `finish` raise OSError when the state folder is unwritable or the disk is full. Nothing
is synced to disk, and no descriptor stays open between runs.
"""

from __future__ import annotations

import os

from jail.audit import receipt_log, slots
from jail.audit.encoding import to_line
from jail.host.state import state_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.receipt import Receipt


def new_id() -> str:
    """Random throughout, so that a short prefix tells runs apart."""
    return os.urandom(8).hex()


def begin(receipt: Receipt, pid: int | None) -> None:
    """Make the run live until `finish`, and leave `receipt` behind if this process dies first.

    `pid` is a process that exists now, whose descendants are the run and whose SIGKILL ends it.
    """
    line = to_line(receipt)
    _drop(receipt.id)
    slot = slots.claim(state_path(), receipt.id)
    try:
        slots.fill(slot, receipt.id, receipt.started, pid, line)
    except BaseException:
        slots.release(receipt.id)
        raise


def finish(receipt: Receipt) -> None:
    """Store the final receipt, once for each run, whether or not it was begun."""
    line = to_line(receipt)
    slot = slots.claimed_for(receipt.id)
    try:
        receipt_log.append(state_path(), line)
    except BaseException:
        if slot is not None:
            _leave(slot, receipt, line)
        raise
    _drop(receipt.id)


def abandon(run_id: str) -> None:
    """If the run is still live, leave it recorded as interrupted."""
    slots.release(run_id)


def _drop(run_id: str) -> None:
    if (slot := slots.claimed_for(run_id)) is not None:
        try:
            slots.clear(slot)
        finally:
            slots.release(run_id)


def _leave(slot: int, receipt: Receipt, line: bytes) -> None:
    """Put the final receipt in the slot, whose disk blocks exist even if the disk is full."""
    try:
        os.posix_fallocate(slot, 0, len(line) + 256)  # or else the first receipt stays whole
        slots.clear(slot)
        slots.fill(slot, receipt.id, receipt.started, None, line)
    finally:
        slots.release(receipt.id)
