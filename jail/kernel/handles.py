"""pidfds and memfds, which a Python built against old headers (conda's is) does not offer."""

from __future__ import annotations

import _signal
import os

_SOUGHT = (os, "pidfd_open"), (os, "memfd_create"), (_signal, "pidfd_send_signal")
if not all(hasattr(*sought) for sought in _SOUGHT):
    from jail.kernel import libc  # most callers never need ctypes

P_PIDFD = 3
F_ADD_SEALS = 1033
ALL_SEALS = 0b1111  # against sealing, shrinking, growing and writing
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else libc.call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(pidfd, number)
    else:
        libc.call("pidfd_send_signal", pidfd, int(number), 0, 0)


def memfd_create(name: str, *, sealable: bool = False) -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING * sealable
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    return libc.call("memfd_create", name.encode(), flags)
