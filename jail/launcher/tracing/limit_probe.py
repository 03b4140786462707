"""Noticing the limits that only make a system call fail, and that the kernel keeps no count of.

A tmpfs has no high-water mark, and neither have RLIMIT_NPROC and RLIMIT_FSIZE. A program can run
into one, ignore the error, tidy up and exit with 0. The supervisor only samples the disk. So
where the changes would be applied unasked, the seccomp filter also stops the calls
that could erase the evidence (`seccomp.compiler.PROBED`), and the probe looks first.

This guards against accidents and is no boundary: a hostile program needs no limit to spoil a file.
"""

from __future__ import annotations

import _signal
import errno
import fcntl
import os
import stat

from jail.launcher.meters import time_to_fill
from jail.launcher.tracing.arguments import path_argument

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from jail.kernel.seccomp import Notification
    from jail.launcher.spec import Setup

_LONGEST_REST, _REST_WHILE_HOLDING = 0.1, 0.005  # seconds
_MOST_HELD = 256  # descriptors
_SHELLS_SLOTS = 256  # bash keeps its script at descriptor 255
_O_TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY
_FREES_ROOM = 0x2A  # fallocate's PUNCH_HOLE, COLLAPSE_RANGE and INSERT_RANGE

_OPEN_FLAGS = {"open": 1, "openat": 2}  # the argument that holds them
_PATH_FIRST = ("open", "creat", "unlink", "truncate", "rename", "link", "chmod")
_PATH_SECOND = (
    *("openat", "unlinkat", "renameat", "renameat2", "linkat"),
    *("fchmodat", "fchmodat2", "utimensat"),
)
_TASK_CALLS = ("exit", "exit_group", "wait4", "waitid")


class LimitProbe:
    """Watches one job. `met` is told the name of each limit that the job meets, once."""

    def __init__(
        self,
        setup: Setup,
        rlimits: dict[str, int | None],
        disks: list[int],
        count_tasks: Callable[[], int],
        met: Callable[[str], None],
    ) -> None:
        """`disks` are folders on the jail's filesystems, the workspace's layer among them."""
        self._setup, self._disks, self._count_tasks, self._tell = setup, disks, count_tasks, met
        self._rlimits = rlimits
        self._fsize, self._nproc = rlimits.get("fsize"), rlimits.get("nproc")
        self._met: set[str] = set()
        self._held: list[int] = []
        self._was_called = False
        self._room = self._first_room = self._least_room = 1 << 62
        self.look()
        self._first_room = self._room

    def rest(self) -> float:
        """Seconds until the next `look`: less than the disk needs to fill."""
        if self._held:
            return _REST_WHILE_HOLDING
        if "disk" in self._met:
            return _LONGEST_REST
        return min(time_to_fill(self._room), _LONGEST_REST)

    def look(self) -> None:
        if self._setup.disk:
            disks = [os.fstatvfs(fd) for fd in self._disks]
            self._room = min(disk.f_bavail * disk.f_frsize for disk in disks)
            self._least_room = min(self._least_room, self._room)
            if not self._room or any(disk.f_files and not disk.f_favail for disk in disks):
                self._note("disk")
        for fd in self._held[:]:
            if not _is_open_elsewhere(fd):
                self._release(fd)

    def finish(self) -> None:
        """Follows the job's last `look`."""
        while self._held:
            self._release(self._held[-1])
        # gVisor stops no calls for us, nor does a filter without a listener. Samples can miss the
        # moment when the disk was full, so there a run that came near it counts as having met it.
        if self._setup.disk and not self._was_called:
            if self._least_room < self._first_room // 2:
                self._note("disk")

    def before_call(self, name: str, call: Notification) -> int | None:
        """The errno to fail the call with, or None to let it run."""
        self._was_called = True
        self.look()
        flags = call.args[_OPEN_FLAGS[name]] if name in _OPEN_FLAGS else 0
        if flags & _O_TMPFILE:
            # Such a file cannot be held. As on NFS, libraries then create one and unlink it.
            return errno.EOPNOTSUPP
        try:
            if name in _TASK_CALLS:
                if self._nproc and self._count_tasks() >= self._nproc:
                    self._note("processes")
                if name == "exit_group":
                    self._before_exit(call.pid, has_failed=bool(call.args[0] & 0xFF))
            elif name in ("fallocate", "ftruncate"):
                self._before_resizing(name, call)
            elif name in _PATH_FIRST or name in _PATH_SECOND:
                self._before_changing(name, call, flags)
        except OSError:
            pass  # there is no such file, or the process has gone
        return None

    def _before_exit(self, pid: int, *, has_failed: bool) -> None:
        """A refused allocation leaves no trace, so under such a limit any failure is suspect."""
        for name in ("as", "data"):
            if has_failed and self._rlimits.get(name):
                self._note(name)
        if most := self._rlimits.get("nofile"):
            with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
                # The descriptor table doubles as it fills, and never shrinks.
                slots = int(file.read().partition(b"\nFDSize:")[2].split()[0])
            if slots >= most and (has_failed or slots > _SHELLS_SLOTS):
                self._note("nofile")

    def _before_resizing(self, name: str, call: Notification) -> None:
        """A request for too much fails as a whole, and leaves no trace."""
        path = f"/proc/{call.pid}/fd/{call.args[0] & 0xFFFFFFFF}"
        status, size = os.stat(path), call.args[1]
        if name == "fallocate":
            if call.args[1] & _FREES_ROOM:
                return
            size = call.args[2] + call.args[3]
            if call.args[3] - status.st_blocks * 512 > self._room and self._is_ours(path):
                self._note("disk")
        if self._fsize and (status.st_size == self._fsize or size > self._fsize):
            self._note("fsize")

    def _before_changing(self, name: str, call: Notification, flags: int) -> None:
        removes = name.startswith("unlink")
        path = path_argument(call, int(name in _PATH_SECOND))
        follows = not removes and not name.startswith("rename")
        fd = os.open(path, os.O_PATH | (0 if follows else os.O_NOFOLLOW))
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                return
            keeps_data = not (removes or flags & os.O_TRUNC or name in ("creat", "truncate"))
            if self._fsize and status.st_size >= self._fsize:
                if status.st_size == self._fsize or (flags & os.O_APPEND and keeps_data):
                    self._note("fsize")
            if removes:
                self._hold(f"/proc/self/fd/{fd}")
            elif keeps_data and status.st_blocks * 512 > self._room and self._needs_copy_up(fd):
                self._note("disk")  # the overlay will delete its half copy within this call
        finally:
            os.close(fd)

    def _hold(self, path: str) -> None:
        """Keep an open file that loses its name, or its last `close` would free the room unseen.

        `close` itself must not be stopped. A signal can turn a stopped call into EINTR, and a shell
        that fails to close a pipe waits for ever.
        """
        if len(self._held) < _MOST_HELD and self._is_ours(path):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if _is_open_elsewhere(fd):
                self._held.append(fd)
            else:
                os.close(fd)

    def _release(self, fd: int) -> None:
        if self._fsize and os.fstat(fd).st_size == self._fsize:
            self._note("fsize")
        self._held.remove(fd)
        os.close(fd)

    def _is_ours(self, path: str) -> bool:
        """An overlay has a device number of its own, but gives the size of its upper layer."""
        return os.statvfs(path).f_blocks == os.fstatvfs(self._disks[0]).f_blocks

    def _needs_copy_up(self, fd: int) -> bool:
        path, status = f"/proc/self/fd/{fd}", os.fstat(fd)
        if not self._is_ours(path) or any(os.fstat(d).st_dev == status.st_dev for d in self._disks):
            return False
        names = os.readlink(path).split("/")
        for start in range(1, len(names)):  # one of these is its path within the workspace
            try:
                upper = os.stat("/".join(names[start:]), dir_fd=self._disks[0])
            except OSError:
                continue
            if upper.st_ctime_ns == status.st_ctime_ns or upper.st_size == status.st_size:
                return False
        return True

    def _note(self, limit: str) -> None:
        if limit == "fsize" and self._fsize == self._setup.disk:
            limit = "disk"  # the landlock runner enforces the one by the other
        if limit not in self._met:
            self._met.add(limit)
            self._tell(limit)


def _is_open_elsewhere(fd: int) -> bool:
    """The kernel grants a write lease only to a file's sole opener. A mapping counts as one."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, _signal.SIGWINCH)  # SIGIO, the default, would end us
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False
