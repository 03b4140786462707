"""Where programs that run on the host are looked for: on PATH, but never in the workspace.

A program there is untrusted, even if PATH leads to it, as a venv's does.
"""

from __future__ import annotations

import os
import shutil

from jail.host.survey import within

_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find(name: str, workspace: str) -> str | None:
    for folder in _folders(workspace):
        path = shutil.which(name, path=folder)
        if path is not None and not _is_untrusted(path, workspace):
            return path
    return None


def environment(workspace: str) -> dict[str, str]:
    """For an engine's client, which looks up helpers such as newuidmap."""
    # An empty PATH would stand for the current folder.
    folders = _folders(workspace) or _SYSTEM_FOLDERS
    return os.environ | {"PATH": ":".join(folders)}


def _folders(workspace: str) -> list[str]:
    absolute = filter(os.path.isabs, os.get_exec_path())
    return [folder for folder in absolute if not _is_untrusted(folder, workspace)]


def _is_untrusted(path: str, workspace: str) -> bool:
    # A workspace such as /usr holds the host's own programs, and there are no others to use.
    if not workspace or any(within(folder, workspace) for folder in _SYSTEM_FOLDERS):
        return False
    # Each folder on the way counts, or a symlink in the workspace could choose the program.
    while path.strip("/"):
        if within(os.path.realpath(path), workspace):
            return True
        path = os.path.dirname(path)
    return False
