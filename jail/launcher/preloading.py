"""The imports that a warm interpreter pays for once, and the checks that forking is safe after."""

from __future__ import annotations

import os
import sys
import time

from jail.launcher import program, warm
from jail.launcher.steps import StepError

_THREAD_GRACE = 1.0  # seconds for a thread that an import started to finish by itself


def preload(workspace: str, *modules: str) -> None:
    """Import `modules` as the user's own Python would, but never from the workspace."""
    for name in [name for name in sys.modules if name.split(".")[0] == "jail"]:
        del sys.modules[name]  # the name is the program's to use
    whole_path = sys.path[:]
    sys.path[:] = [entry for entry in whole_path if not _in_workspace(entry, workspace)]
    sys.argv[:] = ["-c"]
    before = _open_descriptors()
    for name in modules:
        try:
            __import__(name)
        except BaseException as error:
            raise StepError(f"{name}: {type(error).__name__}: {error}", 0, "preload") from None
        _check_safe_to_fork(name)
    sys.stdout.flush()
    sys.path[:] = whole_path + [entry for entry in sys.path if entry not in whole_path]
    program.run_python = warm.run
    warm.prepare(_open_descriptors() - before)


def _in_workspace(entry: str, workspace: str) -> bool:
    """An editable install puts the workspace on the path. A venv in it is the chosen Python."""
    path = os.path.realpath(entry) + "/"
    prefixes = tuple(os.path.realpath(prefix) + "/lib" for prefix in (sys.prefix, sys.base_prefix))
    installed = path.startswith(prefixes) or path.endswith("/site-packages/")
    return workspace != "/" and path.startswith(workspace + "/") and not installed


def _open_descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/dev/fd/{name}")}


def _check_safe_to_fork(name: str) -> None:
    deadline = time.monotonic() + _THREAD_GRACE
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            problem = "it leaves a thread running, which a forked jail would lose"
            raise StepError(f"{name}: {problem}", 0, "preload")
        time.sleep(0.01)
    with open("/proc/self/maps") as maps:
        if any(line.split()[1] in ("rw-s", "rwxs") for line in maps):
            problem = "it maps shared memory, through which one call could reach the next"
            raise StepError(f"{name}: {problem}", 0, "preload")
