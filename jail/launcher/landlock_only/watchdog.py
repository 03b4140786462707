"""The watchdog, with the two limits that a jail leaves to its tmpfs and its user namespace."""

from __future__ import annotations

import os
import time

from jail.launcher.watchdog import OpenFiles, Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.kernel.procfs import Process
    from jail.launcher.meters import Meters
    from jail.launcher.spec import Watch

# A large tree must not hog the supervisor, which rests this many times as long as it measured.
_REST = 4


class LandlockWatchdog(Watchdog):
    """A receipt has no reason for these two: it shows a `limit` event and a kill."""

    def __init__(self, watch: Watch, meters: Meters) -> None:
        super().__init__(watch, meters)
        self._next_measure = 0.0
        self._private_files: OpenFiles | None = None

    def look(self, tree: list[Process]) -> tuple[dict[str, int], str]:
        watch, (met, exceeded) = self._watch, super().look(tree)
        # The rlimit does not bind root, and gives way as the user's other processes end.
        if "processes" in met and sum(found.threads for found in tree) > (watch.processes or 0):
            exceeded = exceeded or "signaled"
        if watch.disk and (start := time.monotonic()) >= self._next_measure:
            from jail.launcher.landlock_only.disk import holds

            private = os.readlink(f"/proc/self/fd/{self._meters.fds['private']}")
            self._private_files = self._private_files or OpenFiles(f"{private}/")
            deleted = [file for file in self._private_files.look(tree) if not file.st_nlink]
            room = watch.disk - sum(file.st_blocks * 512 for file in deleted)
            if holds(self._meters.fds["private"], room):
                met["disk"], exceeded = 1, exceeded or "signaled"
            self._next_measure = time.monotonic() + (time.monotonic() - start) * _REST
        return met, exceeded

    def _on_disk(self) -> int:
        return 0  # the layer is on a filesystem of the host's, and is not memory
