"""Finding and reading the store's folders, without creating anything."""

from __future__ import annotations

import os

from jail import errors
from jail.host.state import state_path
from jail.text import printable


def existing(name: str) -> str:
    """The path of `name` in the state folder, unless another user could have planted it."""
    root = state_path()
    try:
        owner = os.stat(root).st_uid
    except FileNotFoundError:
        owner = os.geteuid()
    # `replay` runs what a receipt says, and `kill` signals the process that a slot names.
    if owner != os.geteuid():
        raise errors.UnavailableError(
            f"cannot use {printable(root)}: it belongs to another user; "
            "run as that user, or set PYJAIL_HOME to a folder of your own"
        )
    return f"{root}/{name}"


def names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def content(path: str) -> bytes:
    """Empty for a file that has expired since it was listed."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return b""
