"""Shared standard input, from which only the bytes that the program reads are removed.

A plain relay would swallow input that is meant for the next reader, such as the rest of a shell's
script. Each class here shows the program a copy through a pipe, and looks at how much of the copy
is left.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import select

from jail.kernel import descriptors
from jail.stdio.relay import CHUNK, Relay, unread_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import FileIO

    Tap = Callable[[bytes], None] | None

_SPLICE_F_NONBLOCK = 2
_PEEK = _socket.MSG_PEEK | _socket.MSG_DONTWAIT
_MAX_MESSAGE = 1 << 20  # more than a socket's buffer allows a datagram to be


class PipeInput(Relay):
    """From a pipe or a FIFO, which `tee` copies without emptying."""

    def __init__(self, source: int, ours: FileIO, tap: Tap) -> None:
        super().__init__(source, ours.fileno(), ours, tap)
        self._shown = 0
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)  # one page, so that "writable" means "all read"

    def interest(self) -> tuple[int, int] | None:
        return (self.ours, select.POLLOUT) if self._shown else super().interest()

    def step(self) -> None:
        self._consume_what_was_read()
        try:
            assert self.source is not None
            self._shown = self._show(self.source)
        except BlockingIOError:
            return
        except BrokenPipeError:
            pass  # the program has closed its input
        except OSError as error:
            self.loss = _unreadable(error)
        if not self._shown:
            self.close()

    def _show(self, source: int) -> int:
        from jail.kernel import libc

        return libc.call("tee", source, self.ours, CHUNK, _SPLICE_F_NONBLOCK)

    def _take(self, source: int, count: int) -> bytes:
        return os.read(source, min(count, unread_bytes(source)))

    def _consume_what_was_read(self) -> None:
        if self._shown and self.source is not None:
            count, self._shown = self._shown - unread_bytes(self.ours), 0
            if count > 0 and (data := self._take(self.source, count)) and self._tap:
                self._tap(data)

    def close(self) -> None:
        self._consume_what_was_read()
        super().close()


class SocketInput(PipeInput):
    """From a socket, with MSG_PEEK. A datagram is taken whole once any of it has been read."""

    def __init__(self, source: int, ours: FileIO, tap: Tap) -> None:
        super().__init__(source, ours, tap)
        self._socket = descriptors.dup_socket(source)
        self._peeked, self._read_so_far = b"", 0

    def _show(self, source: int) -> int:
        self._peeked = self._peeked or self._socket.recv(_MAX_MESSAGE, _PEEK)
        return os.write(self.ours, memoryview(self._peeked)[self._read_so_far :])

    def _take(self, source: int, count: int) -> bytes:
        data = self._peeked[self._read_so_far : self._read_so_far + count]
        self._read_so_far += count
        if self._read_so_far == len(self._peeked):
            self._remove()
        return data

    def _remove(self) -> None:
        count, self._read_so_far, self._peeked = self._read_so_far, 0, b""
        try:
            if count:
                self._socket.recv(count, _socket.MSG_DONTWAIT)
        except OSError:
            pass  # another reader was quicker

    def close(self) -> None:
        self._consume_what_was_read()
        if self.source is not None:
            self._remove()
        self._socket.close()
        super().close()


class FileInput(Relay):
    """From a file that can seek. Its position moves at the end, by as much as was read."""

    def __init__(self, source: int, ours: FileIO, theirs: int, tap: Tap) -> None:
        """`theirs` is a copy of the program's end, to count unread bytes once ours is closed."""
        super().__init__(source, ours.fileno(), ours, tap)
        self._file, self._theirs = source, theirs
        self._start = self._position = os.lseek(source, 0, os.SEEK_CUR)

    def interest(self) -> tuple[int, int] | None:
        return None if self.source is None else (self.ours, select.POLLOUT)

    def step(self) -> None:
        try:
            # One read serves many writes, since a file in /proc is made anew for each jump back.
            self._pending = self._pending or memoryview(os.pread(self._file, CHUNK, self._position))
            count = os.write(self.ours, self._pending)
        except BlockingIOError:
            return
        except OSError as error:
            self.loss, count = _unreadable(error), 0
        if self._tap:
            self._tap(bytes(self._pending[:count]))
        self._pending, self._position = self._pending[count:], self._position + count
        if not count:
            super().close()

    def close(self) -> None:
        if self._position > self._start:
            reached = self._position - unread_bytes(self._theirs)
            self._position = self._start
            if reached > self._start:
                os.lseek(self._file, reached, os.SEEK_SET)
        super().close()


def _unreadable(error: OSError) -> str:
    return f"the program's input ended early, because it cannot be read: {error.strerror}"
