"""Owners, ACLs and other extended attributes of the files that an apply writes."""

from __future__ import annotations

import errno
import os
import stat
import struct

from jail.workspace.files.cursor import OUT_OF_REACH, Cursor
from jail.workspace.files.tree import Edit

_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"
_ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, id; after a version of 4 bytes
_USER_OBJ, _GROUP_OBJ, _MASK, _OTHER = 0x01, 0x04, 0x10, 0x20
# These sign the old content or give it privileges, so the new content must not inherit them.
_TIED_TO_CONTENT = ("security.capability", "security.ima", "security.evm")
_UNREADABLE = OUT_OF_REACH | {errno.ENODATA, errno.EOPNOTSUPP}
_REFUSED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)
# The mode that a program probably asked for, by the mode that a usual umask left.
_BEFORE_UMASK = {0o644: 0o666, 0o664: 0o666, 0o755: 0o777, 0o775: 0o777}


def read(host: Cursor, name: str) -> dict[str, bytes | None]:
    """The extended attributes of an entry, with None for a value that the caller may not read."""
    path = f"/proc/self/fd/{host.fd}/{name}"
    try:
        keys = os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        return {}
    return {key: _value(path, key) for key in sorted(keys) if key not in _TIED_TO_CONTENT}


def _value(path: str, key: str) -> bytes | None:
    try:
        return os.getxattr(path, key, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        return None


def inherited_mode(host: Cursor, mode: int) -> int:
    """The mode for a new entry in the current folder, where a default ACL replaces the umask."""
    asked = _BEFORE_UMASK.get(mode & 0o777)
    if not asked or stat.S_ISLNK(mode):
        return mode
    try:
        acl = os.getxattr(host.fd, _DEFAULT_ACL)
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        return mode
    given: dict[int, int] = {tag: bits for tag, bits, _ in _ACL_ENTRY.iter_unpack(acl[4:])}
    allowed = given[_USER_OBJ] << 6 | given.get(_MASK, given[_GROUP_OBJ]) << 3 | given[_OTHER]
    return mode & ~0o777 | asked & allowed


def needs_chmod(edit: Edit, status: os.stat_result | None) -> bool:
    """Whether the jail changed the permissions, and the host's entry does not have them yet."""
    if not (edit.before and edit.after and status):
        return False
    wanted = edit.after.mode & 0o777
    return wanted != edit.before.mode & 0o777 and wanted != status.st_mode & 0o777


def carry_over(host: Cursor, name: str, was: os.stat_result, new: str, fd: int) -> list[str]:
    """Give the file `new`, open as `fd`, what `name` has. Returns what it could not be given.

    The caller sets the mode afterwards, which leaves an ACL's named entries as they are.
    """
    lost = []
    now = os.fstat(fd)
    os.fchmod(fd, 0o600)  # setting an attribute takes the right to write
    wanted, present = read(host, name), read(host, new)
    if _ACL in present and _ACL not in wanted:  # from the folder's default ACL
        os.removexattr(fd, _ACL)
    for key in sorted(wanted, key=_ACL.__eq__):  # the ACL goes last, as it may forbid writing
        value = wanted[key]
        try:
            if value is None:
                lost.append(f"attribute {key}")
            elif value != present.get(key):
                os.setxattr(fd, key, value)
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
            lost.append("ACL" if key == _ACL else f"attribute {key}")
    if was.st_gid != now.st_gid and not _chown(fd, -1, was.st_gid):
        lost.append("group")
    if was.st_uid != now.st_uid and not _chown(fd, was.st_uid, -1):
        lost.append("owner")
    return lost


def _chown(fd: int, user: int, group: int) -> bool:
    try:
        os.fchown(fd, user, group)
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        return False
    return True
