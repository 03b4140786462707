"""A run that is served by a thread of its own, so that it is finished even if nobody waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable

from jail.kernel.waiting import GRACE
from jail.lifecycle.run import Run

_ONE_TURN = 0.001  # seconds
_live: set[Background] = set()


class Background:
    def __init__(self, run: Run) -> None:
        """Start the run in the calling thread, so that a failure to start is raised here."""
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
        """Return whether the run is done. If it has no thread, whoever waits serves it."""
        if not self._has_thread:
            self._serve(None if timeout is None else max(timeout, _ONE_TURN))
        elif not self.done and (timeout is None or timeout > 0):
            self._sleep(timeout)
        return self.done

    def _sleep(self, timeout: float | None) -> None:
        """Each waiter has its own lock, since Ctrl-C can leave a shared Event's lock held."""
        gate = threading.Lock()
        gate.acquire()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # a listener may be called twice
                gate.release()

        try:
            self.when_done(wake)
            gate.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        finally:
            self._listeners.discard(wake)

    def when_done(self, listener: Callable[[], object]) -> None:
        """Have `listener` called at least once, from any thread, after the run has ended."""
        self._listeners.add(listener)
        if self.done:
            listener()

    def returncode(self) -> int:
        """Valid only once the run is done."""
        receipt = self.run.receipt
        return -9 if receipt is None or receipt.returncode is None else receipt.returncode

    def take_error(self) -> Exception | None:
        """What went wrong after the program's end. Only the first caller is told."""
        error, self.run.error = self.run.error, None
        return error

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
    """The jails would die with this process anyway. Ending them first completes their receipts."""
    left = list(_live)
    for background in left:
        background.run.jailed.kill("interrupted")
    for background in left:
        background.wait(GRACE * 2)


def _disown_all() -> None:
    """In a forked child, let go of the parent's runs without ending them."""
    while _live:
        background = _live.pop()
        background.run.jailed.disown()
        background.done = True  # the serving thread does not exist in the child


os.register_at_fork(after_in_child=_disown_all)
