"""The watchdogs of containers, for hosts that give them no cgroup."""

from __future__ import annotations

import os

from jail.runners.cell import Cell, Outcome
from jail.runners.watchdog import Watchdog


class RuntimeWatchdog(Watchdog):
    """Made before the program starts. What has been used until then is not the program's."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        limits, files = self._setup, self._on_disk()
        self._setup = limits._replace(memory=0, cpus=None)  # with no room, it counts exactly
        self.look(lambda event: None)
        self._cpu_before, self._memory_before = self.cpu_time, max(self.peak_memory - files, 0)
        self._setup = limits._replace(
            memory=limits.memory and limits.memory + self._memory_before,
            cpu_time=limits.cpu_time and limits.cpu_time + self._cpu_before,
        )

    def discount(self, outcome: Outcome, reported: float) -> Outcome:
        """`reported` is CPU time that is known to be the program's."""
        return outcome._replace(
            cpu_time=max(self.cpu_time - self._cpu_before, reported),
            peak_memory=max(outcome.peak_memory - self._memory_before, 0) or outcome.peak_memory,
        )


class EngineWatchdog(Watchdog):
    """Under podman and docker, each private folder is a tmpfs of its own."""

    def __init__(self, cell: Cell, disks: list[int]) -> None:
        super().__init__(cell)
        self._disks = disks

    def _on_disk(self) -> int:
        disks = map(os.fstatvfs, self._disks)
        return sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
