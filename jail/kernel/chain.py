"""Several calls of C functions in a row, with no Python between them. See makecontext(3)."""

from __future__ import annotations

import ctypes
from struct import pack_into

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTEXT = 8 << 10  # more than a ucontext_t on either machine
_STACK = 32 << 10  # the calls need next to none, but a signal's frame can be large

_unlocked = ctypes.CDLL(None)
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
        base, size = ctypes.addressof(self._memory), _CONTEXT + _STACK
        for index, (function, *arguments) in enumerate(calls):
            context = ctypes.c_void_p(start := base + size * index)
            _get(context)
            # After uc_flags: uc_link, then the start, flags and size of uc_stack.
            pack_into(
                "4P", self._memory, size * index + 8, start + size, start + _CONTEXT, 0, _STACK
            )
            wide = [ctypes.c_void_p(word) if isinstance(word, int) else word for word in arguments]
            _make(context, function, len(wide), *wide)
        _swap(ctypes.c_void_p(base + size * len(calls)), ctypes.c_void_p(base))
