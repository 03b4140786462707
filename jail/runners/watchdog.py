"""Limits where there is no cgroup: add up the jail's processes, twenty times a second."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from jail.receipt import Event

if TYPE_CHECKING:
    from jail.runners.jailed_process import JailConnection

_MAX_DEBT = 5.0  # seconds of CPU beyond `cpus`: only a program that undoes its pauses gets there


class Watchdog:
    def __init__(self, jail: JailConnection) -> None:
        self._jail, self._setup, self._watched = (
            jail,
            jail.enforcement.setup,
            jail.enforcement.watched,
        )
        self.cpu_time = 0.0
        self.peak_memory = 0
        self._debt = 0.0
        self._paused = self._was_full = False
        self._last_look = time.monotonic()

    def look(self, emit: Callable[[Event], None]) -> str:
        """The limit that must end the run, if there is one."""
        try:
            root = psutil.Process(self._jail.root_pid)
            processes, times = root.children(recursive=True), root.cpu_times()
        except psutil.Error:
            return ""
        cpu, threads, resident = times.children_user + times.children_system, 0, 0
        for process in processes:
            try:
                with process.oneshot():
                    cpu += sum(process.cpu_times()[:4])
                    threads += process.num_threads()
                    resident += process.memory_info().rss
            except psutil.Error:
                continue
        used, self.cpu_time = max(cpu - self.cpu_time, 0), max(cpu, self.cpu_time)

        setup = self._setup
        if (
            "processes" in self._watched
            and threads >= (setup.processes or 0)
            and not self._was_full
        ):
            self._was_full = True
            emit(Event(time.time(), "limit", "processes", False))
        if "memory" in self._watched and self._is_over_memory(processes, resident):
            return "memory"
        if "cpu_time" in self._watched and self.cpu_time >= (setup.cpu_time or 0):
            return "cpu_time"
        return self._throttle(used, setup.cpus) if setup.cpus and "cpus" in self._watched else ""

    def _is_over_memory(self, processes: list[psutil.Process], resident: int) -> bool:
        limit = self._setup.memory or 0
        files = self._on_disk() + sum(_in_memory_files(processes).values())
        if resident + files > limit:  # the cheap sum counts shared pages many times over
            resident = sum(map(_own_share, processes))
        self.peak_memory = max(self.peak_memory, resident + files)
        return resident + files > limit

    def _on_disk(self) -> int:
        disk = os.fstatvfs(self._jail.layer)
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def _throttle(self, used: float, cpus: float) -> str:
        now = time.monotonic()
        self._debt = max(self._debt + used - (now - self._last_look) * cpus, 0)
        self._last_look = now
        if self._debt > 0 or self._paused:
            self._paused = self._debt > 0
            self._jail.signal_all(signal.SIGSTOP if self._paused else signal.SIGCONT)
        return "cpu_time" if self._debt > _MAX_DEBT * max(os.cpu_count() or 1, 1) else ""


def _own_share(process: psutil.Process) -> int:
    """Memory that cannot be dropped, with shared pages divided among their users."""
    try:
        with open(f"/proc/{process.pid}/smaps_rollup") as file:
            rows = [line.split() for line in file]
        return sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:")) * 1024
    except PermissionError:
        try:
            return int(process.memory_info().rss)
        except psutil.Error:
            return 0
    except OSError:
        return 0


def _in_memory_files(processes: list[psutil.Process]) -> dict[int, int]:
    """A memfd that is written and never mapped shows in no process's memory."""
    sizes = {}
    for process in processes:
        folder = f"/proc/{process.pid}/fd"
        try:
            for name in os.listdir(folder):
                if os.readlink(f"{folder}/{name}").startswith("/memfd:"):
                    status = os.stat(f"{folder}/{name}")
                    sizes[status.st_ino] = status.st_blocks * 512
        except OSError:
            continue
    return sizes
