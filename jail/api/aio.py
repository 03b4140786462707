"""`create_subprocess_exec` and `create_subprocess_shell`, as asyncio has them."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from jail.api.arguments import Command, Path
from jail.api.popen import Popen
from jail.lifecycle.async_run import AsyncRun, start_in_thread

if TYPE_CHECKING:
    from jail.api.signatures import Spawn
    from jail.receipt import Receipt
    from jail.workspace.changes import Changes

LIMIT = 1 << 16  # asyncio's own default


class Process(asyncio.subprocess.Process):
    """Like `asyncio.subprocess.Process`, with `.receipt` and `.changes` once it has ended."""

    def __init__(self, popen: Popen[bytes], run: AsyncRun) -> None:
        self._popen, self._run, self.pid = popen, run, popen.pid
        self.stdin, self.stdout, self.stderr = run.stdin, run.stdout, run.stderr

    def __repr__(self) -> str:
        return f"<jail.Process {self.pid}>"

    @property
    def returncode(self) -> int | None:
        return self._popen._background.returncode() if self._run.ended.is_set() else None

    @property
    def receipt(self) -> Receipt | None:
        return self._popen.receipt

    @property
    def changes(self) -> Changes | None:
        return self._popen.changes

    async def wait(self) -> int:
        await self._run.ended.wait()
        return self._popen.wait()

    def send_signal(self, signal: int) -> None:
        if self._run.ended.is_set():
            raise ProcessLookupError
        self._popen.send_signal(signal)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def communicate(self, input: Any = None) -> tuple[bytes, bytes]:
        collector = await self._run.communicate(input or b"")
        await self.wait()
        self._run.close_pipes()
        results: Any = self.stdout and collector.output(1), self.stderr and collector.output(2)
        collector.check_whole(*results)
        return results[0], results[1]


async def create(
    start: Callable[..., Popen[Any]],
    args: Command,
    limit: int,
    shell: bool,
    options: dict[str, Any],
) -> Process:
    """`start` is `Popen`, or a sandbox's."""
    if shell and not isinstance(args, str | bytes):
        raise ValueError("cmd must be a string")
    if options.pop("shell", shell) != shell:
        raise ValueError(f"shell must be {shell}")
    for name in ("text", "universal_newlines", "encoding", "errors", "bufsize"):
        if options.get(name):
            raise ValueError(f"{name} must be left out: the streams of asyncio carry bytes")
    if limit <= 0:
        raise ValueError("Limit cannot be <= 0")
    options |= {"shell": shell, "bufsize": 0}
    popen = await start_in_thread(lambda: start(args, **options))
    run = AsyncRun(popen._background)
    await run.connect(popen._pipes.files, limit)
    return Process(popen, run)


async def create_subprocess_exec(
    program: Path, *args: Path, limit: int = LIMIT, **options: Unpack[Spawn]
) -> Process:
    """Like `asyncio.create_subprocess_exec`, in a jail."""
    return await create(Popen, [program, *args], limit, False, dict(options))


async def create_subprocess_shell(
    cmd: str | bytes, *, limit: int = LIMIT, **options: Unpack[Spawn]
) -> Process:
    """Like `asyncio.create_subprocess_shell`, in a jail."""
    return await create(Popen, cmd, limit, True, dict(options))
