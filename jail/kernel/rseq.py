"""The word in which the kernel tells a thread its CPU, for `sched_getcpu` and per-CPU allocators.

glibc registers it at start-up. A lodger loses that, and so does a fork of one.
"""

from __future__ import annotations

import ctypes
import errno
import os

from jail.kernel import libc

_SIGNATURE = {"x86_64": 0x53053053, "aarch64": 0xD428BC00}[os.uname().machine]
_UNREGISTER = 1
_SMALLEST = 32
_REACH = 8192  # how far the thread pointer can lie beyond `pthread_self()`


def find() -> tuple[ctypes.c_void_p, int] | None:
    """This thread's area and its size, if it has one."""
    try:
        offset = ctypes.c_ssize_t.in_dll(libc.library, "__rseq_offset").value
        size = max(ctypes.c_uint.in_dll(libc.library, "__rseq_size").value, _SMALLEST)
    except ValueError:  # before glibc 2.35
        return None
    (own_thread := libc.library["pthread_self"]).restype = ctypes.c_size_t
    start = (own_thread() + offset) & -_SMALLEST
    for address in map(ctypes.c_void_p, range(start, start + _REACH, _SMALLEST)):
        try:  # With a wrong signature this changes nothing, and only the right place gives EPERM.
            libc.call("rseq", address, size, _UNREGISTER, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                return (address, size) if _is_registered(address, size) else None
    return None


def _is_registered(address: ctypes.c_void_p, size: int) -> bool:
    """A filter around pyjail can answer EPERM too."""
    try:
        register(address, size)
    except OSError as error:
        return error.errno == errno.EBUSY
    return True


def register(address: ctypes.c_void_p, size: int) -> None:
    libc.call("rseq", address, size, 0, _SIGNATURE)
