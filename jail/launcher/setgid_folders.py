"""Changing the permissions of a set-gid folder, where the filter denies every set-id chmod.

`cp -a` and `chmod g+w` name the bit that the folder has already. Setting the folder's access ACL
has the same effect, and cannot set that bit on anything, so init does that for the program.
"""

from __future__ import annotations

import errno
import os
import stat
from struct import iter_unpack, pack

from jail.launcher.tracing.arguments import path_argument

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.kernel.seccomp import Notification

# fchmod, chmod, fchmodat and fchmodat2 by number, each with the argument that holds its path.
_X86_64: dict[int, int | None] = {91: None, 90: 0, 268: 1, 452: 1}
_CHMODS = _X86_64 if os.uname().machine == "x86_64" else {52: None, 53: 1, 452: 1}
_ACL = "system.posix_acl_access"
_VERSION, _NO_ID = 2, 0xFFFFFFFF
_USER_OBJ, _GROUP_OBJ, _MASK, _OTHER = 0x01, 0x04, 0x10, 0x20
_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


def serve_chmod(call: Notification) -> bool:
    """Whether the call was such a chmod, and has been carried out."""
    if call.number not in _CHMODS:
        return False
    index = _CHMODS[call.number]
    mode = call.args[(index or 0) + 1] & 0o7777
    if not mode & stat.S_ISGID:
        return False
    try:
        by_descriptor = f"/proc/{call.pid}/fd/{call.args[0] & 0xFFFFFFFF}"
        path = by_descriptor if index is None else path_argument(call, index)
        folder = _open_owned(call.pid, path)
        try:
            if (os.fstat(folder).st_mode ^ mode) & _SPECIAL_BITS:
                return False
            _set_permissions(f"/proc/self/fd/{folder}", mode)
        finally:
            os.close(folder)
    except (OSError, ValueError):
        return False
    return True


def _open_owned(pid: int, path: str) -> int:
    """The folder at `path`, if the program can reach it and owns it.

    init may have more rights than the program, and a symlink could lead to its descriptors. So
    `path` only yields a name, which is then followed from the program's root with no symlinks.
    """
    with open(f"/proc/{pid}/status", "rb") as file:
        uid = int(file.read().partition(b"\nUid:")[2].partition(b"\n")[0].rpartition(b"\t")[2])
    named = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        real, wanted = os.readlink(f"/proc/self/fd/{named}"), os.fstat(named)
    finally:
        os.close(named)
    folder = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        for name in real.split("/")[1:]:
            status = os.fstat(folder)
            if not status.st_mode & (stat.S_IXUSR if status.st_uid == uid else stat.S_IXOTH):
                raise OSError(errno.EACCES, "")
            below = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(folder)
            folder = below
        if wanted.st_uid != uid or not os.path.samestat(os.fstat(folder), wanted):
            raise OSError(errno.EPERM, "")
        return os.dup(folder)
    finally:
        os.close(folder)


def _set_permissions(path: str, mode: int) -> None:
    """Edit the ACL as chmod would. The kernel stores one of three entries as a plain mode."""
    try:
        entries = list(iter_unpack("<HHI", os.getxattr(path, _ACL)[4:]))
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        entries = [(tag, 0, _NO_ID) for tag in (_USER_OBJ, _GROUP_OBJ, _OTHER)]
    group = _MASK if any(tag == _MASK for tag, _, _ in entries) else _GROUP_OBJ
    bits = {_USER_OBJ: mode >> 6 & 7, group: mode >> 3 & 7, _OTHER: mode & 7}
    edited = (pack("<HHI", tag, bits.get(tag, old), who) for tag, old, who in entries)
    os.setxattr(path, _ACL, pack("<I", _VERSION) + b"".join(edited))
