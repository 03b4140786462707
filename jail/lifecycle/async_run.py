"""A run as an asyncio loop sees it. Other threads start and end it, so the loop never waits."""

from __future__ import annotations

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import IO, Any, TypeVar

from jail.lifecycle.async_calls import submit
from jail.lifecycle.background import Background
from jail.lifecycle.collector import Collector
from jail.stdio.relay import CHUNK

Started = TypeVar("Started", bound="subprocess.Popen[bytes]")

# The loop holds its generators weakly, and collecting one of these would kill its run.
_shutdown_hooks: set[AsyncGenerator[None, None]] = set()


async def start_in_thread(start: Callable[[], Started]) -> Started:
    """If the wait is cancelled, the program is killed as soon as it has started."""
    starting = submit(start)
    try:
        return await asyncio.wrap_future(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(_abandon)
        raise


def _abandon(starting: Future[Started]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        popen = starting.result()
        popen.kill()
        for file in filter(None, (popen.stdin, popen.stdout, popen.stderr)):
            file.close()


class AsyncRun:
    """A background run's pipes as asyncio streams, and its end as an asyncio event."""

    def __init__(self, background: Background) -> None:
        self.ended = asyncio.Event()
        self.stdin: asyncio.StreamWriter | None = None
        self.stdout: asyncio.StreamReader | None = None
        self.stderr: asyncio.StreamReader | None = None
        self._background = background
        self._transports: list[asyncio.BaseTransport] = []
        self._shutdown_hook = self._kill_at_shutdown()

    async def connect(self, files: list[IO[Any] | None], limit: int) -> None:
        """Attach the pipes for 0, 1 and 2 to the running loop. On failure the run is killed."""
        loop, (stdin, stdout, stderr) = asyncio.get_running_loop(), files
        try:
            await anext(self._shutdown_hook)
            _shutdown_hooks.add(self._shutdown_hook)
            self._background.when_done(lambda: self._notify(loop))
            self.stdin = await self._writer(stdin) if stdin else None
            self.stdout = await self._reader(stdout, limit) if stdout else None
            self.stderr = await self._reader(stderr, limit) if stderr else None
        except BaseException:
            self._background.run.jailed.kill()
            self.close_pipes()
            raise

    async def _writer(self, file: IO[Any]) -> asyncio.StreamWriter:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, file)
        self._transports.append(transport)
        return asyncio.StreamWriter(transport, protocol, None, loop)

    async def _reader(self, file: IO[Any], limit: int) -> asyncio.StreamReader:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_read_pipe(lambda: protocol, file)
        self._transports.append(transport)
        return reader

    async def _kill_at_shutdown(self) -> AsyncGenerator[None, None]:
        """A loop has no hook for its shutdown, but it does close its asynchronous generators."""
        try:
            yield
        finally:
            if not self.ended.is_set():
                self._background.run.jailed.kill()
                await self.ended.wait()
                self.close_pipes()

    def _notify(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.call_soon_threadsafe(self._on_end)
        except RuntimeError:  # the loop has been closed
            _shutdown_hooks.discard(self._shutdown_hook)

    def _on_end(self) -> None:
        self.ended.set()
        _shutdown_hooks.discard(self._shutdown_hook)
        with contextlib.suppress(StopIteration, RuntimeError):
            self._shutdown_hook.aclose().send(None)

    async def communicate(self, data: bytes) -> Collector:
        """Send `data`, and collect the output until both pipes have ended."""
        collector = Collector(self._background.run)

        async def feed() -> None:
            if self.stdin:
                with contextlib.suppress(ConnectionError):
                    self.stdin.write(data)
                    await self.stdin.drain()
                self.stdin.close()

        async def collect(number: int, reader: asyncio.StreamReader | None) -> None:
            while reader and (piece := await reader.read(CHUNK)) and collector.add(number, piece):
                pass

        await asyncio.gather(feed(), collect(1, self.stdout), collect(2, self.stderr))
        return collector

    def close_pipes(self) -> None:
        for transport in self._transports:
            transport.close()
