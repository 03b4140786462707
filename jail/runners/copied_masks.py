"""Masks in a copied workspace, for the runners that cannot mount anything there."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import ExitStack

from jail import errors
from jail.plan.model import Plan
from jail.text import printable


def fill_masks(plan: Plan, layer: int) -> None:
    """Give the copy's empty placeholders what their masks show. No program may have started.

    They get the masks' modes too, so that an edit fails as in a jail and is not lost in silence.
    """
    if plan.workspace_mode != "copy":
        return
    for mount in plan.late:
        inside = mount.target.removeprefix(f"{plan.workspace}/")
        if mount.kind == "file" and inside != mount.target:
            try:
                _fill(layer, inside, mount.data, mount.mode)
            except OSError as error:
                # The file has gone since the plan was made, or is a link to another masked file.
                if error.errno in (errno.ENOENT, errno.ELOOP):
                    continue
                raise errors.JailError(
                    f"cannot mask {printable(mount.target)} in the copy of the workspace:"
                    f" {error.strerror}; raise --disk, or use --runner jail"
                ) from None


def _fill(layer: int, path: str, data: bytes, mode: int) -> None:
    *folders, name = path.split("/")
    with ExitStack() as stack:
        at = layer
        for folder in folders:  # one by one, or a symlink in the copy could lead to the host
            at = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at)
            stack.callback(os.close, at)
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=at)
        stack.callback(os.close, fd)
        # A file that the copy has got right is left alone, or it would count as changed.
        if os.read(fd, len(data) + 1) != data:
            os.fchmod(fd, 0o600)
            with open(f"/proc/self/fd/{fd}", "wb") as file:
                file.write(data)
        if stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.fchmod(fd, mode)
