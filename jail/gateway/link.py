"""The state that one jail's connections share: its events, its usage and its unsent data."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from jail.gateway.budget import BudgetMeter, Totals
from jail.gateway.dial import Dialer
from jail.gateway.rates import Window
from jail.gateway.refusal import Refusal
from jail.gateway.routes import Routes
from jail.gateway.secrets import Vault
from jail.gateway.streams import Stream, reset
from jail.receipt import Event

if TYPE_CHECKING:
    from jail.gateway.authority import Authority

Approve = Callable[[str, str, tuple[str, ...]], bool | None]  # None: there is nobody to ask

MAX_TARGET = 1024
MAX_DETAIL = 16 * 1024


class Shared(Protocol):
    """The parts of a `Gateway` that the connections of all its jails use."""

    meter: BudgetMeter
    routes: Routes
    vault: Vault
    dialer: Dialer
    authority: Authority | None
    writable: set[str]


class Link:
    """Use it only on the loop's thread, so that nothing comes between a check and its charge."""

    def __init__(self, gateway: Shared, emit: Callable[[Event], None], approve: Approve) -> None:
        self.gateway = gateway
        self.approve = approve
        self.totals = Totals()
        self._emit: Callable[[Event], None] | None = emit
        self.pending: set[asyncio.Task[Any]] = set()  # connections that hold data from the jail
        self.connected: set[asyncio.Task[Any]] = set()  # those with a peer to deliver to
        self.is_closing = False
        self.undelivered: list[str] = []  # a message for each connection that lost data

    def record(self, kind: str, target: str, allowed: bool = True, **details: Any) -> None:
        if emit := self._emit:
            emit(Event(time.time(), kind, target[:MAX_TARGET], allowed, 1, details or None))

    def deny(self, kind: str, target: str, refusal: Refusal) -> None:
        self.record(kind, target, False, cause=refusal.cause, reason=str(refusal)[:MAX_TARGET])

    def mute(self) -> None:
        self._emit = None

    def charge(self, requests: int = 0, upload: int = 0, spend: float = 0.0) -> None:
        self.gateway.meter.charge(self.totals, requests, upload, spend)

    def admit(self, window: Window, upload: int, cost: float) -> None:
        """Take one request from a rate and from the budget, or from neither."""
        window.check()
        self.charge(1, upload, cost)
        window.use()

    def delivery(self, target: str = "") -> Delivery:
        return Delivery(self, target)

    def report_undelivered(self, target: str) -> None:
        reason = f"{target} did not take all that the jail sent, so the connection was reset"
        self.undelivered.append(reason)
        self.record("dropped", target, False, reason=reason)


class Delivery:
    """Whether one connection still holds something that the jail sent.

    A program may write and exit at once. Closing a session waits for such connections, and for no
    others.
    """

    def __init__(self, link: Link, target: str) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._link, self._task, self._target = link, task, target

    def begin(self) -> None:
        self._link.pending.add(self._task)

    def finish(self) -> None:
        self._link.pending.discard(self._task)

    @contextlib.contextmanager
    def delivering(self, inside: Stream, outside: Stream) -> Iterator[None]:
        """If the block fails with bytes still on their way out, the peer gets a reset."""
        self._link.connected.add(self._task)
        try:
            yield
        except (asyncio.CancelledError, OSError):
            if self._task in self._link.pending and (outside.has_unsent() or inside.has_unread()):
                reset(outside.sock)
                reset(inside.sock)
                self.give_up()
            raise
        finally:
            self._link.connected.discard(self._task)

    def give_up(self) -> None:
        """The rest cannot be delivered. A program that still runs learns that from its socket."""
        if self._link.is_closing and self._task in self._link.pending:
            self._link.report_undelivered(self._target)
        self.finish()


def excerpt(data: bytes) -> str:
    """As much of a body as an event keeps."""
    return data[:MAX_DETAIL].decode(errors="backslashreplace")
