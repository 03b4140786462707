"""Whether a seccomp filter that this process loads can have a listener.

The kernel allows one listener among all the filters of a process. WSL 2 and some container managers
have taken it before pyjail starts, and a second request fails with EBUSY.
"""

from __future__ import annotations

import _thread
import errno
import os
import time

from jail import errors
from jail.host import user

TAKEN = "pyjail runs under a seccomp filter that already has a listener, as on WSL 2"
NOT_RECORDED = (
    f"{TAKEN}. Denied system calls still fail, but receipts cannot list them, and a limit that"
    " is met only briefly may go unnoticed"
)
_PR_SET_NO_NEW_PRIVS = 38
_ALLOW_ALL = (0x7FFF_0000 << 32 | 0x06).to_bytes(8, "little")  # BPF_RET, SECCOMP_RET_ALLOW

_can_listen: bool | None = None


def can_listen() -> bool:
    """Found out once. Without a filter on this process, that costs one read of /proc."""
    global _can_listen
    if _can_listen is None:
        _can_listen = user.status_field("Seccomp") != "2" or not _is_taken()
    return _can_listen


def can_serve_renames() -> bool:
    """init must hear of a rename, and read its paths from the program's memory."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb", buffering=0) as file:
            may_read = int(file.read()) < 2
    except OSError:
        may_read = True  # a kernel without Yama
    return may_read and can_listen()


def require(feature: str, instead: str) -> None:
    """Refuse a feature that cannot work without a listener."""
    if not can_listen():
        raise errors.UnavailableError(
            f"{feature} needs a seccomp listener of its own, but {TAKEN}; {instead}"
        )


def _is_taken() -> bool:
    """Ask for a listener in a thread, because a filter can never be removed but ends with it."""
    from jail.kernel import libc, seccomp

    failures: list[int | None] = []
    task: list[str] = []
    done = _thread.allocate_lock()

    def attempt() -> None:
        try:
            task.append(f"/proc/{os.readlink('/proc/thread-self')}")
            libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            if (fd := seccomp.load(_ALLOW_ALL, listen=True)) is not None:
                os.close(fd)
        except OSError as error:
            failures.append(error.errno)
        finally:
            done.release()

    done.acquire()
    try:
        _thread.start_new_thread(attempt, ())
    except RuntimeError:  # at the limit on processes, which starting the jail will report
        return False
    done.acquire()
    # The caller may fork next, and Python warns of a fork while another thread still exists.
    deadline = time.monotonic() + 1
    while task and os.path.exists(task[0]) and time.monotonic() < deadline:
        time.sleep(0.00005)
    # Any other failure will recur when the jail loads its filter, and is explained there.
    return failures == [errno.EBUSY]
