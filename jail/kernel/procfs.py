"""The processes below a subreaper, found and signalled without a PID namespace."""

from __future__ import annotations

import _signal
import os
import time

from jail.kernel import handles
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


class Task(Record):
    pid: int
    parent: int
    group: int
    threads: int
    born: int  # with the pid, this names one process for good


def look_up(pid: int) -> Task | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b") ")[2].split()
        return Task(pid, int(fields[1]), int(fields[2]), int(fields[17]), int(fields[19]))
    except (OSError, IndexError):
        return None


def descendants(root: int | None = None) -> list[Task]:
    """Of `root`, or of this process."""
    children: dict[int, list[Task]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if task := look_up(int(name)):
            children.setdefault(task.parent, []).append(task)
    found = children.pop(root or os.getpid(), [])
    for task in found:
        found += children.pop(task.pid, [])
    return found


def send(tasks: Iterable[Task], number: int) -> int:
    """Signal those that are still there, and no stranger that has since been given a pid."""
    reached = 0
    for task in tasks:
        try:
            pidfd = handles.pidfd_open(task.pid)
        except OSError:
            continue
        try:
            if (now := look_up(task.pid)) and now.born == task.born:
                handles.pidfd_send_signal(pidfd, number)
                reached += 1
        except ProcessLookupError:
            pass
        finally:
            os.close(pidfd)
    return reached


def kill_all(reap: Callable[[], bool]) -> None:
    """`reap` collects the dead and says whether a child is left. Each round reaches deeper.

    It rests only while nothing changes, or a program that keeps forking and exiting would always
    be a step ahead.
    """
    own_group = os.getpgrp()
    children: list[int] = []
    while reap():
        before, children = children, _children()
        for pid in children:  # not yet reaped, so the pid is still theirs
            os.kill(pid, _signal.SIGKILL)
            # A group's members are all of one session, and every session down here is the run's.
            if (group := os.getpgid(pid)) != own_group:
                try:
                    os.killpg(group, _signal.SIGKILL)
                except ProcessLookupError:
                    pass
        if children == before:
            time.sleep(0.0005)


def _children() -> list[int]:
    own = os.getpid()
    try:
        with open(f"/proc/self/task/{own}/children", "rb", buffering=0) as file:
            return [int(pid) for pid in reversed(file.read().split())]
    except FileNotFoundError:  # a kernel without CONFIG_PROC_CHILDREN
        return [task.pid for task in reversed(descendants()) if task.parent == own]
