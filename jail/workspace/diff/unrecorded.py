"""When a run last ended in a workspace without leaving a receipt.

Without this, a bare `pyjail apply` would take the run before it for the last. A workspace with kept
changes has an empty file, and such a run only sets that file's time. So `audit = "off"` creates
nothing, and a full disk is no obstacle. Runs use this module, so mind the imports.
"""

from __future__ import annotations

import os
import time
import zlib

from jail.host.state import state_folder, state_path

_FOLDER = "unrecorded"


def _path(workspace: str) -> str:
    """Should two workspaces share a name, the worst result is that a run must be named by id."""
    return f"{state_path()}/{_FOLDER}/1-{zlib.crc32(os.fsencode(workspace)):08x}"


def watch(workspace: str) -> None:
    """Create or reset the workspace's file, now that a run has kept changes there."""
    try:
        state_folder(_FOLDER)
        os.close(os.open(path := _path(workspace), os.O_WRONLY | os.O_CREAT, 0o600))
        os.utime(path, (0, 0))
    except OSError:
        pass  # the changes are stored, and must not be given up for this


def note(folder: str) -> None:
    """Record that a run which started in `folder` has ended with no receipt."""
    if not os.access(f"{state_path()}/{_FOLDER}", os.F_OK):
        return
    now = time.time()
    while folder:
        try:
            os.utime(_path(folder), (now, now))
        except OSError:
            pass  # that folder has no kept changes
        folder = folder.rpartition("/")[0]


def last(workspace: str) -> float:
    """When such a run last ended in the workspace, in seconds since the epoch, or 0."""
    try:
        return os.stat(_path(workspace)).st_mtime
    except OSError:
        return 0


def expire(before: float) -> None:
    try:
        for entry in list(os.scandir(f"{state_path()}/{_FOLDER}")):
            if entry.stat().st_ctime < before:
                os.unlink(entry.path)
    except FileNotFoundError:
        pass  # there are none, or another sweep is at work
