"""Renames that never overwrite, so that no check can be outdated by the time of the rename."""

from __future__ import annotations

import ctypes
import errno
import os
import stat

_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_NUMBER = {"x86_64": 316, "aarch64": 276}[os.uname().machine]
# Not `kernel.libc`, which keeps the interpreter lock: a rename can wait long for a disk.
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def renameat2(folder: int, source: str, target: str, flags: int) -> None:
    if _syscall(_NUMBER, folder, os.fsencode(source), folder, os.fsencode(target), flags) < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), source)


def exchange(folder: int, one: str, other: str) -> bool:
    """Swap two entries in one step. False if either is missing, or the filesystem cannot."""
    try:
        renameat2(folder, one, other, _RENAME_EXCHANGE)
    except OSError as error:
        if error.errno not in (errno.ENOENT, *_UNSUPPORTED):
            raise
        return False
    return True


def move(folder: int, source: str, target: str) -> bool:
    """Rename to a name that others may take. False if one has, or if `source` is missing."""
    try:
        try:
            renameat2(folder, source, target, _RENAME_NOREPLACE)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            _move_without_flags(folder, source, target)
    except (FileNotFoundError, FileExistsError):
        return False
    return True


def _move_without_flags(folder: int, source: str, target: str) -> None:
    """For filesystems such as NFS. The target is made first, which fails if its name is taken."""
    if stat.S_ISDIR(os.lstat(source, dir_fd=folder).st_mode):
        os.mkdir(target, 0o700, dir_fd=folder)  # a rename replaces only an empty folder
    else:
        try:
            os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EMLINK, *_UNSUPPORTED):
                raise
            os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
        else:
            os.unlink(source, dir_fd=folder)
            return
    os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)
