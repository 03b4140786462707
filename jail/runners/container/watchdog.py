"""The watchdogs of containers, for hosts that give them no cgroup."""

from __future__ import annotations

import os

from jail.runners.jailed_process import JailedProcess, Outcome
from jail.runners.watchdog import Watchdog


class RuntimeWatchdog(Watchdog):
    """Made before the program starts. What has been used until then is not the program's."""

    def __init__(self, jailed: JailedProcess) -> None:
        super().__init__(jailed)
        limits, files = self._setup, self._on_disk()
        # With no room, it counts exactly. With plenty, it takes the cheap sum, which is larger.
        exact, self._peak_before = (max(self._peak(n) - files, 0) for n in (0, limits.memory))
        self._cpu_before = self.cpu_time
        self._setup = limits._replace(
            memory=limits.memory and limits.memory + exact,
            cpu_time=limits.cpu_time and limits.cpu_time + self._cpu_before,
        )

    def _peak(self, limit: int | None) -> int:
        self._setup, self.peak_memory = self._setup._replace(memory=limit, cpus=None), 0
        self.look(lambda event: None)
        return self.peak_memory

    def discount(self, outcome: Outcome, cpu_time: float, largest: int) -> Outcome:
        """`cpu_time` and `largest` are known to be the program's."""
        return outcome._replace(
            cpu_time=max(self.cpu_time - self._cpu_before, cpu_time),
            peak_memory=max(outcome.peak_memory - self._peak_before, largest),
        )


class EngineWatchdog(Watchdog):
    """Under podman and docker, each private folder is a tmpfs of its own."""

    def __init__(self, jailed: JailedProcess, disks: list[int]) -> None:
        super().__init__(jailed)
        self._disks = disks

    def _on_disk(self) -> int:
        disks = map(os.fstatvfs, self._disks)
        return sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
