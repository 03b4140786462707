"""What a sandbox last applied to each path, so that its own work is no conflict the next time.

The ledger only ever spares a conflict, so one that is missing or cannot be written costs nothing
else. It is used under the lock that every apply holds.
"""

from __future__ import annotations

import contextlib
import functools
import os

from jail import errors
from jail.workspace import pack, tree
from jail.workspace.tree import Edit, Node

NAME = "applied.json"


def read(folder: str) -> dict[str, Node | None]:
    try:
        with open(path := f"{folder}/{NAME}", "rb") as file:
            rows = pack.decode(file.read(), path)["applied"]
    except (OSError, errors.JailError):
        return {}
    return {name: Node(*row) if row else None for name, row in rows.items()}


def add(folder: str, edits: list[Edit]) -> None:
    nodes = read(folder) | {path: edit.after for path, edit in tree.by_path(edits).items()}
    rows = {path: node.row() if node else None for path, node in nodes.items()}
    private = functools.partial(os.open, mode=0o600)
    with contextlib.suppress(OSError), open(f"{folder}/{NAME}", "wb", opener=private) as file:
        file.write(pack.encode({"format": pack.FORMAT, "applied": rows}))
