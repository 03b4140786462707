"""One jail's listening sockets and the connections that they accept, within bounds."""

from __future__ import annotations

import asyncio
import errno
import socket
import threading
import time
from collections.abc import Awaitable, Callable

from jail.gateway import loop
from jail.gateway.link import Link
from jail.gateway.streams import Stream, reset

Handler = Callable[[Stream], Awaitable[None]]

MAX_CONNECTIONS = 256
_PER_TURN = 32  # so that a flood on one socket leaves time for the others
_PAUSE = 0.1
_GRACE = 0.5
_GRACE_TO_CONNECT = 5.0
_IP_FREEBIND = 15


def bound(sock: socket.socket, address: str, port: int) -> socket.socket:
    try:
        # Without this, ended connections would hold a TCP port, and the jail could not run a DNS
        # server beside ours.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        sock.bind((address, port))
        if sock.type == socket.SOCK_STREAM:
            sock.listen(MAX_CONNECTIONS)
    except OSError:
        sock.close()
        raise
    return sock


class Listeners:
    """Sockets may be added from any thread before `start`. All else runs on the loop's thread."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.keep_delivering = False  # read while closing; any thread may clear it
        self._steps: dict[socket.socket, Callable[[], None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing: asyncio.Task[None] | None = None
        # Not an Event, whose lock a Ctrl-C can leave held. The loop would then hang in `set`.
        self._until_closed = threading.Lock()
        self._until_closed.acquire()

    def watch(self, sock: socket.socket, step: Callable[[], None]) -> None:
        """`step` takes one thing from `sock`, or raises BlockingIOError."""
        self._steps[loop.own(sock)] = step
        self._resume(sock)

    def serve(self, sock: socket.socket, name: str, handler: Handler) -> None:
        self.watch(sock, lambda: self._accept(sock, name, handler))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for sock in self._steps:
            self._resume(sock)

    def _resume(self, sock: socket.socket) -> None:
        if self._loop and sock in self._steps:
            self._loop.add_reader(sock.fileno(), self._take, sock, _PER_TURN)

    def _take(self, sock: socket.socket, most: int) -> None:
        assert self._loop is not None
        try:
            for _ in range(most):
                self._steps[sock]()
        except BlockingIOError:
            pass
        except OSError:  # out of descriptors, most likely; trying again at once would spin
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(_PAUSE, self._resume, sock)

    def _accept(self, listener: socket.socket, name: str, handler: Handler) -> None:
        sock = listener.accept()[0]
        try:
            if len(self._tasks) >= MAX_CONNECTIONS:
                raise OSError(errno.EMFILE, "too many connections")
            stream = Stream(loop.own_if_room(sock))
        except OSError:
            reset(sock)
            self._link.record("limit", "connections", False, host=name)
            return
        task = asyncio.create_task(self._handle(name, handler, stream))
        self._tasks.add(task)
        self._link.pending.add(task)
        task.add_done_callback(lambda _: self._finished(task, stream))

    async def _handle(self, name: str, handler: Handler, stream: Stream) -> None:
        try:
            await handler(stream)
        except asyncio.CancelledError:
            if asyncio.current_task() in self._link.pending and stream.has_unread():
                self._link.report_undelivered(name)  # its server was never reached
                reset(stream.sock)
            raise
        except OSError:  # either side may vanish at any moment
            reset(stream.sock)
        except Exception as error:  # asyncio would print the message, which may quote a secret
            reset(stream.sock)
            self._link.record("connect", name, False, cause="fault", reason=type(error).__name__)

    def _finished(self, task: asyncio.Task[None], stream: Stream) -> None:
        stream.close()
        self._tasks.discard(task)
        self._link.pending.discard(task)

    def remove(self, sock: socket.socket) -> None:
        """Close `sock`, after taking what is already waiting on it."""
        if self._loop:
            self._take(sock, MAX_CONNECTIONS)
            self._loop.remove_reader(sock.fileno())
        del self._steps[sock]
        sock.close()

    def remove_all(self) -> None:
        while self._steps:  # answering a last lookup can add one
            self.remove(next(iter(self._steps)))

    def begin_closing(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
            self._closing.add_done_callback(lambda _: self._until_closed.release())

    def wait_closed(self, seconds: float) -> bool:
        """Call this from any thread but the loop's. Returns whether the closing has finished."""
        if self._closing and self._closing.done():
            return True
        return self._until_closed.acquire(timeout=seconds)

    async def _close(self) -> None:
        link, began = self._link, time.monotonic()
        link.is_closing = True
        self.remove_all()
        while link.pending:
            waited = time.monotonic() - began
            # A program that gave up on a silent host must not be made to wait for it after all.
            may_succeed = waited < _GRACE_TO_CONNECT or link.pending & link.connected
            if waited >= _GRACE and not (self.keep_delivering and may_succeed):
                break
            await asyncio.wait(link.pending, timeout=0.002 if waited < _GRACE else _PAUSE)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
