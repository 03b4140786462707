"""A run that is served by a thread of its own, so that it is finished even if nobody waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable

from jail.api.results import with_receipt
from jail.kernel.waiting import GRACE
from jail.lifecycle.run import Run

_ONE_TURN = 0.001  # seconds
_live: set[Background] = set()


class Background:
    def __init__(self, run: Run) -> None:
        """Starts it, in this thread, so that a failure to start is raised here."""
        self.run = run
        self.done = False
        self._listeners: set[Callable[[], object]] = set()
        self._serving = threading.Lock()
        self._has_thread = True
        run.start()
        try:
            _live.add(self)
            threading.Thread(target=self._serve, name="pyjail-run", daemon=True).start()
        except RuntimeError:  # as in an exit handler, from Python 3.12 on
            self._has_thread = False
        except BaseException:
            run.jailed.kill("interrupted")
            self._serve()
            raise

    def wait(self, timeout: float | None) -> bool:
        """Whether it is done. Without a thread, whoever waits serves the run."""
        if not self._has_thread:
            self._serve(None if timeout is None else max(timeout, _ONE_TURN))
        elif not self.done and (timeout is None or timeout > 0):
            self._sleep(timeout)
        return self.done

    def _sleep(self, timeout: float | None) -> None:
        """On a lock of its own: a KeyboardInterrupt can leave that of a shared Event held."""
        gate = threading.Lock()
        gate.acquire()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # for the second time
                gate.release()

        try:
            self.when_done(wake)
            gate.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        finally:
            self._listeners.discard(wake)

    def when_done(self, listener: Callable[[], object]) -> None:
        """It is called at least once, from any thread."""
        self._listeners.add(listener)
        if self.done:
            listener()

    def returncode(self) -> int:
        """Once it is done."""
        receipt = self.run.receipt
        return -9 if receipt is None or receipt.returncode is None else receipt.returncode

    def raise_error(self) -> None:
        """Raises, one time only, what went wrong after the program's end."""
        error, self.run.error = self.run.error, None
        if error:
            raise with_receipt(error, self.run)

    def _serve(self, timeout: float | None = None) -> None:
        if self.done or not self._serving.acquire(timeout=timeout or -1):
            return
        over = True
        try:
            over = self.run.wait(timeout and time.monotonic() + timeout)
        except Exception as error:
            self.run.error = error
        finally:
            self._serving.release()
            if over:
                _live.discard(self)
                self.done = True
                listeners, self._listeners = self._listeners, set()
                for listener in listeners.copy():  # a waiter may still be taking its own out
                    listener()


@atexit.register
def _end_all() -> None:
    """A jail never outlives its caller. Ending it here leaves a whole receipt."""
    left = list(_live)
    for background in left:
        background.run.jailed.kill("interrupted")
    for background in left:
        background.wait(GRACE * 2)


def _disown_all() -> None:
    while _live:
        background = _live.pop()
        background.run.jailed.disown()
        background.done = True  # the thread that would have set it is not here


os.register_at_fork(after_in_child=_disown_all)
