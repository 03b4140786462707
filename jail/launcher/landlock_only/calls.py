"""Calls that Landlock does not govern, and that ordinary programs cannot do without.

init makes them on the program's behalf, on a descriptor that it has opened and checked.
It lets a call continue only for numbers in registers, which the program can no longer change.
"""

from __future__ import annotations

import _signal
import ctypes
import errno
import os
import stat
from struct import pack, unpack

from jail.kernel import libc, process, procfs, seccomp
from jail.kernel.mount import AT_EMPTY_PATH, AT_FDCWD
from jail.launcher.tracing.calls import TracedCalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher import wire
    from jail.launcher.landlock_only.files import Files
    from jail.launcher.spec import Setup

# name: what it changes, and its arguments. d: a descriptor, p: a path, l: a path whose last link
# is not followed, f: AT_* flags, v: a value.
ON_FILES = {
    "chmod": ("mode", "pv"),
    "fchmod": ("mode", "dv"),
    "fchmodat": ("mode", "dpv"),
    "fchmodat2": ("mode", "dpvf"),
    "chown": ("owner", "pvv"),
    "lchown": ("owner", "lvv"),
    "fchown": ("owner", "dvv"),
    "fchownat": ("owner", "dpvvf"),
    "utime": ("seconds", "pv"),
    "utimes": ("microseconds", "pv"),
    "futimesat": ("microseconds", "dpv"),
    "utimensat": ("nanoseconds", "dpvf"),
}
# name: the argument that holds a pid
ON_PROCESSES = {
    "prlimit64": 0,
    "sched_setaffinity": 0,
    "sched_setattr": 0,
    "sched_setparam": 0,
    "sched_setscheduler": 0,
    "setpriority": 1,
    "ioprio_set": 1,
}
# Only where Landlock is too old to confine signals. The pid comes first in each.
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")

_AT_SYMLINK_NOFOLLOW = 0x100
_PATH_MAX = 4096
_CONTINUE, _DONE = None, 0


class Refused(Exception):
    """The call is aimed at something of the host's."""


class Calls(TracedCalls):
    def __init__(
        self, channel: wire.Socket, setup: Setup, served: dict[int, str], files: Files
    ) -> None:
        super().__init__(channel, setup)
        self._served, self._files = served, files

    def _decide(self, listener: int, call: seccomp.Notification) -> None:
        name = self._served.get(call.number)
        if name is None:
            super()._decide(listener, call)
            return
        try:
            error = self._on_file(name, call) if name in ON_FILES else _on_process(name, call)
        except Refused:
            self.note("syscall", str(call.number))
            error = errno.EPERM
        except OSError as failure:
            error = failure.errno or errno.EPERM
        seccomp.answer(listener, call, error)

    def _on_file(self, name: str, call: seccomp.Notification) -> int:
        what, layout = ON_FILES[name]
        pairs = list(zip(layout, call.args, strict=False))
        values = [value for letter, value in pairs if letter == "v"]
        fd = _open_target(call.pid, dict(pairs), is_time=what not in ("mode", "owner"))
        try:
            if not self._files.may_change(fd):
                raise Refused
            path = f"/proc/self/fd/{fd}"  # leads to the very file, even if that is a symlink
            if what == "owner":
                os.chown(path, *(_id(value) for value in values))
            elif what != "mode":
                _set_times(path, _times(call.pid, values[0], what))
            elif stat.S_ISLNK(os.fstat(fd).st_mode):
                return errno.EOPNOTSUPP
            else:
                os.chmod(path, values[0] & 0o1777)
        finally:
            os.close(fd)
        return _DONE


def _open_target(pid: int, args: dict[str, int], *, is_time: bool) -> int:
    """The file that a call names, as the program would find it."""
    at, flags = _int(args.get("d", AT_FDCWD)), _int(args.get("f", 0))
    if flags & ~(_AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
        raise OSError(errno.EINVAL, "")
    pointer = args.get("p", args.get("l"))
    if pointer is None or (is_time and pointer == 0 and at != AT_FDCWD):
        return _open_descriptor(pid, at)
    path, ended, _ = process.peek(pid, pointer, _PATH_MAX).partition(b"\0")
    if not ended:
        raise OSError(errno.ENAMETOOLONG, "")
    for ours, theirs in ((b"/proc/self/", b"/proc/%d/"), (b"/dev/fd/", b"/proc/%d/fd/")):
        if path.startswith(ours):
            path = theirs % pid + path[len(ours) :]
    how = os.O_PATH | (os.O_NOFOLLOW if "l" in args or flags & _AT_SYMLINK_NOFOLLOW else 0)
    if path.startswith(b"/"):
        return os.open(path, how)
    start = os.open(f"/proc/{pid}/cwd", os.O_PATH) if at == AT_FDCWD else _open_descriptor(pid, at)
    if not path and flags & AT_EMPTY_PATH:
        return start
    try:
        return os.open(path, how, dir_fd=start)
    finally:
        os.close(start)


def _open_descriptor(pid: int, fd: int) -> int:
    try:
        return os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
    except FileNotFoundError:
        raise OSError(errno.EBADF, "") from None


def _times(pid: int, pointer: int, unit: str) -> bytes | None:
    """Two `struct timespec`, or None for now."""
    if not pointer:
        return None
    size = 16 if unit == "seconds" else 32
    raw = process.peek(pid, pointer, size)
    if len(raw) < size:
        raise OSError(errno.EFAULT, "")
    if unit == "nanoseconds":
        return raw
    if unit == "seconds":
        return raw[:8] + bytes(8) + raw[8:] + bytes(8)
    read, read_part, written, written_part = unpack("4q", raw)
    if not (0 <= read_part < 10**6 and 0 <= written_part < 10**6):
        raise OSError(errno.EINVAL, "")
    return pack("4q", read, read_part * 1000, written, written_part * 1000)


def _set_times(path: str, times: bytes | None) -> None:
    """`os.utime` cannot say UTIME_OMIT."""
    if libc.library.utimensat(AT_FDCWD, path.encode(), times, 0):
        raise OSError(ctypes.get_errno(), "")


def _on_process(name: str, call: seccomp.Notification) -> int | None:
    target = _int(call.args[ON_PROCESSES.get(name, 0)])
    # While it waits for us, neither number can pass to another process. Any other could.
    if target == call.pid or target == _process_of(call.pid):
        return _CONTINUE
    if name != "kill":
        raise Refused
    number = _int(call.args[1])
    if not 0 <= number < _signal.NSIG:
        return errno.EINVAL
    tree = procfs.descendants(os.getpid())
    if target > 0:
        chosen = [task for task in tree if task.pid == target]
    elif target == -1:
        chosen = [task for task in tree if task.pid != _process_of(call.pid)]
    else:
        group = -target or os.getpgid(call.pid)
        chosen = [task for task in tree if task.group == group]
    if target > 0 and not chosen and procfs.look_up(target):
        raise Refused
    return _DONE if procfs.send(chosen, number) else errno.ESRCH


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as file:
        return int(file.read().partition(b"\nTgid:")[2].split()[0])


def _int(register: int) -> int:
    return ctypes.c_int(register).value


def _id(register: int) -> int:
    return -1 if _int(register) == -1 else register & 0xFFFFFFFF
