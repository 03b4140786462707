"""Runs in progress: what they use, and ending one."""

from __future__ import annotations

import os
import select
import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import psutil

from jail import errors
from jail.audit import folders, reader, slots
from jail.audit.decoding import Unreadable, from_line
from jail.audit.slots import Slot
from jail.kernel import handles
from jail.receipt import Receipt

_KILL_WAIT_MS = 5000


@dataclass(frozen=True)
class LiveRun:
    """All but `receipt` is None for a run whose processes cannot be seen from here."""

    receipt: Receipt
    pid: int | None = None
    processes: int | None = None
    cpu_time: float | None = None
    memory: int | None = None


def live_runs(warn: reader.Warn = lambda _message: None) -> list[LiveRun]:
    """Oldest first."""
    running = [slot for slot, live in reader.filled_slots(warn) if live]
    children = _children() if running else {}
    found = []
    for slot in running:
        try:
            receipt = from_line(slot.line)
        except Unreadable as error:
            warn(f"skipped a record that {error}")
            continue
        if slot.pid and _is_visible(slot) and _is_original(slot):
            found.append(_measure(receipt, slot.pid, children))
        else:
            found.append(LiveRun(receipt))
    return sorted(found, key=lambda run: run.receipt.started)


def kill(prefix: str) -> Receipt:
    """End the live run whose id starts with `prefix`, and return its receipt so far."""
    receipt, _ = reader.lookup(prefix)
    failure = f"cannot kill run {receipt.id[: reader.SHORT_ID]}"
    ended = errors.JailError(f"{failure}: it has already ended; `pyjail ps` lists the live runs")
    slot = next((s for s, live in reader.filled_slots() if live and s.id == receipt.id), None)
    if slot is None:
        raise ended
    if not slot.pid:
        raise errors.UnavailableError(
            f"{failure}: it has no process of its own on the host; stop the program that started it"
        )
    if not _is_visible(slot):
        raise errors.UnavailableError(
            f"{failure}: its pid belongs to another machine or namespace; "
            "run `pyjail kill` where the run was started"
        )
    try:
        _kill(slot, slot.pid)
    except ProcessLookupError:
        raise ended from None
    except OSError as error:
        raise errors.UnavailableError(
            f"{failure}: {error.strerror}; stop the program that started it"
        ) from error
    return receipt


def _kill(slot: Slot, pid: int) -> None:
    # Take the handle first and check second, so that the pid cannot change hands in between.
    handle = handles.pidfd_open(pid)
    try:
        if not _is_original(slot):
            raise ProcessLookupError
        handles.pidfd_send_signal(handle, signal.SIGKILL)
        waiter = select.poll()
        waiter.register(handle, select.POLLIN)
        waiter.poll(_KILL_WAIT_MS)
    finally:
        os.close(handle)


def _is_visible(slot: Slot) -> bool:
    """Whether the slot's pid means here, and in this /proc, what it meant to the caller."""
    status = folders.content("/proc/self/status")
    # A /proc that belongs to an outer namespace lists more than one pid on this line.
    own_proc = b"\nNSpid:\t%d\n" % os.getpid() in status
    return own_proc and slot.place == slots.place()


def _is_original(slot: Slot) -> bool:
    """Whether the pid is still the run's. A later owner would have started after the run did."""
    try:
        fields = folders.content(f"/proc/{slot.pid}/stat").rpartition(b")")[2].split()
    except ProcessLookupError:
        return False
    # psutil gives the start by the wall clock, which can be set; this one counts from boot.
    return bool(fields) and int(fields[19]) <= slot.uptime * os.sysconf("SC_CLK_TCK") // 10**9


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return children


def _measure(receipt: Receipt, root: int, children: dict[int, list[int]]) -> LiveRun:
    processes, cpu_time, memory = 0, 0.0, 0
    pending = [root]
    while pending:
        pid = pending.pop()
        pending += children.get(pid, [])
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            cpu_time += times.children_user + times.children_system
            if pid != root:  # which is pyjail's own, and counts only for those it has reaped
                memory += process.memory_info().rss
                cpu_time += times.user + times.system
                processes += 1
    return LiveRun(receipt, root, processes, round(cpu_time, 3), memory)
