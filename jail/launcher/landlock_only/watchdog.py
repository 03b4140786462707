"""The watchdog, with the two limits that a jail leaves to its tmpfs and its user namespace."""

from __future__ import annotations

import os
import time

from jail.launcher.watchdog import Watchdog, open_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.kernel.procfs import Process

_REST = (
    4  # times as long as measuring the disk took, so that a large tree cannot hog the supervisor
)


class LandlockWatchdog(Watchdog):
    """A receipt has no reason for these two: it shows a `limit` event and a kill."""

    _next_measure = 0.0

    def look(self, tree: list[Process]) -> tuple[dict[str, int], str]:
        watch, (met, exceeded) = self._watch, super().look(tree)
        # The rlimit does not bind root, and gives way as the user's other processes end.
        if "processes" in met and sum(found.threads for found in tree) > (watch.processes or 0):
            exceeded = exceeded or "signaled"
        if watch.disk and (start := time.monotonic()) >= self._next_measure:
            from jail.launcher.landlock_only.disk import holds

            private = os.readlink(f"/proc/self/fd/{self._meters.fds['private']}")
            deleted = [file for file in open_files(tree, f"{private}/") if not file.st_nlink]
            room = watch.disk - sum(file.st_blocks * 512 for file in deleted)
            if holds(self._meters.fds["private"], room):
                met["disk"], exceeded = 1, exceeded or "signaled"
            self._next_measure = time.monotonic() + (time.monotonic() - start) * _REST
        return met, exceeded

    def _on_disk(self) -> int:
        return 0  # the layer is on a filesystem of the host's, and is not memory
