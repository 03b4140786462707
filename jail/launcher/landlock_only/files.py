"""What the landlock runner's program may do to files: Landlock rules in the place of mounts."""

from __future__ import annotations

import errno
import os

from jail.kernel import landlock
from jail.launcher.steps import step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from jail.launcher.spec import Mount

# The rest of /proc would show the host's processes, mounts and sockets.
_OF_THE_MACHINE = "cpuinfo filesystems loadavg meminfo stat uptime version".split()
_OF_THE_PROGRAM = "auxv cmdline comm environ fd limits maps smaps stat statm status".split()
_RIGHTS = {"device": landlock.DEVICES, "folder": landlock.READ_DIR}


class Files:
    def __init__(self, version: int) -> None:
        self.ruleset = landlock.Ruleset(version, landlock.SCOPE_SIGNAL)
        self._writable: list[str] = []

    def add(self, mounts: Sequence[Mount]) -> None:
        """Grant each `source` where it is. A `folder` can only be listed."""
        for wanted in mounts:
            with step(f"open {wanted.source}", "stale"):
                fd = os.open(wanted.source, os.O_PATH | os.O_NOFOLLOW)
                status = os.fstat(fd)
                if wanted.identity not in (None, (status.st_dev, status.st_ino)):
                    raise OSError(errno.ESTALE, "")
            rights = landlock.WRITE if wanted.writable else _RIGHTS.get(wanted.kind, landlock.READ)
            with step("add a Landlock rule"):
                self.ruleset.allow(fd, rights)
            if wanted.writable:
                self._writable.append(_path_of(fd))
            os.close(fd)

    def show_process(self, pid: int) -> None:
        for name in (*_OF_THE_MACHINE, *(f"{pid}/{name}" for name in _OF_THE_PROGRAM)):
            try:
                # Left open: /proc makes new inodes for entries that it has dropped from its cache.
                self.ruleset.allow(os.open(f"/proc/{name}", os.O_PATH), landlock.READ)
            except (FileNotFoundError, PermissionError):
                continue

    def may_change(self, fd: int) -> bool:
        """Landlock lets nothing be moved or linked into these places, so the answer stays true."""
        path = _path_of(fd) + "/"
        return any(path.startswith(place + "/") for place in self._writable)


def _path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")
