"""Moving bytes between a jail and the caller's own descriptors, without ever blocking on one."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import FileIO

CHUNK = 1 << 16
MAX_LEFTOVER = 1 << 21  # more than a pty holds; bounds the draining of a background writer
_CLOSES_WITHIN = 10  # milliseconds, for a process that is ending together with the program
_FIONREAD = 0x541B
_LARGEST_PIPE = 1 << 20  # that an ordinary user may ask for


class Relay:
    """Copies bytes from `source` to `sink`, and shows them to `tap`.

    `ours` is whichever of the two leads to the jail. The relay closes that one and not the other.
    Without a source, `data` is sent. Without a sink, only `tap` gets the bytes.
    """

    def __init__(
        self,
        source: int | None,
        sink: int | None,
        ours: FileIO,
        tap: Callable[[bytes], None] | None = None,
        data: bytes | memoryview = b"",
    ) -> None:
        self.source, self.sink, self._tap = source, sink, tap
        self._owned, self.ours = ours, ours.fileno()
        self.is_output = source == self.ours
        self.error: OSError | None = None  # output was lost
        self.loss = ""  # why input did not arrive
        self._pending = memoryview(data).cast("B")
        os.set_blocking(self.ours, False)
        # The caller's descriptor may be shared, so it must stay blocking. After poll, a write of
        # PIPE_BUF bytes is the largest that cannot block.
        roomy = sink is None or sink == self.ours or stat.S_ISREG(os.fstat(sink).st_mode)
        self._piece = CHUNK if roomy else select.PIPE_BUF

    def interest(self) -> tuple[int, int] | None:
        if self._pending and self.sink is not None:
            return self.sink, select.POLLOUT
        return None if self.source is None else (self.source, select.POLLIN)

    def step(self) -> None:
        if self._pending:
            self._write()
        else:
            self._read()
        if self.source is None and not self._pending:
            self.close()

    def drain(self, patience: float | None) -> None:
        """Pass on what the program has written, without waiting for more."""
        if not self.is_output:
            return
        left = MAX_LEFTOVER + (0 if self.source is None else unread_bytes(self.source))
        while self._flush(patience) and left > 0 and self.source is not None:
            count = self._read()
            if not count and not self._pending:
                return
            left -= count

    def finish(self, patience: float | None) -> None:
        """Drain for the last time."""
        self.drain(patience)

    def _flush(self, patience: float | None) -> bool:
        while self._pending and self.sink is not None:
            poll = select.poll()
            poll.register(self.sink, select.POLLOUT)
            if poll.poll(patience and patience * 1000):
                self._write()
            elif not _enlarge(self.sink):
                return False
        return True

    def is_stalled(self) -> bool:
        """After `drain`: whether the reader has left output untaken."""
        return self.is_output and bool(self._pending)

    def has_writer(self) -> bool:
        """After `drain`: whether a process in the jail still holds the pipe."""
        if self.source is None or os.isatty(self.source):  # init holds a pty open
            return False
        poll = select.poll()
        poll.register(self.source, select.POLLHUP)
        return not poll.poll(_CLOSES_WITHIN)

    def close(self) -> None:
        self.source, self._pending = None, memoryview(b"")
        self._owned.close()

    def _read(self) -> int:
        try:
            data = b"" if self.source is None else os.read(self.source, CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # a pty ends with EIO, where a pipe ends with an empty read
            data = b""
        if not data:
            self.source = None
            return 0
        if self._tap:
            self._tap(data)
        if self.sink is not None:
            self._pending = memoryview(self.convert(data))
        return len(data)

    def convert(self, data: bytes) -> bytes:
        return data

    def _write(self) -> None:
        try:
            assert self.sink is not None
            self._pending = self._pending[os.write(self.sink, self._pending[: self._piece]) :]
        except BlockingIOError:
            pass
        except OSError as error:
            if self.is_output and not isinstance(error, ConnectionError):
                self.error = error
            self.close()  # so that the program meets a broken pipe too


def unread_bytes(pipe: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(pipe, _FIONREAD, bytes(4)), sys.byteorder)
    except OSError:  # a pty that has hung up
        return 0


def _enlarge(pipe: int) -> bool:
    """Make room for the last output, so that a reader can take it after we have gone."""
    try:
        if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) >= _LARGEST_PIPE:
            return False
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)
    except OSError:
        return False
    return True
