"""`Interpreter`: Python's imports are paid for once, and each call gets a fresh jail."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from jail import errors, imports, risk
from jail.api.arguments import Path
from jail.api.calls import run_in
from jail.host.platform import fill_closed_streams
from jail.host.state import home
from jail.kernel.waiting import GRACE
from jail.lifecycle.run_context import RunContext
from jail.paths import within
from jail.plan.environment import THREAD_POOLS
from jail.plan.memo import current_folder
from jail.plan.model import Plan
from jail.policy import Policy
from jail.runners.choice import may_fall_back
from jail.runners.failures import SetupFailure, explain
from jail.runners.launcher import Warm
from jail.runners.namespace.pool import Pool, reap
from jail.text import printable

if TYPE_CHECKING:
    from jail.api.signatures import CodeFunction, FileFunction

_SET_FOR_EACH_CALL = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONIOENCODING", "PWD", "TMPDIR")
_OLDEST = (3, 11)
_PROBE = "import sys; print('%d %d %s' % (sys.version_info[:2] + (sys.executable,)))"
_PROBE_SECONDS = 30


class Interpreter:
    """Runs Python code as `python -c` would, with `preload` imported already. Thread-safe.

    `preload` and `python` are trusted: they run outside the jail. Calls share the hash seed, the
    address layout and what the imports made, and none sees anything that another did.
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
        fill_closed_streams()
        self._context = context = RunContext(policy)
        search_path = _search_path(context.policy)
        self._python = _find(os.fsdecode(python), search_path)
        context.extras = context.extras._replace(pythons=(self._python,))
        plan = context.plan(None)
        context.pool = Pool(Warm(self._python, _start_environment(plan), plan.workspace, modules))
        self._close = weakref.finalize(self, context.pool.stop)
        self._close.atexit = False  # the pools see to that, and an exit handler may still call us
        try:
            launcher = context.pool.start()
            # While it starts, so that the first call need not wait for the score's imports.
            risk.assess_python("", cwd=plan.cwd, policy=plan.policy, view=context.view(plan))
            launcher.await_start()
        except SetupFailure as failure:
            context.pool.stop()
            if not may_fall_back(context.policy, failure):  # then every call starts cold
                raise _explain(failure, self._python, modules, search_path) from None

    if TYPE_CHECKING:
        run: CodeFunction
        run_file: FileFunction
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
        try:
            return run_in(self._context, [self._python, *what, *args], options, python=True)
        finally:
            if not self._close.alive:  # closed meanwhile, and this call may have restarted it
                self._context.pool.stop()

    def close(self) -> None:
        """Calls that are under way run to their end."""
        self._close()
        reap(GRACE / 10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _search_path(policy: Policy) -> str:
    """PATH without the folders that a jail can write, since what we find there runs on the host."""
    entries = os.get_exec_path()
    here = current_folder()  # from the home folder, a jail sees none of the folders in it
    writable = [policy.workspace or (here if here not in ("", home()) else "/"), *policy.write]
    safe = imports.outside(entries, *(folder for folder in writable if folder != "/"))
    running = os.path.dirname(sys.executable)  # a venv that we run from is trusted, wherever it is
    return ":".join(entry for entry in entries if entry in safe or entry == running) or "/usr/bin"


def _find(python: str, search_path: str) -> str:
    """The interpreter itself: a wrapper, such as a pyenv shim, is asked what it would start."""
    found = shutil.which(python, path=search_path)
    if found is None:
        raise errors.PolicyError(
            f"python {printable(python)}: no such program"
            f"{'' if '/' in python else ' outside the workspace'}; give its whole path"
        )
    found = os.path.abspath(found)
    with contextlib.suppress(PermissionError), open(found, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return _probe(found, search_path)
    return found


def _probe(python: str, search_path: str) -> str:
    """Its `sys.executable`, if it is a Python that can serve."""
    try:
        # From the root, so that no file of the workspace's can choose what a wrapper starts.
        answer = subprocess.run(
            [python, "-E", "-c", _PROBE],
            input=b"",
            capture_output=True,
            cwd="/",
            env=os.environ | {"PATH": search_path},
            timeout=_PROBE_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = b""
    found = re.fullmatch(r"(\d+) (\d+) (/.*)\n", os.fsdecode(answer))
    if found and (int(found[1]), int(found[2])) >= _OLDEST:
        return found[3]
    what = f"Python {found[1]}.{found[2]}" if found else "no working Python"
    raise errors.PolicyError(
        f"python {printable(python)}: that is {what}; give the path of Python 3.11 or later"
    )


def _start_environment(plan: Plan) -> dict[str, str]:
    """The jail's variables, for a process that still sees the host's files."""
    env = {}
    for name, value in plan.env.items():
        # A search path must not lead the imports into the workspace.
        parts = [
            part
            for part in value.split(":")
            if not (part.startswith("/") and within(os.path.realpath(part), plan.workspace))
        ]
        if parts and name not in _SET_FOR_EACH_CALL:
            env[name] = ":".join(parts)
    env["HOME"] = home()  # on the host, a stand-in for it could be anybody's folder
    # A pool's threads would not survive the fork, and numpy and Arrow start them on import.
    env |= dict.fromkeys(THREAD_POOLS, "1")
    return env | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


def _explain(
    failure: SetupFailure, python: str, modules: tuple[str, ...], search_path: str
) -> Exception:
    if failure.cause in ("gone", ""):
        _probe(python, search_path)
        if modules and not failure.code:
            said = "" if failure.cause == "gone" else f" ({failure.what.partition(': ')[2]})"
            what = f"{', '.join(modules)}: Python ended during the import{said}"
            return explain(SetupFailure(what, cause="preload"))
    return explain(failure)
