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
_LINK = _CONTEXT + _STACK
_MASK = {"x86_64": 296, "aarch64": 40}[os.uname().machine]  # where uc_sigmask lies

_unlocked = ctypes.CDLL(None, use_errno=True)
_get, _make, _swap = _unlocked.getcontext, _unlocked.makecontext, _unlocked.swapcontext
_allocate = _unlocked.malloc
_allocate.restype = ctypes.c_void_p


class Chain:
    """Every link has to be set again before each use. Python's lock is free while they run."""

    def __init__(self, length: int) -> None:
        """Its memory is never freed. Unlike a buffer of ctypes', most of it is never touched."""
        size = _LINK * length + _CONTEXT
        if not (start := _allocate(size)):
            raise MemoryError
        self._memory = (ctypes.c_char * size).from_address(start)
        self.first = ctypes.c_void_p(start)
        self.call = _swap, ctypes.c_void_p(start + _LINK * length), self.first  # it makes them all

    def set(self, index: int, call: tuple[Any, ...], blocked: int = -1, stack: int = 0) -> None:
        """`call` is a function and its arguments.

        It starts with the signals `blocked`, or else with the mask of this moment. `stack` is the
        top of another stack for it.
        """
        offset = _LINK * index
        context = ctypes.c_void_p(start := ctypes.addressof(self._memory) + offset)
        _get(context)
        # After uc_flags: uc_link, then the start, flags and size of uc_stack.
        low = stack - _STACK if stack else start + _CONTEXT
        pack_into("4P", self._memory, offset + 8, start + _LINK, low, 0, _STACK)
        if blocked >= 0:
            pack_into("Q", self._memory, offset + _MASK, blocked)
        wide = [ctypes.c_void_p(word) if isinstance(word, int) else word for word in call[1:]]
        _make(context, call[0], len(wide), *wide)

    def run(self, *calls: tuple[Any, ...]) -> None:
        for index, call in enumerate(calls):
            self.set(index, call)
        _swap(*self.call[1:])
