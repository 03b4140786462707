"""A warm program's `sys.stdin`, `sys.stdout` and `sys.stderr`.

They are the launcher's own objects, since preloaded modules may hold on to them. Opening one again
copies twenty pages after a fork, so they are left open on the kind of file that most jobs bring.
"""

from __future__ import annotations

import _io
import os
import stat
import sys

_NAMES = ("stdin", "stdout", "stderr")


class Streams:
    def __init__(self) -> None:
        """In the launcher, whose standard input is /dev/null."""
        self._null = os.fstat(0).st_rdev
        _open(0)
        ends = os.pipe()
        for fd in (1, 2):
            own = os.dup(fd)
            os.dup2(ends[1], fd)
            _open(fd)
            os.dup2(own, fd)
            os.close(own)
        for end in ends:
            os.close(end)

    def adopt(self, env: dict[bytes, bytes]) -> None:
        """In the program, once its descriptors are the job's."""
        encoding = os.fsdecode(env.get(b"PYTHONIOENCODING", b""))
        unbuffered = bool(env.get(b"PYTHONUNBUFFERED"))
        for fd in range(3):
            if encoding or unbuffered or not self._is_as_opened(fd):
                _open(fd, encoding, unbuffered)

    def rehearse(self) -> None:
        """While standard input is still /dev/null, so that nothing changes."""
        if self._is_as_opened(0):
            _open(0)

    def _is_as_opened(self, fd: int) -> bool:
        """All that a stream learns when it is opened is the same for every pipe."""
        status = os.fstat(fd)
        if fd:
            return stat.S_ISFIFO(status.st_mode)
        return stat.S_ISCHR(status.st_mode) and status.st_rdev == self._null


def _open(fd: int, asked: str = "", unbuffered: bool = False) -> None:
    encoding, _, errors = asked.partition(":")
    old = getattr(sys, f"__{_NAMES[fd]}__")
    raw = _io.FileIO(fd, "w" if fd else "r", closefd=False)
    raw.name = f"<{_NAMES[fd]}>"
    buffer = old.buffer
    if fd and unbuffered:
        buffer = raw
    else:
        buffer.__init__(raw)
    old.__init__(
        buffer,
        encoding or old.encoding,
        "backslashreplace" if fd == 2 else errors or ("strict" if encoding else old.errors),
        "\n",
        line_buffering=not unbuffered and (fd == 2 or raw.isatty()),
        write_through=unbuffered,
    )
    old.mode = raw.mode[0]
