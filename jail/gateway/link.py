"""What the code serving one jail's connections has to hand."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jail.gateway.budget import Totals
from jail.gateway.rates import Window
from jail.gateway.refusal import Refusal
from jail.receipt import Event

if TYPE_CHECKING:
    from jail.gateway.gateway import Gateway

Approve = Callable[[str, str, tuple[str, ...]], bool]

MAX_TARGET = 1024
MAX_DETAIL = 16 * 1024


class Link:
    """Used on the loop's thread, so that a check and the charge after it cannot be parted."""

    def __init__(self, gateway: Gateway, emit: Callable[[Event], None], approve: Approve) -> None:
        self.gateway = gateway
        self.approve = approve
        self.totals = Totals()
        self._emit: Callable[[Event], None] | None = emit
        self.owing: set[asyncio.Task[Any]] = set()

    def record(self, kind: str, target: str, allowed: bool = True, **details: Any) -> None:
        if emit := self._emit:
            emit(Event(time.time(), kind, target[:MAX_TARGET], allowed, 1, details or None))

    def deny(self, kind: str, target: str, refusal: Refusal) -> None:
        self.record(kind, target, False, cause=refusal.cause, reason=str(refusal)[:MAX_TARGET])

    def mute(self) -> None:
        self._emit = None

    def charge(self, requests: int = 0, upload: int = 0, spend: float = 0.0) -> None:
        self.gateway.ledger.charge(self.totals, requests, upload, spend)

    def admit(self, window: Window, upload: int, cost: float) -> None:
        """Take one request from a rate and from the budget, or from neither."""
        window.check()
        self.charge(1, upload, cost)
        window.use()

    def debt(self) -> Debt:
        return Debt(self.owing)


class Debt:
    """Whether one connection still holds something that the jail sent.

    A program may write and exit at once. Closing a session waits a moment for such connections,
    and for no others.
    """

    def __init__(self, owing: set[asyncio.Task[Any]]) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._owing, self._task = owing, task

    def incur(self) -> None:
        self._owing.add(self._task)

    def settle(self) -> None:
        self._owing.discard(self._task)


def excerpt(data: bytes) -> str:
    """As much of a body as an event keeps."""
    return data[:MAX_DETAIL].decode(errors="backslashreplace")
