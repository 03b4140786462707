"""Runs that have begun and not finished: one locked file each, reused from run to run.

The kernel drops the lock when the caller dies, so a slot that is filled and locked is a live run,
and one that is filled and unlocked is an interrupted run, whatever became of the pids. The next
run to take such a slot moves its receipt to the log first.

A slot is a state byte, a header line and a receipt line; what follows is left from earlier runs.
The state byte is written last, so that nobody reads half a record. Slots are never unlinked,
because a process about to lock one would be left holding a file that no reader can see.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys
import time

from jail.audit import folders, receipt_log
from jail.host.state import state_folder
from jail.kernel.descriptors import Descriptor, hold
from jail.record import Record

FOLDER = "live"
_FREE, _FILLED = b"0", b"1"  # a later layout would take the next digit
_STATES = (b"", b"\0", _FREE, _FILLED)
# A `struct flock` for the whole file: l_type comes first and all else is zero.
_WHOLE_FILE = fcntl.F_WRLCK.to_bytes(2, sys.byteorder).ljust(64, b"\0")


class Slot(Record):
    """`pid` meant the run's process in `place`, at `uptime` nanoseconds after boot."""

    id: str
    started: float
    pid: int | None
    uptime: int
    place: str
    line: bytes


# For each run that this process has begun and not finished: its slot's file, number and inode.
_held: dict[str, tuple[Descriptor, int, int]] = {}
_not_ours: list[Descriptor] = []  # kept from being collected, which would close them
_checked_root = ""
_place = ""


def place() -> str:
    """Names this boot and the namespaces within which a pid and a start time keep their meaning."""
    global _place
    if not _place:
        boot = folders.content("/proc/sys/kernel/random/boot_id").decode().strip()
        links = [f"/proc/self/ns/{kind}" for kind in ("pid", "time")]
        _place = ",".join([boot, *(os.readlink(link) for link in links if os.path.islink(link))])
    return _place


def claim(root: str, run_id: str) -> int:
    """Lock the first free slot of `root`, the current state folder, and return its descriptor."""
    ours = {number for _, number, _ in _held.copy().values()}
    number = 0
    while number in ours or (descriptor := _try_claim(root, number, run_id)) is None:
        number += 1
    return descriptor


def claimed_for(run_id: str) -> int | None:
    return held[0].fileno() if (held := _held.get(run_id)) else None


def fill(descriptor: int, run_id: str, started: float, pid: int | None, line: bytes) -> None:
    uptime = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    header = f" {run_id} {int(started)} {pid or 0} {uptime} {place()}"
    record = b"%b\n%b\n" % (header.encode(), line)
    if os.pwrite(descriptor, record, 1) < len(record):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.pwrite(descriptor, _FILLED, 0)


def clear(descriptor: int) -> None:
    os.pwrite(descriptor, _FREE, 0)  # truncating would cost more than all the other steps


def release(run_id: str) -> None:
    if held := _held.pop(run_id, None):
        held[0].close()


def paths(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in folders.names(folder) if name.isdecimal()]


def try_lock(descriptor: int) -> bool:
    # Unlike a classic lock, this kind excludes other threads and survives their closing the file.
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(descriptor: int) -> bool:
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    return int.from_bytes(answer[:2], sys.byteorder) != fcntl.F_UNLCK


def is_foreign(descriptor: int) -> bool:
    """Whether a later release filled this slot, which is then neither reused nor emptied."""
    return os.pread(descriptor, 1, 0) not in _STATES


def read(descriptor: int) -> Slot | None:
    """The run in a slot, or None if it is free or damaged."""
    if os.pread(descriptor, 1, 0) != _FILLED:
        return None
    try:
        header, line, _ = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n", 2)
        state, run_id, started, pid, uptime, where = header.decode().split(" ")
        slot = Slot(run_id, float(started), int(pid) or None, int(uptime), where, line)
    except ValueError:
        return None
    return slot if state.encode() == _FILLED else None


def _try_claim(root: str, number: int, run_id: str) -> int | None:
    file, inode = _open(root, number)
    try:
        _held[run_id] = (file, number, inode)
        if try_lock(descriptor := file.fileno()) and _vacate(root, descriptor):
            return descriptor
    except BaseException:
        release(run_id)
        raise
    release(run_id)
    return None


def _open(root: str, number: int) -> tuple[Descriptor, int]:
    global _checked_root
    if root == _checked_root:
        try:
            file = hold(os.open, f"{root}/{FOLDER}/{number}", os.O_RDWR)
        except FileNotFoundError:
            pass
        else:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid():
                return file, status.st_ino
            file.close()
    file = hold(os.open, f"{state_folder(FOLDER)}/{number}", os.O_RDWR | os.O_CREAT, 0o600)
    _checked_root = root
    return file, os.fstat(file.fileno()).st_ino


def _vacate(root: str, descriptor: int) -> bool:
    """Make a locked slot free, saving the receipt of the interrupted run in it, if there is one."""
    state = os.pread(descriptor, 1, 0)
    if state == _FILLED:
        slot = read(descriptor)
        # Its caller may have died between writing to the log and clearing the slot.
        if slot and not receipt_log.holds(f"{root}/{receipt_log.FOLDER}", slot.id, slot.started):
            receipt_log.append(root, slot.line)
        clear(descriptor)
    return state in _STATES


def _forget() -> None:
    """Close a forked child's copies of the locks, or a dead parent's runs would look live."""
    global _place
    _place = ""
    while _held:
        file, _, inode = _held.popitem()[1]
        _not_ours.append(file)
        try:
            # After a fork that Python did not see, the number may belong to another file by now.
            if os.fstat(file.fileno()).st_ino == inode:
                _not_ours.pop().close()
        except OSError:
            pass


os.register_at_fork(after_in_child=_forget)
