"""What the streams need to know of a jailed program. Every runner's process object fits."""

from __future__ import annotations

from collections.abc import Sequence
from io import FileIO
from typing import Any, Protocol, Self, TypeVar


class Program(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def enforcement(self) -> Any:
        """Its `setup` tells whether the program runs as another user, and whether in a sandbox."""

    def signal(self, number: int) -> None: ...

    def signal_group(self, number: int) -> None: ...

    def open_terminal(self, controlling: bool) -> Sequence[FileIO]:
        """The master and the slave of a new pty in the jail. The caller must close both."""

    def hand_over_terminal(self) -> None:
        """Ask for the program to be put in the foreground of its pty."""

    def is_handing_over(self) -> bool:
        """Whether that request is still unanswered."""


class Outcome(Protocol):
    """How a program ended."""

    @property
    def returncode(self) -> int: ...

    @property
    def reason(self) -> str: ...

    def _replace(self, **changes: Any) -> Self: ...


AnyOutcome = TypeVar("AnyOutcome", bound=Outcome)
