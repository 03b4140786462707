"""The caller's own standard input, when that is a pipe that others read as well."""

from __future__ import annotations

import fcntl
import os
import select
import sys

from jail.api.relay import CHUNK, Relay

_FIONREAD = 0x541B
_SPLICE_F_NONBLOCK = 2


class Loan(Relay):
    """Shows the program a copy of what is waiting, and takes out only what it then reads.

    A plain relay would swallow input that is meant for the next reader, such as the rest of a
    shell's script.
    """

    def __init__(self, source: int, ours: int) -> None:
        super().__init__(source, ours, ours)
        self._lent = 0
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)  # one page, so that "writable" means "all read"

    def interest(self) -> tuple[int, int] | None:
        return (self.ours, select.POLLOUT) if self._lent else super().interest()

    def step(self) -> None:
        from jail.kernel import libc

        self._settle()
        try:
            assert self.source is not None
            self._lent = libc.call("tee", self.source, self.ours, CHUNK, _SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return
        except OSError:
            pass  # the program has closed its input
        if not self._lent:
            self.close()

    def _settle(self) -> None:
        if self._lent and self.source is not None:
            taken, self._lent = self._lent - _waiting(self.ours), 0
            if (count := min(taken, _waiting(self.source))) > 0:
                os.read(self.source, count)

    def close(self) -> None:
        self._settle()
        super().close()


def _waiting(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, _FIONREAD, bytes(4)), sys.byteorder)
