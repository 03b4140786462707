"""Where a run's writes went, and the list of what they changed. Every run imports this."""

from __future__ import annotations

import os

from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.receipt import Change
    from jail.workspace.copy import Manifest
    from jail.workspace.files.tree import Edit


class Layer(Record):
    fd: int  # an overlay's upper folder, or the root of a copy; O_PATH will do
    workspace: str  # on the host
    masked: frozenset[str]  # relative paths that were mounted over: never listed, never applied
    started_ns: int  # time.time_ns() when the run began
    manifest: Manifest | None = None  # None for an overlay
    # "user" if the overlay was mounted with `userxattr`, else "trusted". Only that namespace is
    # believed, since a program can write `user.overlay.*` itself where the kernel ignores it.
    xattrs: str = "user"
    has_bytecode: bool = False  # the overlay showed pyjail's own, which a `mv` or `chmod` copies up

    def edits(self) -> list[Edit]:
        from jail.workspace.diff import scan

        copied = self.manifest.root if self.manifest else None
        return scan.find_edits(
            self.fd,
            self.workspace,
            self.masked,
            self.started_ns,
            copied,
            self.xattrs,
            self.has_bytecode,
        )


def list_changes(layer: Layer) -> list[Change]:
    """What the run changed, sorted by path. Call it once the jail's processes have ended."""
    if layer.manifest is None and _is_empty(layer.fd):
        return []
    from jail.workspace.files import tree

    return tree.changes_of(layer.edits())


def _is_empty(fd: int) -> bool:
    try:
        return not os.listdir(f"/proc/self/fd/{fd}")
    except PermissionError:  # the program locked its workspace
        return False
