"""Children that run Python in their parent's own memory while it sleeps, as after vfork(2).

After a real fork, both sides pay for each page that they touch, and Python touches hundreds to do
very little. A child that borrows the memory pays nothing. In return it has to keep three rules:

- It leaves the interpreter between two steps, with no Python frame running. So its life is a
  generator, which yields the call that may never return, `execve`, instead of making it.
- No object that owns one of its descriptors outlives it, or the parent would close the wrong one.
- Nothing untrusted runs in it before `execve`.

If it dies anywhere else, the interpreter is broken, and the parent ends too. That takes no Python,
whose lock the child may have died holding: the child's exit signal has `_exit` as its handler.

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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, TypeAlias

    Life: TypeAlias = Generator[tuple[Any, ...], None, None]

_SHARING = 0x100 | 0x800 | 0x4000  # CLONE_VM, CLONE_SIGHAND, CLONE_VFORK
_MAX_DEPTH = 2
_ROOM = 128 << 10  # bytes of stack for each parent, which needs a tenth of that

# Unlike `libc.library`, these give up the interpreter lock, so that the other side can take it.
_unlocked = ctypes.CDLL(None, use_errno=True)
_clone, _syscall = _unlocked.clone, _unlocked.syscall
_set_handler, _exit = libc.library.signal, libc.library._exit
_exhaust = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)(sum)
# Children use the main stack, beneath their parent: a fork of one must be able to grow it.
_stack_top = ctypes.c_size_t.in_dll(_unlocked, "__libc_stack_end").value & ~0xFFF
_depth = 0


def reserve_stack() -> None:
    """Grow the stack now. A child that has lowered its own limit on it could not."""
    if 0 <= resource.getrlimit(resource.RLIMIT_STACK)[0] < 16 * _ROOM:
        raise OSError(errno.ENOSPC, "the stack is too small to share")
    ctypes.memset(_stack_top - _ROOM * (_MAX_DEPTH + 1), 0, 1)


def run(life: Life, alarm: int, namespaces: int = 0) -> int:
    """Start a child, and return its pid once it has ended or has called `execve`.

    `alarm` is its exit signal, which must be one that is ignored by default. It stays blocked here
    afterwards. Only for a process with one thread, whose garbage collector is off.
    """
    global _depth
    steps = _guarded(life, alarm)
    calls = ctypes.py_object(starmap(call, steps))
    _depth += 1
    process.mask_signals(process.UNBLOCK, 1 << alarm - 1)  # first, to drop the last child's
    _set_handler(alarm, _exit)
    stack = ctypes.c_void_p(_stack_top - _ROOM * _depth)
    pid: int = _clone(_exhaust, stack, _SHARING | namespaces | alarm, calls)
    if steps.gi_running:  # type: ignore[attr-defined]
        os._exit(alarm)  # a moment before the signal would have
    process.mask_signals(process.BLOCK, 1 << alarm - 1)
    _depth -= 1
    life.close()
    if pid < 0:
        disarm(alarm)
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "clone")
    return pid


def _guarded(life: Life, alarm: int) -> Life:
    """Handlers are shared, so the child can itself say when its end would do no harm."""
    process.mask_signals(process.BLOCK, 1 << alarm - 1)
    for step in life:
        disarm(alarm)
        yield step
        _set_handler(alarm, _exit)
    disarm(alarm)


def disarm(alarm: int) -> None:
    _set_handler(alarm, None)


def unblocking_signals() -> tuple[Any, ...]:
    """A call to yield. A signal that was waiting may end the child there."""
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
        """A call to yield. If the child goes on, `errno` says why."""
        return _syscall, libc.NUMBERS["execve"], path, *self._addresses

    errno = staticmethod(ctypes.get_errno)
