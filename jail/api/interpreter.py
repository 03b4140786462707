"""`Interpreter`: Python's imports are paid for once, and each call gets a fresh jail."""

from __future__ import annotations

import os
import shutil
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from jail import errors
from jail.api.arguments import Path
from jail.api.calls import run_in
from jail.api.venue import Venue
from jail.plan.environment import THREAD_POOLS
from jail.policy import Policy
from jail.runners.cell import GRACE
from jail.runners.choice import may_fall_back
from jail.runners.failures import SetupFailure, explain
from jail.runners.launcher import Warm
from jail.runners.pool import Pool, reap
from jail.text import printable

if TYPE_CHECKING:
    from jail.api.signatures import PythonFunction

_SET_FOR_EACH_CALL = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONIOENCODING", "PWD")


class Interpreter:
    """Runs Python code as `python -c` would, with `preload` imported already. Thread-safe.

    `preload` and `python` are trusted: they run outside the jail. Calls share the hash seed and
    the address layout, and nothing else.
    """

    def __init__(
        self,
        preload: Iterable[str] = (),
        python: Path = sys.executable,
        policy: Policy | None = None,
    ) -> None:
        modules = (preload,) if isinstance(preload, str) else tuple(preload)
        for name in modules:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
                raise errors.PolicyError(
                    f"preload: {name!r} is not a module's name, such as 'json'"
                )
        found = shutil.which(os.fsdecode(python))
        if found is None:
            raise errors.PolicyError(
                f"python {printable(os.fsdecode(python))}: no such program; give its whole path"
            )
        self._python = os.path.abspath(found)
        self._venue = venue = Venue(policy)
        venue.extras = venue.extras._replace(pythons=(self._python,))
        plan = venue.plan(None)
        env = {name: value for name, value in plan.env.items() if name not in _SET_FOR_EACH_CALL}
        # A pool's threads would not survive the fork, and numpy starts them on import.
        env |= dict.fromkeys(THREAD_POOLS, "1") | {
            "JE_ARROW_MALLOC_CONF": "background_thread:false"
        }
        venue.pool = Pool(Warm(self._python, env, plan.workspace, modules))
        self._close = weakref.finalize(self, venue.pool.stop)
        try:
            venue.pool.start().await_start()
        except SetupFailure as failure:
            venue.pool.stop()
            if not may_fall_back(venue.policy, failure):  # then every call starts cold
                raise explain(failure) from None

    if TYPE_CHECKING:
        run: PythonFunction
        run_file: PythonFunction
    else:

        def run(self, code, args=(), **options):
            """Like `python -c CODE ARGS`. It takes the options of `jail.run`."""
            return self._call(["-c", code], args, options)

        def run_file(self, path, args=(), **options):
            """Like `python FILE ARGS`. It takes the options of `jail.run`."""
            path = os.fsdecode(path)
            return self._call([f"./{path}" if path.startswith("-") else path], args, options)

    def _call(self, what: list[Path], args: Sequence[Path], options: dict[str, Any]) -> Any:
        if not self._close.alive:
            raise errors.JailError("this Interpreter is closed; make a new one")
        for name in ("policy", "shell", "executable"):
            if options.pop(name, None):
                raise TypeError(f"an Interpreter's calls take no {name}=")
        if isinstance(args, str | bytes):
            raise TypeError("args must be a list of arguments, not one string")
        return run_in(self._venue, [self._python, *what, *args], options, python=True)

    def close(self) -> None:
        """Calls that are under way run to their end."""
        self._close()
        reap(GRACE / 10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
