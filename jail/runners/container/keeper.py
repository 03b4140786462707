"""The keeper: runs one podman or docker container, and removes all of it whatever the caller does.

It is run as a script, in a session of its own, and uses only the standard library. Its standard
input closes when the caller is done, and its standard output and error are the engine's log.
"""

from __future__ import annotations

import json
import os
import select
import signal
import stat
import subprocess
import sys
from contextlib import suppress

_GRACE = 5.0  # seconds for a container to end by itself, as it does when its socket closes
_PATIENCE = 60.0
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def keep(run: list[str], remove: list[str], stage: str, cgroups: list[str], caller: int) -> None:
    """`caller` is a pidfd."""
    child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        with subprocess.Popen(run, stdin=subprocess.DEVNULL) as engine:
            select.select([sys.stdin.fileno(), caller, child_ended], [], [])
            if not _ends_well(engine, _GRACE):
                _remove(remove)
                if not _ends_well(engine, _GRACE):  # perhaps it was still making the container
                    engine.kill()
                    _remove(remove)
    finally:
        for cgroup in cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                _remove_cgroup(folder)
        remove_tree(stage)


def remove_tree(path: str) -> None:
    """Folders are moved up to the top, so depth costs nothing. What fails is left to a sweep."""
    with suppress(OSError):
        top = os.open(path, _FOLDER)
        try:
            queue = ["."]
            while queue:
                with suppress(OSError):
                    queue += _empty(name := queue.pop(), top)
                    os.rmdir(name, dir_fd=top)
        finally:
            os.close(top)
        os.rmdir(path)


def _empty(name: str, top: int) -> list[str]:
    """Returns the names under which the folders in it now lie in `top`."""
    moved, folder = [], os.open(name, _FOLDER, dir_fd=top)
    try:
        for entry in os.listdir(folder):
            with suppress(OSError):
                if not stat.S_ISDIR(os.lstat(entry, dir_fd=folder).st_mode):
                    os.unlink(entry, dir_fd=folder)
                    continue
                try:  # an engine's mount point may be another user's, and then cannot be moved
                    os.rmdir(entry, dir_fd=folder)
                except OSError:
                    os.rename(entry, new := os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
                    moved.append(new)
    finally:
        os.close(folder)
    return moved


def _ends_well(engine: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        return engine.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        return False


def _remove(command: list[str]) -> None:
    quiet = subprocess.DEVNULL
    with suppress(subprocess.TimeoutExpired, OSError):  # the client must still be killed
        subprocess.run(
            command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_PATIENCE, check=False
        )


def _remove_cgroup(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        pass  # still in use, which leaves nothing worse than an empty cgroup


if __name__ == "__main__":
    task = json.loads(sys.stdin.readline())
    os.environ.clear()  # what this Python needed in order to start is not for the engine
    os.environ.update(task.pop("env"))
    keep(**task)
