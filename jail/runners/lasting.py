"""The caller's end of a sandbox's jail, which hands out one cell for each call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from jail.launcher import wire
from jail.runners.cell import GRACE, Cell, Line, is_readable
from jail.runners.failures import SetupFailure
from jail.runners.pool import SPARES, fork_lock
from jail.runners.terms import Terms

Made = TypeVar("Made", bound=Cell)
_ATTEMPTS = 4
_PATIENCE = 30.0  # seconds; a program may have stopped the helper that we wait for


class LastingJail(Line):
    def __init__(self, channel: wire.Socket, terms: Terms) -> None:
        super().__init__(channel, terms)
        self.disk = f"/proc/self/fd/{self._fds[2]}"  # its private folders, from the host
        self._spares: list[wire.Socket] = []
        self._spares_lock = threading.Lock()

    def is_alive(self) -> bool:
        return bool(self._fds) and not is_readable(self._root)

    def cell(self, make: Callable[[wire.Socket, Terms], Made], *, runtime: bool = False) -> Made:
        """With `runtime`, its program is a container runtime. Raises SetupFailure."""
        failure = SetupFailure()
        for _ in range(_ATTEMPTS):
            with self._spares_lock:
                channel = self._spares.pop(0) if self._spares and not runtime else None
            channel = channel or self._request(runtime)
            try:
                if is_readable(channel.fileno(), _PATIENCE):
                    return make(channel, self.terms)
            except SetupFailure as error:
                failure = error
            channel.close()
        raise failure

    def refill(self) -> None:
        # A waiting program counts as one of the sandbox's processes.
        wanted = SPARES if (self.terms.setup.processes or 64) >= 64 else 0
        with self._spares_lock:
            try:
                while self.is_alive() and len(self._spares) < wanted:
                    self._spares.append(self._request(False))
            except OSError:
                pass  # the next call asks again, and reports what is wrong

    def clear(self) -> None:
        """End every process in the sandbox, and return when they are gone."""
        self._drop_spares()
        with fork_lock:
            read, write = os.pipe()
            try:
                self.order("clear", fds=[write])
            finally:
                os.close(write)
        try:
            if not is_readable(read, GRACE * 5):
                self.kill_root()
        finally:
            os.close(read)

    def _request(self, runtime: bool) -> wire.Socket:
        with fork_lock:
            near, far = wire.pair()
            try:
                wire.ask_for_senders(near)
                self.order("call", runtime, fds=[far.fileno()])
            finally:
                far.close()
        return near

    def _drop_spares(self) -> None:
        spares, self._spares = getattr(self, "_spares", []), []
        for spare in spares:
            spare.close()

    def close(self) -> None:
        self._drop_spares()
        super().close()
