"""The watchdog, with the two limits that a jail leaves to its tmpfs and its user namespace."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from jail.kernel import procfs
from jail.receipt import Event
from jail.runners.watchdog import Watchdog

if TYPE_CHECKING:
    from jail.runners.landlock.process import LandlockProcess

_REST = 4  # times as long as measuring the disk took, so that a large tree cannot hog the caller


class LandlockWatchdog(Watchdog):
    """A receipt has no reason for these two: it shows a `limit` event and a kill."""

    def __init__(self, jailed: LandlockProcess) -> None:
        super().__init__(jailed)
        self._jailed = jailed
        self._next_measure = 0.0

    def look(self, emit: Callable[[Event], None]) -> str:
        if exceeded := super().look(emit):
            return exceeded
        tree = procfs.descendants(self._jailed.root_pid)
        if "processes" in self._watched:
            # The rlimit does not bind root, and gives way as the user's other processes end.
            if sum(task.threads for task in tree) > (self._setup.processes or 0):
                if not self._was_full:
                    emit(Event(time.time(), "limit", "processes", False))
                return "signaled"
        if "disk" in self._watched and (start := time.monotonic()) >= self._next_measure:
            is_full = self._jailed.is_disk_full(emit, _in_deleted_files(tree, self._jailed.private))
            self._next_measure = time.monotonic() + (time.monotonic() - start) * _REST
            if is_full:
                return "signaled"
        return ""

    def _on_disk(self) -> int:
        return 0  # the layer is on a filesystem of the host's, and is not memory


def _in_deleted_files(tree: list[procfs.Task], private: str) -> int:
    sizes = {}
    for task in tree:
        folder = f"/proc/{task.pid}/fd"
        try:
            for name in os.listdir(folder):
                if os.readlink(f"{folder}/{name}").startswith(private):
                    status = os.stat(f"{folder}/{name}")
                    sizes[status.st_ino] = 0 if status.st_nlink else status.st_blocks * 512
        except OSError:
            continue
    return sum(sizes.values())
