"""Whether a host file is open for writing. If it were replaced, the later writes would be lost."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import signal
import stat

from jail.workspace.files.cursor import Cursor

# These refuse leases that their server has not granted, or show an owner that the mount made up.
_NO_LEASES = ("nfs", "cifs", "smb", "9p", "fuse", "virtiofs", "vboxsf", "vfat", "exfat", "ntfs")


class Writers:
    """What it has to read from /proc is read once, so make a new one for each pass."""

    def has_writer(self, host: Cursor, name: str, status: os.stat_result) -> bool | None:
        """A writable mapping counts too. None if the caller has no way to tell."""
        if not stat.S_ISREG(status.st_mode):
            return False
        try:
            _try_lease(host, name)
        except OSError as error:
            refusal = error
        else:
            return False
        has_leases = not self._filesystems.get(status.st_dev, "").startswith(_NO_LEASES)
        if has_leases and isinstance(refusal, BlockingIOError):
            return True
        if (status.st_dev, status.st_ino) in self._written:
            return True
        # Only the owner gets a lease, and only root sees other users' processes.
        is_foreign = os.geteuid() not in (0, status.st_uid)
        return None if has_leases and is_foreign and status.st_mode & 0o222 else False

    @functools.cached_property
    def _filesystems(self) -> dict[int, str]:
        types = {}
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
            for fields in map(bytes.split, mounts):
                device = os.makedev(*map(int, fields[2].split(b":")))
                types[device] = os.fsdecode(fields[fields.index(b"-") + 1])
        return types

    @functools.cached_property
    def _written(self) -> set[tuple[int, int]]:
        """The device and inode of each file that a process within sight can write."""
        found: set[tuple[int, int]] = set()
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        # The link's own mode tells how the file was opened.
                        if os.lstat(link := f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR:
                            status = os.stat(link)
                            found.add((status.st_dev, status.st_ino))
                with open(f"/proc/{pid}/maps", "rb") as maps:
                    for _, access, _, device, inode, *_ in map(bytes.split, maps):
                        if access[1::2] == b"ws":
                            major, minor = (int(part, 16) for part in device.split(b":"))
                            found.add((os.makedev(major, minor), int(inode)))
        return found


def _try_lease(host: Cursor, name: str) -> None:
    """The kernel grants a read lease only on a file that nobody has open for writing."""
    if (fd := host.open(name)) is None:
        raise PermissionError
    try:
        # Should someone open it in this instant, the usual SIGIO would kill the caller.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    finally:
        os.close(fd)
