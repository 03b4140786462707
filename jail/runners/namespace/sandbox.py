"""The caller's end of a sandbox's jail, which hands out one cell for each call."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from jail.forks import fork_lock
from jail.kernel.waiting import GRACE, is_readable
from jail.launcher import wire
from jail.runners.enforcement import Enforcement
from jail.runners.failures import SetupFailure
from jail.runners.jailed_process import JailConnection, JailedProcess
from jail.runners.namespace.spares import SPARES

Made = TypeVar("Made", bound=JailedProcess)
_ATTEMPTS = 4
_LEAST_CPU = 0.001  # seconds: a limit cannot be zero
# Seconds. The programs of an ordinary user can stop any helper but init, so no wait is endless.
_PATIENCE, _PATIENCE_WITH_A_SPARE, _NUDGE = 30.0, 2.0, 0.02


class _CallProcess(JailedProcess):
    def await_program(self) -> None:
        # An earlier call may have signalled it, and on a busy host it can be slow to die. Only a
        # fresh answer shows that it will not take that signal for this call's program.
        wire.order_unless_gone(self._program, "ready?")
        self._wake()
        super().await_program()

    def await_exec(self) -> None:
        self._wake()
        super().await_exec()

    def _wake(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        self._signal(self._root, signal.SIGCONT)
        while not is_readable(self._program.fileno(), _NUDGE):
            if time.monotonic() > deadline:
                raise SetupFailure("start a call while the sandbox's programs stop it", cause="")
            self._signal(self._program_fd, signal.SIGCONT)


class SandboxConnection(JailConnection):
    def __init__(self, channel: wire.Socket, enforcement: Enforcement) -> None:
        super().__init__(channel, enforcement)
        self.disk = f"/proc/self/fd/{self._fds[2]}"  # its private folders, from the host
        self.cpu_left = enforcement.setup.cpu_time  # as of the last `clear`
        self._spares: list[wire.Socket] = []
        self._spares_lock = threading.Lock()

    def is_alive(self) -> bool:
        return bool(self._fds) and not is_readable(self._root)

    def call(self) -> JailedProcess:
        """A cell for a call behind the jail's own walls. Raises SetupFailure."""
        return self.jailed(_CallProcess)

    def jailed(
        self, make: Callable[[wire.Socket, Enforcement], Made], *, runtime: bool = False
    ) -> Made:
        """With `runtime`, its program is a container runtime. Raises SetupFailure."""
        failure = SetupFailure()
        for _ in range(_ATTEMPTS):
            with self._spares_lock:
                channel = self._spares.pop(0) if self._spares and not runtime else None
            patience = _PATIENCE_WITH_A_SPARE if channel else _PATIENCE
            channel = channel or self._request(runtime)
            try:
                if is_readable(channel.fileno(), patience):
                    return make(channel, self.enforcement)
            except SetupFailure as error:
                failure = error
            channel.close()
        raise failure

    def refill(self) -> None:
        # A waiting program counts as one of the sandbox's processes.
        wanted = SPARES if (self.enforcement.setup.processes or 64) >= 64 else 0
        with self._spares_lock:
            try:
                while len(self._spares) < wanted and self.is_alive():
                    self._spares.append(self._request(False))
            except OSError:
                pass  # the next call asks again, and reports what is wrong

    def clear(self) -> None:
        """End every process in the sandbox, and return when they are gone."""
        with self._spares_lock:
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
            elif (used := os.read(read, 64)) and (limit := self.enforcement.setup.cpu_time):
                self.cpu_left = max(limit - float(used), _LEAST_CPU)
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
