"""Blocking functions as an asyncio loop awaits them: each on a thread, and safe to cancel."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from jail.lifecycle.approval import Request

T = TypeVar("T")


def submit(function: Callable[[], T]) -> Future[T]:
    """On a thread of its own: the loop's executor may be full, and a call may take an hour."""
    executor = ThreadPoolExecutor(1, "pyjail-async")
    future = executor.submit(contextvars.copy_context().run, function)
    executor.shutdown(wait=False)
    return future


async def finish(function: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """For work that must not stop halfway. A cancellation waits for it, and then for `undo`."""
    future = submit(function)
    try:
        await _done(future)
    except asyncio.CancelledError:
        # On a thread, so that a second cancellation cuts short only the waiting.
        await _done(submit(lambda: undo(future.result()) if undo else future.result()))
        raise
    return future.result()


async def interruptible(function: Callable[..., T], options: Mapping[str, Any]) -> T:
    """Await `function(**options)`, which takes `on_start`. A cancellation ends its program."""
    cancellation = _Cancellation(options)
    future = submit(lambda: function(**cancellation.options))
    try:
        await _done(future)
    except asyncio.CancelledError:
        # A call that has not started may be waiting for a person.
        if cancellation.cancel():
            await _done(future)
        raise
    return future.result()


async def _done(future: Future[Any]) -> None:
    """Unlike `wrap_future`, this never cancels the work, and leaves its exception as it is."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def notify(future: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(notify)
    await done.wait()


class _Cancellation:
    """Carries the loop's cancellation to one call, through the callbacks in `options`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._on_start, self._approve = options.get("on_start"), options.get("approve")
        if not (self._on_start is None or callable(self._on_start)):
            raise TypeError("on_start must be a function that takes one argument")
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._interrupt: Callable[[], None] | None = None
        self.options = {**options, "on_start": self._started}
        if self._approve:
            self.options["approve"] = self._ask

    def cancel(self) -> bool:
        """Return whether the program had started. If not, it is ended as soon as it does."""
        with self._lock:
            self._is_cancelled, interrupt = True, self._interrupt
        if interrupt:
            submit(interrupt)
        return interrupt is not None

    def _started(self, interrupt: Callable[[], None]) -> None:
        with self._lock:
            self._interrupt, is_cancelled = interrupt, self._is_cancelled
        if is_cancelled:
            interrupt()
        elif self._on_start:
            self._on_start(interrupt)

    def _ask(self, request: Request) -> object:
        """A yes that comes after the cancellation must start nothing."""
        answer = self._approve and not self._is_cancelled and self._approve(request)
        return not self._is_cancelled and answer
