"""What `AsyncSandbox` and `AsyncInterpreter` share: opening and closing off the loop's thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, Self, TypeVar

from jail import errors
from jail.lifecycle.async_calls import finish


class Closable(Protocol):
    def close(self) -> None: ...


Blocking = TypeVar("Blocking", bound=Closable)


class AsyncResource(Generic[Blocking]):
    """Wraps a blocking object, which `await` or `async with` makes."""

    def __init__(self, make: Callable[[], Blocking]) -> None:
        self._make = make
        self._made: Blocking | None = None
        self._opening = asyncio.Lock()

    @property
    def _blocking(self) -> Blocking:
        if self._made is None:
            name = type(self).__name__
            raise errors.JailError(
                f"this {name} is not open yet; use `async with jail.{name}(...)`, or await it"
            )
        return self._made

    async def __aenter__(self) -> Self:
        async with self._opening:
            if self._made is None:
                self._made = await finish(self._make, undo=lambda made: made.close())
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """As the blocking class's `close`. It runs to its end even if it is cancelled."""
        async with self._opening:
            if self._made is not None:
                await finish(self._made.close)

    async def __aexit__(self, *details: object) -> None:
        await self.close()
