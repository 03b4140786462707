"""posix_spawn(3), which starts a program without copying this process's memory.

`os.posix_spawn` would leave glibc's two own signals ignored in the program, because it cannot name
them, and conda's Python builds it without `setsid`.
"""

from __future__ import annotations

import ctypes

from jail.kernel.libc import library

_SETPGROUP, _SETSIGDEF, _SETSIGMASK, _SETSID = 0x02, 0x04, 0x08, 0x80
_ALL_SIGNALS, _NO_SIGNALS = b"\xff" * 128, bytes(128)

_attributes = ctypes.create_string_buffer(512)  # more than a posix_spawnattr_t of any libc
library.posix_spawnattr_init(_attributes)
library.posix_spawnattr_setsigdefault(_attributes, _ALL_SIGNALS)
library.posix_spawnattr_setsigmask(_attributes, _NO_SIGNALS)
_set_flags, _spawn = library.posix_spawnattr_setflags, library.posix_spawn
_pid = (ctypes.c_int * 1)()
_Strings = ctypes.c_char_p * 128  # making a new array type for each job would take 20 µs


def spawn(path: bytes, argv: list[bytes], env: list[bytes], *, session: bool, group: bool) -> int:
    """The program gets each signal's default action, and our inheritable descriptors."""
    leadership = _SETSID if session else _SETPGROUP if group else 0
    _set_flags(_attributes, _SETSIGDEF | _SETSIGMASK | leadership)
    if code := _spawn(_pid, path, None, _attributes, _array(argv), _array(env)):
        raise OSError(code, "")
    return int(_pid[0])


def _array(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    """Its spare entries are null pointers, the first of which ends the list."""
    array = (_Strings if len(strings) < 128 else ctypes.c_char_p * (len(strings) + 1))()
    array[: len(strings)] = strings  # type: ignore[assignment]
    return array
