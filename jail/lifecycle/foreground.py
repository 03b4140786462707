"""A run that the calling thread serves until it ends."""

from __future__ import annotations

import time
from collections.abc import Callable

from jail.lifecycle.run import Run

OnStart = Callable[[Callable[[], None]], object]


def run_to_end(run: Run, timeout: float | None = None, on_start: OnStart | None = None) -> bool:
    """Return whether the run ended in time. It is over even if this raises.

    Once the program has started, `on_start` is given a function with which any thread can end it.
    """

    def interrupt() -> None:
        if run.receipt is None:
            run.jailed.kill("interrupted")

    seconds = None if timeout is None else timeout + 0.0  # a wrong type must fail before the start
    try:
        run.start()
        if on_start:
            on_start(interrupt)
        if run.wait(None if seconds is None else time.monotonic() + seconds):
            return True
        run.jailed.kill("timeout")
        run.wait()
        return False
    except BaseException:
        run.abandon()
        raise
