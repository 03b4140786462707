"""Set-up errors that name the step that failed, and the rule that a failure runs nothing."""

from __future__ import annotations

import os

from jail.launcher import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

FAILED_STATUS = 125


class StepError(Exception):
    """`cause` is a word that the caller can act on: see `runners.failures`."""

    def __init__(self, what: str, code: int, cause: str = "") -> None:
        super().__init__(what, code, cause)
        self.cause = cause


class step:
    """`with step("mount /proc"):` turns an OSError into a StepError."""

    def __init__(self, what: str, cause: str = "") -> None:
        self._what, self._cause = what, cause

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError):
            raise StepError(self._what, error.errno or 0, self._cause)


def report_failure(channel: wire.Socket, error: BaseException) -> None:
    said = f"{type(error).__name__}: {error}"
    details = error.args if isinstance(error, StepError) else (f"go on after {said}", 0, "")
    try:
        wire.report(channel, "failed", *details, wait=False)
    except OSError:
        pass  # nobody is left to tell


def live_as(role: Callable[[], None], channel: wire.Socket) -> NoReturn:
    """Run a forked child's whole life. It must never return into its parent's code."""
    status = FAILED_STATUS
    try:
        role()
        status = 0
    except BaseException as error:
        report_failure(channel, error)
    finally:
        os._exit(status)
