"""The caller's end of one jail: its sockets, and the descriptors that its init has sent."""

from __future__ import annotations

import _signal
import _socket
import _thread
import fcntl

from jail.kernel import descriptors, handles
from jail.kernel.waiting import GRACE, is_readable
from jail.launcher import wire
from jail.launcher.meters import Meters
from jail.launcher.spec import Watch, pack_mounts
from jail.runners.failures import SetupFailure, expect

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Sequence
    from io import FileIO
    from typing import Any

    from jail.kernel.descriptors import Descriptor
    from jail.launcher.spec import Mount
    from jail.runners.enforcement import Enforcement
    from jail.runners.helpers import Supervisor


class JailConnection:
    """A socket to a jail's init, and one to the supervisor. It is safe from any thread.

    If Ctrl-C makes the caller drop it unclosed, each descriptor closes as it is collected.
    """

    def __init__(self, channel: wire.Socket, enforcement: Enforcement, supervisor: Supervisor):
        self.enforcement, self._channel = enforcement, channel
        self._supervisor: Supervisor | None = supervisor
        self._watched: wire.Socket | None = None  # on which the supervisor reports
        self._lock = _thread.RLock()  # a signal handler may come back in
        self._fds: list[Descriptor | FileIO] = []  # the owners of all the numbers below
        ready = expect(channel, "ready")
        fds = [self._hold(held) for held in ready.fds]
        self._meters = Meters(dict(zip(ready[1:], fds, strict=True)))
        self._init, self.layer = fds[:2]  # a pidfd, and where the workspace's writes go
        self.init_pid = ready.pid  # killing it ends the run
        self._cgroup_lock = self._meters.fds.pop("lock", None)

    def order(self, *message: Any, fds: Sequence[int] = ()) -> None:
        with self._lock:
            try:
                wire.order(self._channel, *message, fds=fds)
            except (BrokenPipeError, ConnectionResetError):
                pass  # a dying init closes its socket well before its pidfd says so
            except OSError:
                if fds and self._fds and not is_readable(self._init):
                    raise  # otherwise the jail has gone, and its socket says so

    def mount(self, mounts: tuple[Mount, ...]) -> None:
        """The last of the jail's mounts. Follow it with `await_ready`."""
        self.order("mount", pack_mounts(mounts))

    def await_ready(self) -> None:
        expect(self._channel, "mounted")

    def _watch(self, watch: Watch) -> None:
        """From here on the limits hold, whatever becomes of the caller or of init."""
        assert self._supervisor is not None
        if watch.sampled:
            self._meters.fds["usage"] = self._hold(descriptors.memfd("pyjail-usage"))
        self._watched = self._supervisor.watch(watch, self._meters.fds)

    def _limits(self, deadline: float | None, counted: dict[str, int]) -> Watch:
        setup = self.enforcement.setup
        limits = setup.memory, setup.processes, setup.cpus, setup.cpu_time, setup.disk
        return Watch(self.init_pid, deadline, *limits, setup.sampled, counted, "run", 0)

    def _hold(self, held: Descriptor | FileIO) -> int:
        """Returns its number, which is valid for as long as `is_open`."""
        self._fds.append(held)
        return held.fileno()

    def make_socket(self, family: int, kind: int) -> socket.socket:
        """A socket that belongs to the jail's network namespace."""
        import socket

        near, far = wire.pair()
        try:
            self.order("socket", int(family), int(kind), fds=[far.fileno()])
            far.close()
            near.settimeout(GRACE * 5)
            held = expect(near, "socket").fds[0]
            # `socket.socket(fileno=...)` runs bytecode before it owns the number.
            made = socket.socket(socket.AF_UNIX)
            _socket.socket.close(made)  # its own `close` would mark the object as closed for good
            descriptors.move_into(made, held)
            return made
        except SetupFailure as failure:
            raise OSError(failure.code, f"cannot {failure.what}") from None
        finally:
            near.close()
            far.close()

    def check_room(self, files: int, size: int) -> None:
        """Told how much of the workspace has been copied. A tmpfs says itself when it is full."""

    def kill_init(self) -> None:
        """Returns when all below it are gone too, since PID 1 is the last to leave."""
        self._signal(self._init, _signal.SIGKILL)
        is_readable(self._init, GRACE)

    def _signal(self, pidfd: int, number: int) -> None:
        with self._lock:
            try:
                if self._fds:
                    handles.pidfd_send_signal(pidfd, number)
            except ProcessLookupError:
                pass

    def is_open(self) -> bool:
        return bool(self._fds)

    def close(self) -> None:
        """Whatever still runs is ended."""
        with self._lock:
            # Closing alone would not do, if a child that was forked meanwhile has copies.
            if self._fds and self._cgroup_lock is not None:
                fcntl.flock(self._cgroup_lock, fcntl.LOCK_UN)
            if self._fds:
                self._channel.shutdown(_socket.SHUT_RDWR)
            self._let_go()

    def disown(self) -> None:
        """In a forked child, where the lock may be held by a thread that is not there."""
        self._lock = _thread.RLock()
        self._let_go()

    def _let_go(self) -> None:
        fds, self._fds = self._fds, []  # in one step, so that it is never half open
        for held in fds:
            held.close()
        for channel in (self._watched, self._channel):
            if channel:
                channel.close()
        self._supervisor = None
