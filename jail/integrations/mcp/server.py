"""The tools of `pyjail mcp`. None takes a policy, and none writes to the host.

The docstrings of the tools are what the model reads.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Iterator
from typing import Annotated

from jail import STDOUT, JailError, Sandbox
from jail.integrations.extras import needs
from jail.sandbox.cells.report import MAX_IMAGE, PNG
from jail.sandbox.cells.session import MAX_CODE

with needs("mcp"):
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import (
        CallToolResult,
        ContentBlock,
        InputRequiredResult,
        TextContent,
        ToolAnnotations,
    )
    from pydantic import Field

    from jail.integrations.commands import (
        Commands,
        cancellable,
        clipped,
        in_thread,
        printable,
        remarks,
        shell,
        with_remarks,
    )
    from jail.integrations.mcp.questions import Questions

MAX_TEXT = 32 << 10  # bytes of one answer
_MAX_MESSAGE = 2000  # bytes
MAX_SNAPSHOTS = 1000  # they are stored on the host, outside the sandbox's disk limit
Seconds = Annotated[float, Field(gt=0, le=86400, description="Seconds until it is stopped.")]

_INSTRUCTIONS = """\
These tools act in one sandbox. Its workspace is the current folder, where relative paths start.
Files, /tmp and background processes last from call to call. The user has fixed its limits and its
network access, and reviews changes to the workspace afterwards."""


class Tools:
    def __init__(self, sandbox: Sandbox, approves: bool) -> None:
        self._sandbox = sandbox
        self._questions = Questions(approves)
        self._commands = Commands(sandbox, self._questions.approve)
        self._cell_turn = asyncio.Lock()  # a cell that is cancelled while it waits never starts

    async def run_shell(
        self, context: Context, command: str, timeout: Seconds = 120
    ) -> CallToolResult | InputRequiredResult:
        """Run a shell command in the workspace, and return its output and errors together.

        Each call is a new shell, with no input. `server &` keeps running after the call.
        """
        return await self._questions.during(context, lambda: self._shell(command, timeout))

    async def _shell(self, command: str, timeout: float) -> CallToolResult:
        with _told_to_the_model():
            argv = shell(_checked(command))
            done = await self._commands.run_async(argv, stderr=STDOUT, timeout=timeout)
        said = remarks(done.receipt) + ([f"exit status {done.status}"] if done.status else [])
        return _answer(done.stdout, said, failed=done.status != 0)

    async def run_python(
        self, context: Context, code: str, timeout: Seconds = 120
    ) -> CallToolResult | InputRequiredResult:
        """Run Python code. Variables and imports last from call to call, as in a notebook.

        Returns what it printed, the value of its last expression, and any matplotlib figures.
        `display()` and top-level `await` work; `%` and `!` lines do not.
        """
        return await self._questions.during(context, lambda: self._python(code, timeout))

    async def _python(self, code: str, timeout: float) -> CallToolResult:
        run, approve = self._sandbox.run_python, self._questions.approve
        with _told_to_the_model():
            async with self._cell_turn:
                cell = await cancellable(
                    lambda arm: run(code, timeout, stderr=STDOUT, approve=approve, on_start=arm)
                )
        text = cell.stdout + cell.stderr + ("" if cell.value is None else f"{cell.value}\n")
        if cell.error and cell.receipt.reason == "exited" and cell.error not in cell.notes:
            text += cell.error  # the remarks tell of any other ending
        said = remarks(cell.receipt) + cell.notes
        return _answer(text.encode(), said, failed=cell.error is not None, images=cell.images)

    async def read_file(self, path: str) -> CallToolResult:
        """Read a text file or a PNG image. For the middle of a long file, use `sed -n`."""
        with _told_to_the_model():
            data = await in_thread(lambda: self._sandbox.read_file(path))
        if data.startswith(PNG) and len(data) <= MAX_IMAGE:
            return _answer(b"", ["a PNG image"], images=[data])
        if b"\0" in data[:MAX_TEXT]:
            return _answer(b"", [f"a binary file of {_length(data)}"])
        return _answer(data, [] if data else ["an empty file"])

    async def write_file(self, path: str, content: str) -> CallToolResult:
        """Create or replace a text file, making its folders."""
        with _told_to_the_model():
            data = content.encode()
            await in_thread(lambda: self._sandbox.write_file(path, data))
        return _answer(b"", [f"wrote {_length(data)}"])

    async def diff(self, since: str = "") -> CallToolResult:
        """Show how the workspace differs from the user's copy, or from the snapshot `since`."""
        with _told_to_the_model():
            patch = await in_thread(lambda: self._sandbox.changes(since or None).diff())
        return _answer(patch.encode(errors="surrogateescape"), [] if patch else ["no changes"])

    async def snapshot(self, label: str = "") -> CallToolResult:
        """Save the workspace's files (not variables or /tmp), for `rollback` and `diff`."""
        with _told_to_the_model():
            if len(self._sandbox.snapshots()) >= MAX_SNAPSHOTS:
                raise JailError(f"this sandbox has {MAX_SNAPSHOTS} snapshots; go on without more")
            made = await in_thread(lambda: self._sandbox.snapshot(label or None))
        return _answer(f"snapshot {made.id}".encode(), [])

    async def rollback(self, snapshot: str) -> CallToolResult:
        """Restore the workspace to a snapshot, given by id or label. This ends every process.

        /tmp and HOME are kept, unless the snapshot needs their room. The files as they are now
        are first kept in a snapshot of their own.
        """
        with _told_to_the_model():
            kept = await in_thread(lambda: self._sandbox.rollback(snapshot))
        said = ["rolled back: processes ended, and Python's variables are gone"]
        if kept:
            said.append(f"the work from before the rollback is kept in the snapshot {kept.id}")
        return _answer(b"", said)


def serve(sandbox: Sandbox, approves: bool) -> None:
    """On standard input and output, until the client closes them."""
    server = MCPServer("pyjail", instructions=_INSTRUCTIONS, log_level="WARNING")
    tools = Tools(sandbox, approves)
    reading = (tools.read_file, tools.diff)
    writing = (tools.run_shell, tools.run_python, tools.write_file, tools.snapshot, tools.rollback)
    for tool in (*writing, *reading):
        hints = ToolAnnotations(read_only_hint=tool in reading)
        server.add_tool(tool, description=inspect.getdoc(tool), annotations=hints)
    server.run("stdio")


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    """Turn errors into `ToolError`, since the SDK hides the text of any other exception."""
    try:
        yield
    except (JailError, OSError, ValueError) as error:
        raise ToolError(_shortened(str(error))) from None


def _length(data: bytes) -> str:
    return "1 byte" if len(data) == 1 else f"{len(data)} bytes"


def _shortened(message: str) -> str:
    return clipped(printable(message).encode(), _MAX_MESSAGE)


def _checked(code: str) -> str:
    if len(code.encode()) > MAX_CODE:
        raise ValueError("the code is over 128K; save it with write_file, and run the file")
    return code


def _answer(
    output: bytes, said: list[str], *, failed: bool = False, images: list[bytes] | None = None
) -> CallToolResult:
    try:
        output.decode()
    except UnicodeDecodeError:  # written back as it is shown, the text would be damaged
        said = ["bytes that are not UTF-8 are shown as U+FFFD", *said]
    text = with_remarks(clipped(output, MAX_TEXT), said) or "[no output]"
    content: list[ContentBlock] = [TextContent(type="text", text=text)]
    content += [Image(data=image).to_image_content() for image in images or ()]
    return CallToolResult(content=content, is_error=failed)
