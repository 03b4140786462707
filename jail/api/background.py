"""A run that is served by a thread of its own, so that it is finished even if nobody waits."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable

from jail.api.run import Run
from jail.runners.cell import GRACE

_live: set[Background] = set()


class Background:
    def __init__(self, run: Run) -> None:
        """Starts it, in this thread, so that a failure to start is raised here."""
        self.run = run
        self.done = threading.Event()
        self._listeners: list[Callable[[], object]] = []
        run.start()
        _live.add(self)
        try:
            threading.Thread(target=self._serve, name="pyjail-run", daemon=True).start()
        except RuntimeError:  # no thread to be had
            run.cell.kill("error")
            self._serve()
            raise

    def when_done(self, listener: Callable[[], object]) -> None:
        """It is called at least once, from any thread."""
        self._listeners.append(listener)
        if self.done.is_set():
            listener()

    def returncode(self) -> int:
        """Once it is done. Raises, one time only, what went wrong after the program's end."""
        error, self.run.error = self.run.error, None
        if error:
            raise error
        receipt = self.run.receipt
        return -9 if receipt is None or receipt.returncode is None else receipt.returncode

    def _serve(self) -> None:
        try:
            self.run.wait()
        except Exception as error:
            self.run.error = error
        finally:
            _live.discard(self)
            self.done.set()
            while self._listeners:
                self._listeners.pop()()


@atexit.register
def _end_all() -> None:
    """A jail never outlives its caller. Ending it here leaves a whole receipt."""
    left = list(_live)
    for background in left:
        background.run.cell.kill("interrupted")
    for background in left:
        background.done.wait(GRACE * 2)


def _disown_all() -> None:
    while _live:
        background = _live.pop()
        background.run.cell.disown()
        background.done = threading.Event()  # the thread that would have set it is not here
        background.done.set()


os.register_at_fork(after_in_child=_disown_all)
