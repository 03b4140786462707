"""The asyncio pair. Starting and ending happen on other threads, so the loop never waits."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Unpack

from jail.api.arguments import Command, Path
from jail.api.collect import Collector
from jail.api.popen import Popen, popen_in
from jail.lifecycle.run_context import RunContext
from jail.stdio.relay import CHUNK

if TYPE_CHECKING:
    from jail.api.signatures import Spawn
    from jail.receipt import Receipt
    from jail.workspace.changes import Changes

_LIMIT = 1 << 16  # asyncio's own default
_guards: set[AsyncGenerator[None, None]] = set()


class Process(asyncio.subprocess.Process):
    """Like `asyncio.subprocess.Process`, with `.receipt` and `.changes` once it has ended."""

    def __init__(self, popen: Popen[bytes]) -> None:
        self._popen, self.pid = popen, popen.pid
        self.stdin = self.stdout = self.stderr = None
        self._ended = asyncio.Event()
        self._pipes: list[asyncio.BaseTransport] = []

    async def _connect(self, limit: int) -> None:
        loop, popen = asyncio.get_running_loop(), self._popen
        # The loop closes its asynchronous generators when it shuts down, and tells nobody else.
        self._guard = guard = self._until_shutdown()
        await anext(guard)
        _guards.add(guard)
        popen._background.when_done(lambda: self._tell(loop))
        if popen.stdin:
            flow = asyncio.StreamReaderProtocol(asyncio.StreamReader())
            pipe, _ = await loop.connect_write_pipe(lambda: flow, popen.stdin)
            self.stdin = asyncio.StreamWriter(pipe, flow, None, loop)
            self._pipes.append(pipe)
        self.stdout = await self._reader(popen.stdout, limit)
        self.stderr = await self._reader(popen.stderr, limit)

    async def _reader(self, file: Any, limit: int) -> asyncio.StreamReader | None:
        if file is None:
            return None
        reader = asyncio.StreamReader(limit)
        loop = asyncio.get_running_loop()
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), file)
        self._pipes.append(pipe)
        return reader

    async def _until_shutdown(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if not self._ended.is_set():
                self._popen.kill()
                await self._ended.wait()
                self._close_pipes()

    def _tell(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.call_soon_threadsafe(self._on_end)
        except RuntimeError:  # the loop has been closed
            _guards.discard(self._guard)

    def _on_end(self) -> None:
        self._ended.set()
        _guards.discard(self._guard)
        with contextlib.suppress(StopIteration, RuntimeError):
            self._guard.aclose().send(None)

    def _close_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def __repr__(self) -> str:
        return f"<jail.Process {self.pid}>"

    @property
    def returncode(self) -> int | None:
        return self._popen._background.returncode() if self._ended.is_set() else None

    @property
    def receipt(self) -> Receipt | None:
        return self._popen.receipt

    @property
    def changes(self) -> Changes | None:
        return self._popen.changes

    async def wait(self) -> int:
        await self._ended.wait()
        return self._popen.wait()

    def send_signal(self, signal: int) -> None:
        if self._ended.is_set():
            raise ProcessLookupError
        self._popen.send_signal(signal)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def communicate(self, input: Any = None) -> tuple[bytes, bytes]:
        collector = Collector(self._popen._run)

        async def feed() -> None:
            if self.stdin:
                with contextlib.suppress(ConnectionError):
                    self.stdin.write(input or b"")
                    await self.stdin.drain()
                self.stdin.close()

        async def collect(number: int, reader: asyncio.StreamReader | None) -> None:
            while reader and (data := await reader.read(CHUNK)) and collector.add(number, data):
                pass

        await asyncio.gather(feed(), collect(1, self.stdout), collect(2, self.stderr))
        await self.wait()
        self._close_pipes()
        results: Any = self.stdout and collector.output(1), self.stderr and collector.output(2)
        collector.check_whole(*results)
        return results[0], results[1]


async def _create(args: Command, limit: int, shell: bool, options: dict[str, Any]) -> Process:
    if options.pop("shell", shell) != shell:
        raise ValueError(f"shell must be {shell}")
    for name in ("text", "universal_newlines", "encoding", "errors", "bufsize"):
        if options.get(name):
            raise ValueError(f"{name} must be left out: the streams of asyncio carry bytes")
    if limit <= 0:
        raise ValueError("Limit cannot be <= 0")
    options |= {"shell": shell, "bufsize": 0}

    def start() -> Popen[bytes]:
        return popen_in(RunContext(options.pop("policy", None)), args, options)

    # A thread of its own: an approval may take minutes, and the loop's executor may be full.
    executor = ThreadPoolExecutor(1, "pyjail-start")
    starting = executor.submit(start)
    executor.shutdown(wait=False)
    try:
        process = Process(await asyncio.wrap_future(starting))
    except asyncio.CancelledError:
        starting.add_done_callback(_abandon)
        raise
    try:
        await process._connect(limit)
    except BaseException:
        process._popen.kill()
        process._close_pipes()
        raise
    return process


def _abandon(starting: Future[Popen[bytes]]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        popen = starting.result()
        popen.kill()
        for file in filter(None, (popen.stdin, popen.stdout, popen.stderr)):
            file.close()


async def create_subprocess_exec(
    program: Path, *args: Path, limit: int = _LIMIT, **options: Unpack[Spawn]
) -> Process:
    """Like `asyncio.create_subprocess_exec`, in a jail."""
    return await _create([program, *args], limit, False, dict(options))


async def create_subprocess_shell(
    cmd: str | bytes, *, limit: int = _LIMIT, **options: Unpack[Spawn]
) -> Process:
    """Like `asyncio.create_subprocess_shell`, in a jail."""
    if not isinstance(cmd, str | bytes):
        raise ValueError("cmd must be a string")
    return await _create(cmd, limit, True, dict(options))
