"""Stopping the jail's processes while a folder is rebuilt, so that none sees it half done."""

from __future__ import annotations

import _signal
import os
import time

from jail.kernel import libc, procfs

_PATIENCE = 1.0  # seconds. A process that has not stopped by then is in a slow system call
_STOPPED = (b"T", b"Z", b"X")
_AT_REST = (*_STOPPED, b"t")  # a thread that waits for its tracer takes the signal afterwards


def pause(waiting: set[int]) -> list[int]:
    """Stop our descendants, and return their pids. The threads in `waiting` wait for us already.

    Parents stop first and continue last. Otherwise a shell would take its job for suspended.
    """
    stopped: list[int] = []
    seen: set[int] = set()
    deadline = time.monotonic() + _PATIENCE
    while found := [p.pid for p in procfs.descendants(os.getpid()) if p.pid not in seen]:
        for pid in found:
            seen.add(pid)
            if threads := _threads(pid, waiting, _STOPPED):
                stopped.append(pid)
                _stop(pid, threads)
                while _threads(pid, waiting, _AT_REST) and time.monotonic() < deadline:
                    time.sleep(0.0001)
        if time.monotonic() >= deadline:
            break
    return stopped


def resume(stopped: list[int]) -> None:
    for pid in reversed(stopped):
        procfs.kill(pid, _signal.SIGCONT)


def _stop(pid: int, threads: list[int]) -> None:
    """Sent to the process, the signal might go to the thread that waits, and stop no other."""
    for thread in threads:
        try:
            libc.call("tgkill", pid, thread, int(_signal.SIGSTOP))
        except OSError:
            continue  # it has ended


def _threads(pid: int, waiting: set[int], unless: tuple[bytes, ...]) -> list[int]:
    try:
        threads = set(map(int, os.listdir(f"/proc/{pid}/task"))) - waiting
    except OSError:
        return []
    return [thread for thread in threads if _state(pid, thread) not in unless]


def _state(pid: int, thread: int) -> bytes:
    try:
        return procfs.read(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1]
    except OSError:
        return b"X"
