"""A warm program's `sys.stdin`, `sys.stdout` and `sys.stderr`.

They are the launcher's own objects, since preloaded modules may hold on to them. Opening one again
copies twenty pages after a fork, so they are left open on the kind of file that most jobs bring.
"""

from __future__ import annotations

import _io
import codecs
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAMES = ("<stdin>", "<stdout>", "<stderr>")


class Streams:
    def __init__(self) -> None:
        """In the launcher, whose standard input is /dev/null."""
        self._null = os.fstat(0).st_rdev
        originals: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
        # One that a preload has detached or closed stays so, as it would in a new interpreter.
        self._streams = {fd: s for fd, s in enumerate(originals) if s.buffer and not s.closed}
        ends = os.pipe()
        for fd, stream in self._streams.items():
            own = os.dup(fd)
            os.dup2(ends[1] if fd else own, fd)
            _reopen(stream, fd)
            os.dup2(own, fd)
            os.close(own)
        for end in ends:
            os.close(end)

    def drop_output(self) -> None:
        """While they lead to /dev/null. What a preload's hook on fork wrote is not the job's."""
        for stream in (sys.stdout, sys.stderr, *self._streams.values()):
            try:
                stream.flush()
            except Exception:
                continue  # the job's own flush will tell of it

    def adopt(self, encoding: str, unbuffered: bool) -> None:
        """In the program, once its descriptors are the job's. `encoding` is PYTHONIOENCODING."""
        for fd, stream in self._streams.items():
            # Another encoder may remember that it has written its byte-order mark.
            if encoding or unbuffered or stream.encoding != "utf-8" or not self._is_as_opened(fd):
                _reopen(stream, fd, encoding, unbuffered)

    def rehearse(self) -> None:
        """While standard input is still /dev/null, so that nothing changes."""
        if 0 in self._streams and self._is_as_opened(0):
            _reopen(self._streams[0], 0)

    def _is_as_opened(self, fd: int) -> bool:
        """All that a stream learns when it is opened is the same for every pipe."""
        status = os.fstat(fd)
        if fd:
            return stat.S_ISFIFO(status.st_mode)
        return stat.S_ISCHR(status.st_mode) and status.st_rdev == self._null


def is_known(encoding: str) -> bool:
    """If not, only a new interpreter fails in the expected way."""
    try:
        "".encode(encoding.partition(":")[0] or "utf-8")
    except (LookupError, ValueError):
        return False
    return True


def _reopen(stream: Any, fd: int, asked: str = "", unbuffered: bool = False) -> None:
    encoding, _, errors = asked.partition(":")
    raw: Any = _io.FileIO(fd, "w" if fd else "r", closefd=False)
    raw.name = _NAMES[fd]
    buffer = stream.buffer
    if fd and unbuffered:
        buffer = raw
    else:
        least = _io.DEFAULT_BUFFER_SIZE if sys.version_info >= (3, 14) else 1
        buffer.__init__(raw, max(raw._blksize, least))
    stream.__init__(
        buffer,
        codecs.lookup(encoding).name if encoding else stream.encoding,
        "backslashreplace" if fd == 2 else errors or ("strict" if encoding else stream.errors),
        "\n",
        line_buffering=not unbuffered and (stream.line_buffering or raw.isatty()),
        write_through=unbuffered or stream.write_through,
    )
    stream.mode = raw.mode[0]
