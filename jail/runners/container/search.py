"""Where programs that run on the host are looked for: on PATH, but never where a jail can write.

A program there is untrusted, even if PATH leads to it, as a venv's does.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from jail.host.survey import within

_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find(name: str, untrusted: Sequence[str]) -> str | None:
    for folder in _folders(untrusted):
        path = shutil.which(name, path=folder)
        if path is not None and not _comes_from(path, untrusted):
            return path
    return None


def environment(untrusted: Sequence[str]) -> dict[str, str]:
    """For an engine's client, which looks up helpers such as newuidmap."""
    # An empty PATH would stand for the current folder.
    folders = _folders(untrusted) or _SYSTEM_FOLDERS
    return os.environ | {"PATH": ":".join(folders)}


def _folders(untrusted: Sequence[str]) -> list[str]:
    absolute = filter(os.path.isabs, os.get_exec_path())
    return [folder for folder in absolute if not _comes_from(folder, untrusted)]


def _comes_from(path: str, untrusted: Sequence[str]) -> bool:
    # A place such as /usr holds the host's own programs, and there are no others to use.
    places = [p for p in untrusted if not any(within(folder, p) for folder in _SYSTEM_FOLDERS)]
    # Each folder on the way counts, or a symlink in such a place could choose the program.
    while places and path.strip("/"):
        real = os.path.realpath(path)
        if any(within(real, place) for place in places):
            return True
        path = os.path.dirname(path)
    return False
