"""Where programs that run on the host are looked for: on PATH, but never where a jail can write.

A program there is untrusted, even if PATH leads to it, as a venv's does.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from jail.paths import within

SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find(name: str, untrusted: Sequence[str]) -> str | None:
    for folder in _folders(untrusted):
        found = shutil.which(name, path=folder)
        if found is not None and not comes_from(found, untrusted):
            return found
    return None


def safe_path(untrusted: Sequence[str]) -> str:
    """PATH for an engine's client, which looks up helpers such as newuidmap."""
    # An empty PATH would stand for the current folder.
    return ":".join(_folders(untrusted)) or os.devnull


def _folders(untrusted: Sequence[str]) -> list[str]:
    absolute = filter(os.path.isabs, os.get_exec_path())
    return [folder for folder in absolute if not comes_from(folder, untrusted)]


def comes_from(path: str, untrusted: Sequence[str]) -> bool:
    # Each folder on the way counts, or a symlink in such a place could choose the program.
    while untrusted and path.strip("/"):
        real = os.path.realpath(path)
        if any(within(real, place) for place in untrusted):
            return True
        path = os.path.dirname(path)
    return False
