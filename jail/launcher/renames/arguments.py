"""Which folders a stopped rename needs rebuilt. The program can change the answer at any time."""

from __future__ import annotations

import os
import stat
from struct import pack

from jail.kernel import libc
from jail.launcher.renames.rebuild import RENAME_NOREPLACE, is_merged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from jail.kernel.seccomp import Notification

_PATH_MAX = 4096
_AT_FDCWD = 0xFFFFFF9C
_RENAME_EXCHANGE = 2
_RESOLVE_NO_MAGICLINKS = 2
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC
# These name the files of whichever process looks them up. Each leads to the second, in /proc/PID.
_OWN_FILES = ((b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/"))


class Arguments:
    """Raises OSError for a path that leads nowhere. `close` closes the folders that it returned."""

    def __init__(self, call: Notification, name: str, *, is_confined: bool) -> None:
        """`is_confined` says that this process has only the program's rights."""
        self._pid, self._is_confined = call.pid, is_confined
        args = call.args
        self._ends = (
            [(_AT_FDCWD, args[0]), (_AT_FDCWD, args[1])]
            if name == "rename"
            else [(args[0] & 0xFFFFFFFF, args[1]), (args[2] & 0xFFFFFFFF, args[3])]
        )
        self._flags = args[4] & 0xFFFFFFFF if name == "renameat2" else 0
        self._opened: list[int] = []

    def to_rebuild(self, overlays: Container[int]) -> list[tuple[int, bytes]]:
        """Each folder as its parent and its name. `overlays` are the jail's, by device number."""
        exchanges = self._flags == _RENAME_EXCHANGE
        old, source = self._look_up(*self._ends[0])
        if not source or not (exchanges or stat.S_ISDIR(source.st_mode)):
            return []  # nearly every rename ends here
        new, target = self._look_up(*self._ends[1])
        device = os.fstat(old[0]).st_dev
        if device not in overlays or device != os.fstat(new[0]).st_dev:
            return []
        if target and os.path.samestat(source, target):
            return []
        if exchanges:
            moved = [(old, source), (new, target)] if target else []
        elif target:
            moved = [(old, source)] if stat.S_ISDIR(target.st_mode) and not self._flags else []
        else:
            moved = [(old, source)] if self._flags in (0, RENAME_NOREPLACE) else []
        return [end for end, status in moved if self._is_merged(*end, status, device)]

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def _is_merged(self, parent: int, name: bytes, status: os.stat_result, device: int) -> bool:
        if not stat.S_ISDIR(status.st_mode) or name in (b".", b".."):
            return False
        folder = self._open(name, _FOLDER | os.O_NOFOLLOW, parent)
        return os.fstat(folder).st_dev == device and is_merged(folder)

    def _look_up(self, at: int, address: int) -> tuple[tuple[int, bytes], os.stat_result | None]:
        # The strict profile denies process_vm_readv, and init may be under that profile.
        memory = self._open(b"/proc/%d/mem" % self._pid, os.O_RDONLY)
        path = os.pread(memory, _PATH_MAX, address & (1 << 62) - 1).partition(b"\0")[0]
        start = b"cwd" if at == _AT_FDCWD else b"fd/%d" % at
        if path.startswith(b"/"):
            start, path = self._start_of(path)
        above, _, name = path.rstrip(b"/").rpartition(b"/")
        parent = self._open(b"/proc/%d/%s" % (self._pid, start), _FOLDER)
        if above:
            parent = self._open_beneath(parent, above)
        try:
            return (parent, name), os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            return (parent, name), None

    def _start_of(self, path: bytes) -> tuple[bytes, bytes]:
        """The link in /proc/PID at which an absolute path starts, and the rest of the path."""
        for prefix, folder in (*_OWN_FILES, (b"/proc/%d/" % self._pid, b"")):
            if path.startswith(prefix):
                link, _, rest = (folder + path[len(prefix) :]).partition(b"/")
                if link in (b"cwd", b"root"):
                    return link, rest
                number, _, rest = rest.partition(b"/")
                if link == b"fd" and number.isdigit():
                    return b"fd/" + number, rest
        return b"root", path.lstrip(b"/")

    def _open_beneath(self, start: int, path: bytes) -> int:
        if self._is_confined:  # and its filter may deny openat2
            return self._open(path, _FOLDER, start)
        # Through /proc/1/fd, a path would reach the descriptors that lead init back to the host.
        how = pack("QQQ", _FOLDER, 0, _RESOLVE_NO_MAGICLINKS)
        self._opened.append(libc.call("openat2", start, path, how, len(how)))
        return self._opened[-1]

    def _open(self, path: bytes, flags: int, at: int | None = None) -> int:
        self._opened.append(os.open(path, flags, dir_fd=at))
        return self._opened[-1]
