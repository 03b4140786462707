"""Lodgers: children that run Python in their parent's own memory while it sleeps, as after vfork.

After a real fork, both sides pay for each page that they touch, and Python touches hundreds to do
very little. A lodger pays nothing. In return it has to keep three rules:

- It leaves the interpreter between two steps, with no Python frame running. So its life is a
  generator, which yields the call that may never return, `execve`, instead of making it.
- No object that owns one of its descriptors outlives it, or the parent would close the wrong one.
- Nothing untrusted runs in it before `execve`.

If it dies anywhere else, the interpreter is broken, and the parent ends too. That takes no Python,
whose lock the lodger may have died holding: its exit signal has `_exit` as a handler.

Importing this fails without glibc, or where ctypes may not make a callback.
"""

from __future__ import annotations

import ctypes
import errno
import os
import resource
from _operator import call
from itertools import accumulate, starmap
from struct import pack

from jail.kernel import libc, process
from jail.kernel.chain import Chain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, TypeAlias

    Life: TypeAlias = Generator[tuple[Any, ...], None, None]

_SHARING = 0x100 | 0x800  # CLONE_VM, CLONE_SIGHAND
_CLONE_VFORK, _CLONE_PARENT_SETTID, _CLONE_CHILD_CLEARTID = 0x4000, 0x100000, 0x200000
_FUTEX_WAIT = 0
_MAX_DEPTH = 2
_ROOM = 128 << 10  # bytes of stack for each parent, which needs a tenth of that
_NO_PROGRAM = 125  # the status of one that never called execve

# Unlike `libc.library`, these give up the interpreter lock, so that the other side can take it.
_unlocked = ctypes.CDLL(None, use_errno=True)
_clone, _syscall = _unlocked.clone, _unlocked.syscall
_set_handler, _exit = libc.library.signal, libc.library._exit
_find_errno = libc.library["__errno_location"]
_find_errno.restype = ctypes.c_void_p
_exhaust = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)(sum)
# Lodgers use the main stack, beneath their parent: a fork of one must be able to grow it.
_stack_top = ctypes.c_size_t.in_dll(_unlocked, "__libc_stack_end").value & ~0xFFF
_chains: dict[int, Chain] = {}
_depth = 0


def reserve_stack() -> None:
    """Grow the stack now. A lodger that has lowered its own limit on it could not."""
    if 0 <= resource.getrlimit(resource.RLIMIT_STACK)[0] < 16 * _ROOM:
        raise OSError(errno.ENOSPC, "the stack is too small to share")
    ctypes.memset(_stack_top - _ROOM * (_MAX_DEPTH + 1), 0, 1)


def run(life: Life, alarm: int, namespaces: int = 0, *, brief: bool = False) -> int:
    """Start a lodger, and return its pid once it has ended or has called `execve`.

    `alarm` is its exit signal, which must be one that is ignored by default. It stays blocked here
    afterwards. Only for a process with one thread, whose garbage collector is off.
    """
    global _depth
    steps = _guarded(life, alarm)
    calls = starmap(call, steps)
    _depth += 1
    process.mask_signals(process.UNBLOCK, 1 << alarm - 1)  # first, to drop the last lodger's
    _set_handler(alarm, _exit)
    arguments = _stack_top - _ROOM * _depth, _SHARING | namespaces | alarm, id(calls)
    pid, code = (_vfork if brief else _clone_and_sleep)(*arguments)
    if steps.gi_running:  # type: ignore[attr-defined]
        os._exit(alarm)  # a moment before the signal would have
    process.mask_signals(process.BLOCK, 1 << alarm - 1)
    _depth -= 1
    life.close()
    if pid <= 0:
        disarm(alarm)
        raise OSError(code, os.strerror(code), "clone")
    return pid


def _vfork(stack: int, flags: int, calls: int) -> tuple[int, int]:
    pid = _clone(_exhaust, ctypes.c_void_p(stack), flags | _CLONE_VFORK, ctypes.c_void_p(calls))
    return pid, ctypes.get_errno()


def _clone_and_sleep(stack: int, flags: int, calls: int) -> tuple[int, int]:
    """The same, but in a sleep that the kernel does not count towards the host's load average."""
    words = (ctypes.c_int * 6)(0, 0, 0, 0, 1, 0)
    # The kernel clears `lodging` when the memory is given back. It puts the pid in the upper half
    # of the timeout's seconds: so the sleep has no end if there is a lodger, and else no length.
    timeout, pid, _, _, lodging, code = (ctypes.addressof(words) + 4 * n for n in range(6))
    flags |= _CLONE_PARENT_SETTID | _CLONE_CHILD_CLEARTID
    chain = _chains[_depth] = _chains.get(_depth) or Chain(3)
    chain.run(
        (_clone, _exhaust, stack, flags, calls, pid, 0, lodging),
        (_unlocked.memcpy, code, _find_errno(), 4),
        (_syscall, libc.NUMBERS["futex"], lodging, _FUTEX_WAIT, 1, timeout),
    )
    if words[1] and words[4]:
        os._exit(_NO_PROGRAM)  # woken while it still runs
    return words[1], words[5]


def _guarded(life: Life, alarm: int) -> Life:
    """Handlers are shared, so the lodger can itself say when its end would do no harm."""
    process.mask_signals(process.BLOCK, 1 << alarm - 1)
    for step in life:
        disarm(alarm)
        yield step
        _set_handler(alarm, _exit)
    disarm(alarm)
    yield int, _NO_PROGRAM


def disarm(alarm: int) -> None:
    _set_handler(alarm, None)


def unblocking_signals() -> tuple[Any, ...]:
    """A call to yield. A signal that was waiting may end the lodger there."""
    return _syscall, libc.NUMBERS["rt_sigprocmask"], process.SET_MASK, bytes(8), None, 8


class Execution:
    """The arguments of `execve`. They go by address, since what is passed is never freed."""

    def __init__(self, argv: list[bytes], env: list[bytes]) -> None:
        words = [*argv, *env]
        self._text = b"\0".join(words)
        starts = [*accumulate([len(word) + 1 for word in words], initial=libc.address(self._text))]
        count = len(argv)
        self._table = pack(f"{len(words) + 2}P", *starts[:count], 0, *starts[count:-1], 0)
        table = libc.address(self._table)
        self._addresses = ctypes.c_void_p(table), ctypes.c_void_p(table + 8 * (count + 1))

    def of(self, path: bytes) -> tuple[Any, ...]:
        """A call to yield. If the lodger goes on, `errno` says why."""
        return _syscall, libc.NUMBERS["execve"], path, *self._addresses

    errno = staticmethod(ctypes.get_errno)
