"""The environment of a tool's command, in which nothing is looked up where a jail can write."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from jail import imports

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "LD_LIBRARY_PATH")


def tool_env(command: Sequence[str], writable: Collection[str]) -> dict[str, str]:
    """With a workspace's `.venv` active, a tool named `git` could otherwise be a jail's file."""
    env = {"PATH": os.defpath} | dict(os.environ)
    for name in filter(env.__contains__, _SEARCH_PATHS):
        # Not empty, which would mean the current folder.
        env[name] = ":".join(imports.outside(env[name].split(":"), *writable)) or os.devnull
    # With -c or -m, Python searches the current folder. A script searches its own, and may need to.
    if any(word[:1] == "-" and word[1:].isalpha() and word[-1] in "cm" for word in command):
        env["PYTHONSAFEPATH"] = "1"
    return env
