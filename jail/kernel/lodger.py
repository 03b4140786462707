"""Lodgers: children that run Python in their parent's own memory while it sleeps, as after vfork.

After a real fork, both sides pay for each page that they touch, and Python touches hundreds to do
very little. A lodger pays nothing. In return it has to keep three rules:

- It leaves the interpreter between two steps, with no Python frame running. So its life is a
  generator, which yields the call that may never return, `execve`, instead of making it.
- No object that owns one of its descriptors outlives it, or the parent would close the wrong one.
- Nothing untrusted runs in it before `execve`.

If it dies anywhere else, the interpreter is broken, and the parent ends too. That takes no Python,
whose lock the lodger may have died holding: the parent sleeps on, and the lodger's exit signal, the
alarm, has `_exit` as its handler. Handlers are shared, so the lodger disarms the alarm for a step.
It does that in C, after it has given up the lock: a death just before would hang the parent.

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
    from collections.abc import Callable, Generator
    from typing import Any, TypeAlias

    Life: TypeAlias = Generator[tuple[Any, ...], None, None]

_SHARING = 0x100 | 0x800  # CLONE_VM, CLONE_SIGHAND
_CLONE_PARENT_SETTID, _CLONE_CHILD_CLEARTID = 0x100000, 0x200000
_FUTEX_WAIT = 0
_MAX_DEPTH = 2
_ROOM = 128 << 10  # bytes of stack for each parent, which needs a tenth of that
_NO_PROGRAM = 125  # the status of one that never called execve

# Unlike `libc.library`, these give up the interpreter lock, so that the other side can take it.
_unlocked = ctypes.CDLL(None, use_errno=True)
_syscall = _unlocked.syscall
_set_handler, _exit = libc.library.signal, libc.library._exit
# A struct sigaction, with SA_NOCLDSTOP: a lodger that is only stopped has broken nothing.
_ARMED = pack("P128xi12x", ctypes.cast(_exit, ctypes.c_void_p).value, 1)
_sigaction = libc.library.sigaction
_find_errno = libc.library["__errno_location"]
_find_errno.restype = ctypes.c_void_p
_exhaust = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)(sum)
# Lodgers use the main stack, beneath their parent: a fork of one must be able to grow it.
_stack_top = ctypes.c_size_t.in_dll(_unlocked, "__libc_stack_end").value & ~0xFFF
_chains: dict[int, tuple[Chain, Chain, Chain]] = {}
_depth = 0


def reserve_stack() -> None:
    """Grow the stack now. A lodger that has lowered its own limit on it could not."""
    if 0 <= resource.getrlimit(resource.RLIMIT_STACK)[0] < 16 * _ROOM:
        raise OSError(errno.ENOSPC, "the stack is too small to share")
    ctypes.memset(_stack_top - _ROOM * (_MAX_DEPTH + 1), 0, 1)


def run(life: Life | Callable[[], None], alarm: int, namespaces: int = 0) -> int:
    """Start a lodger, and return its pid once it has ended or has called `execve`.

    One that makes no such call may have a function as its `life`.

    `alarm` is its exit signal, which must be one that is ignored by default. It stays blocked here
    afterwards. Only for a process with one thread, whose garbage collector is off.
    """
    global _depth
    words = _Words(lodging=1)
    _depth += 1
    if _depth not in _chains:
        _chains[_depth] = Chain(4), Chain(4), Chain(5)
    for_sleep, for_life, for_steps = _chains[_depth]
    calls = starmap(call, _guarded(life, alarm, words, for_steps))
    process.mask_signals(process.BLOCK, 1 << alarm - 1)  # the lodger starts with this mask
    for_life.set(0, (_exhaust, id(calls)), stack=_stack_top - _ROOM * _depth)
    for_life.set(1, words.marking(0))
    for_life.set(2, (_set_handler, alarm, 0))
    for_life.set(3, (_exit, _NO_PROGRAM))
    process.mask_signals(process.UNBLOCK, 1 << alarm - 1)  # first, to drop the last lodger's
    _sigaction(alarm, _ARMED, None)
    _clone_and_sleep(_SHARING | namespaces | alarm, for_life.first, words, for_sleep)
    if words.in_python or (words.pid and words.lodging):  # something else has woken us
        os._exit(_NO_PROGRAM)
    process.mask_signals(process.BLOCK, 1 << alarm - 1)
    _depth -= 1
    if not callable(life):
        life.close()
    if not words.pid:
        disarm(alarm)
        raise OSError(words.errno, os.strerror(words.errno), "clone")
    return int(words.pid)


class _Words(ctypes.Structure):
    """The first four are a timespec, in the upper half of whose seconds the kernel puts the pid.

    So a sleep with that timeout has no end if there is a lodger, and otherwise no length. The
    kernel clears `lodging` when the lodger lets go of the memory.
    """

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("timeout", "pid", "_", "__", "lodging", "in_python", "errno")
    )

    def marking(self, in_python: int) -> tuple[Any, ...]:
        """A call for a chain."""
        return _unlocked.memset, ctypes.addressof(self) + _Words.in_python.offset, in_python, 1


def _clone_and_sleep(flags: int, start: object, words: _Words, chain: Chain) -> None:
    """CLONE_VFORK would do, but the kernel counts that sleep towards the host's load average."""
    timeout, pid, _, _, lodging, in_python, code = range(
        first := ctypes.addressof(words), first + ctypes.sizeof(words), 4
    )
    flags |= _CLONE_PARENT_SETTID | _CLONE_CHILD_CLEARTID
    stack = _stack_top - _ROOM * _depth - 4096  # beneath what `start` has put there
    chain.run(
        (_unlocked.clone, _unlocked.setcontext, stack, flags, start, pid, 0, lodging),
        (_unlocked.memcpy, code, _find_errno(), 4),
        (_syscall, libc.NUMBERS["futex"], lodging, _FUTEX_WAIT, 1, timeout),
        (_syscall, libc.NUMBERS["futex"], in_python, _FUTEX_WAIT, 1, 0),  # until the alarm
    )


def _guarded(life: Life | Callable[[], None], alarm: int, words: _Words, chain: Chain) -> Life:
    """Each step of `life`, with the alarm off and every signal let in for as long as it takes."""
    words.in_python = 1
    try:
        if callable(life):
            life()
            return
        while True:
            # These four beforehand, since a caller is waiting by the time that the step is known.
            chain.set(0, words.marking(0), process.ALL_SIGNALS)
            chain.set(1, (_set_handler, alarm, 0), process.ALL_SIGNALS)
            chain.set(3, (_sigaction, alarm, _ARMED, 0), process.ALL_SIGNALS)
            chain.set(4, words.marking(1), process.ALL_SIGNALS)
            if (step := next(life, None)) is None:
                return
            chain.set(2, step, 0)
            yield chain.call
    except GeneratorExit:
        raise  # in the parent, after a step that never returned
    except BaseException:
        os._exit(_NO_PROGRAM)  # with the alarm armed


def disarm(alarm: int) -> None:
    _set_handler(alarm, None)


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
