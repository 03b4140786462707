"""The one thread that serves every jail of this process, and helpers for code that runs on it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import resource
import selectors
import socket
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_running: tuple[asyncio.AbstractEventLoop, selectors.EpollSelector] | None = None
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_inherited: list[object] = []


def shared_loop() -> asyncio.AbstractEventLoop:
    global _running
    with _lock:
        if _running is None:
            selector = selectors.EpollSelector()
            loop = asyncio.SelectorEventLoop(selector)
            threading.Thread(target=loop.run_forever, name="pyjail-gateway", daemon=True).start()
            _running = loop, selector
        return _running[0]


def own(sock: socket.socket) -> socket.socket:
    """Make `sock` fit for the loop, and see that a forked child does not keep it open."""
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def own_if_room(sock: socket.socket) -> socket.socket:
    """Like `own`, but a jail's connections must leave a quarter of our descriptors free."""
    # The kernel hands out the lowest free number, so a high one means that the table is filling.
    if sock.fileno() >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:
        sock.close()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return own(sock)


def _forget_after_fork() -> None:
    global _lock, _running
    _lock = threading.Lock()
    if _running is not None:
        # The epoll set is shared with the parent, so no clean-up code here may ever reach it.
        _inherited.append(_running)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), _running[1].fileno(), inheritable=False)
        _running = None
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_forget_after_fork)


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    await _ready(descriptor, loop.add_reader, loop.remove_reader)


async def writable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    await _ready(descriptor, loop.add_writer, loop.remove_writer)


async def _ready(
    descriptor: int, add: Callable[..., object], remove: Callable[..., object]
) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but a call that never returns cannot hold up the caller's exit."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[[Any], None], value: object) -> None:
        if not result.done():
            setter(value)

    def work() -> None:
        try:
            loop.call_soon_threadsafe(deliver, result.set_result, function(*args))
        except Exception as error:
            loop.call_soon_threadsafe(deliver, result.set_exception, error)

    threading.Thread(target=work, name="pyjail-gateway-call", daemon=True).start()
    return await result


@contextlib.asynccontextmanager
async def running(*jobs: Coroutine[Any, Any, T]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Run `jobs` during the block. They have ended before it is left and their sockets close."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def alongside(main: Coroutine[Any, Any, None], side: Coroutine[Any, Any, None]) -> None:
    """Run both until `main` ends or either fails."""
    async with running(main, side) as tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        await tasks[0]


async def both(one: Coroutine[Any, Any, object], other: Coroutine[Any, Any, object]) -> None:
    """Run both until both end or either fails."""
    async with running(one, other) as tasks:
        await asyncio.gather(*tasks)


def is_current(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether this is `loop`'s own thread, which must never wait for it."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
