"""`AsyncInterpreter`: an `Interpreter` for asyncio."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from jail.api.arguments import Path
from jail.api.async_resource import AsyncResource
from jail.api.interpreter import Interpreter
from jail.lifecycle.async_calls import interruptible
from jail.policy import Policy

if TYPE_CHECKING:
    from jail.api.async_signatures import CodeFunction, FileFunction


class AsyncInterpreter(AsyncResource[Interpreter]):
    """An `Interpreter` whose methods are awaited. Cancelling a call ends its processes.

    Open it with `async with` or `await`.
    """

    def __init__(
        self,
        preload: Iterable[str] = (),
        python: Path = sys.executable,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(partial(Interpreter, preload, python, policy))

    if TYPE_CHECKING:
        run: CodeFunction
        run_file: FileFunction
    else:

        async def run(self, code, args=(), **options):
            """Like `Interpreter.run`."""
            return await interruptible(partial(self._blocking.run, code, args), options)

        async def run_file(self, path, args=(), **options):
            """Like `Interpreter.run_file`."""
            return await interruptible(partial(self._blocking.run_file, path, args), options)
