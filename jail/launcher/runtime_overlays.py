"""Overlays on the system's and the toolchains' folders, for a container.

A socket or a FIFO still works through a read-only bind. Landlock cannot be relied on to stop that:
gVisor has to mount, which Landlock forbids, and older kernels have no rule for sockets. Seen
through an overlay, a socket or a FIFO is another inode, on which nobody listens.

Each folder is covered whole, and only then is what was mounted in it put back. So whatever is
overlooked here is hidden, and never shown as it was.
"""

from __future__ import annotations

import errno
import os
import stat

from jail.kernel import mount
from jail.launcher.steps import step
from jail.launcher.tree import FOLDER

_PLAIN = mount.MOUNT_ATTR_NOSUID | mount.MOUNT_ATTR_NODEV
_ESCAPES = (("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\"))


class Overlays:
    """Works in this process's own mount namespace. `scratch` is a new folder for the layers."""

    def __init__(self, scratch: str, table: str, as_they_are: list[str]) -> None:
        """`table` is the text of mountinfo. The mounts `as_they_are` need no overlay."""
        self._scratch, self._as_they_are = scratch, set(as_they_are)
        self._points = sorted({_unescape(line.split(" ")[4]) for line in table.split("\n") if line})
        self._layers = 0
        os.makedirs(f"{scratch}/empty")
        os.mknod(f"{scratch}/nothing", 0o444)

    def cover(self, path: str) -> None:
        """Call it for a parent before its children."""
        with step(f"mount {path} read-only"):
            if os.path.isdir(path):
                self._cover_folder(mount.AT_FDCWD, path, path)

    def _cover_folder(self, at: int, name: str, path: str) -> None:
        """Show on `path` the folder `name` of `at`."""
        old = os.open(name, FOLDER, dir_fd=None if at == mount.AT_FDCWD else at)
        try:
            try:
                lower = mount.clone(name, at=at)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # An ordinary user may not look under the host's mounts, as an overlay would.
                self._assemble(old, path)
                return
            _attach(self._overlay(lower), path)
            for point in self._mounts_in(path):
                self._put_back(old, point[len(path) + 1 :], point)
        finally:
            os.close(old)

    def _overlay(self, lower: int) -> int:
        # Older kernels take only attached layers, and only by name.
        self._layers += 1
        os.mkdir(layer := f"{self._scratch}/{self._layers}")
        _attach(lower, layer)
        layers = f"{layer}:{self._scratch}/empty"
        return mount.new("overlay", _PLAIN | mount.MOUNT_ATTR_RDONLY, lowerdir=layers)

    def _assemble(self, old: int, path: str) -> None:
        """Put a folder together from its entries."""
        try:
            with os.scandir(listed := os.open(".", os.O_RDONLY, dir_fd=old)) as listing:
                entries = [(e.name, e.is_symlink(), e.is_dir()) for e in listing]
            os.close(listed)
        except PermissionError:
            entries = []
        folder = mount.new("tmpfs", _PLAIN, mode="755")
        mount.attach(folder, mount.AT_FDCWD, path)
        for name, is_link, is_folder in entries:
            if is_link and f"{path}/{name}" not in self._points:
                os.symlink(os.readlink(name, dir_fd=old), name, dir_fd=folder)
                continue
            if is_folder and not is_link:
                os.mkdir(name, dir_fd=folder)
            else:
                os.mknod(name, 0o444, dir_fd=folder)
            self._put_back(old, name, f"{path}/{name}")
        mount.restrict(folder, mount.MOUNT_ATTR_RDONLY)
        os.close(folder)

    def _put_back(self, old: int, name: str, path: str) -> None:
        try:
            kind = os.lstat(name, dir_fd=old).st_mode
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # a jailed program could not reach it either
        if path in self._as_they_are or stat.S_ISREG(kind):
            _attach(mount.clone(name, at=old, recursive=True), path)
        elif stat.S_ISDIR(kind):
            self._cover_folder(old, name, path)
        else:
            nothing = mount.clone(f"{self._scratch}/nothing")
            mount.restrict(nothing, mount.MOUNT_ATTR_RDONLY)
            _attach(nothing, path)

    def _mounts_in(self, path: str) -> list[str]:
        """The outermost mount points beneath `path`."""
        found: dict[str, None] = {}
        for point in self._points:
            if point.startswith(f"{path}/"):
                above = point
                while above != path and above not in found:
                    above = os.path.dirname(above)
                if above == path:
                    found[point] = None
        return list(found)


def _attach(tree: int, path: str) -> None:
    mount.attach(tree, mount.AT_FDCWD, path)
    os.close(tree)


def _unescape(path: str) -> str:
    for escaped, plain in _ESCAPES:
        path = path.replace(escaped, plain)
    return path
