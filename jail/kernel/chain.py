"""Several calls of C functions in a row, with no Python between them. See makecontext(3)."""

from __future__ import annotations

import ctypes
import os
from struct import pack_into

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTEXT = 8 << 10  # more than a ucontext_t on either machine
_STACK = 32 << 10  # the calls need next to none, but a signal's frame can be large
_MASK = {"x86_64": 296, "aarch64": 40}[os.uname().machine]  # where uc_sigmask lies

_unlocked = ctypes.CDLL(None, use_errno=True)
_get, _make, _swap = _unlocked.getcontext, _unlocked.makecontext, _unlocked.swapcontext
_allocate = _unlocked.malloc
_allocate.restype = ctypes.c_void_p


class Chain:
    def __init__(self, length: int) -> None:
        """Its memory is never freed. Unlike a buffer of ctypes', most of it is never touched."""
        size = (_CONTEXT + _STACK) * length + _CONTEXT
        if not (start := _allocate(size)):
            raise MemoryError
        self._memory = (ctypes.c_char * size).from_address(start)

    def run(self, *calls: tuple[Any, ...]) -> None:
        """Each is a function and its arguments. Python's lock is free until the last returns."""
        _swap(*self.prepare(*calls)[1:])

    def prepare(self, *calls: tuple[Any, ...], stack: int = 0) -> tuple[Any, ...]:
        """The one call that makes them all. Each starts with the signal mask of this moment.

        `stack` is the top of another stack, for the first.
        """
        base, size = ctypes.addressof(self._memory), _CONTEXT + _STACK
        for index, (function, *arguments) in enumerate(calls):
            context = ctypes.c_void_p(start := base + size * index)
            _get(context)
            # After uc_flags: uc_link, then the start, flags and size of uc_stack.
            low = stack - _STACK if stack and not index else start + _CONTEXT
            pack_into("4P", self._memory, size * index + 8, start + size, low, 0, _STACK)
            wide = [ctypes.c_void_p(word) if isinstance(word, int) else word for word in arguments]
            _make(context, function, len(wide), *wide)
        return _swap, ctypes.c_void_p(base + size * len(calls)), ctypes.c_void_p(base)

    def unblock_signals(self, index: int) -> None:
        """After `prepare`, for that call alone."""
        pack_into("Q", self._memory, (_CONTEXT + _STACK) * index + _MASK, 0)
