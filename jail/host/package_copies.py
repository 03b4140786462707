"""Keeping copies of the packages' files in the state folder, so that one mount shows them all."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from typing import TYPE_CHECKING

from jail.host.state import state_folder

if TYPE_CHECKING:
    from jail.host.package_files import PackageFiles

_KEPT = 8  # a jail that is still running may show an earlier folder


def write(found: PackageFiles) -> str:
    """A folder that stands for `/`. It is named for its content, and never changes."""
    parent = os.path.realpath(state_folder("packages"))
    digest = hashlib.sha256(ascii(sorted(found.links.items())).encode())
    for path, (data, mode, mtime) in sorted(found.files.items()):
        digest.update(ascii((path, len(data), mode, mtime)).encode() + data)
    folder = f"{parent}/1-{digest.hexdigest()[:32]}"  # the format's version comes first
    if os.path.isdir(folder):
        return folder
    draft = tempfile.mkdtemp(dir=parent)
    try:
        _fill(draft, found)
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(folder):  # or another command was quicker
            raise
    finished = [f"{parent}/{name}" for name in os.listdir(parent) if name.startswith("1-")]
    for old in sorted(finished, key=os.path.getmtime)[:-_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def _fill(top: str, found: PackageFiles) -> None:
    for folder in {os.path.dirname(path) for path in (*found.files, *found.links)}:
        os.makedirs(top + folder, exist_ok=True)
    for folder, _, _ in os.walk(top):
        os.chmod(folder, 0o755)  # whatever the umask is
    for path, (data, mode, mtime) in found.files.items():
        with open(top + path, "xb") as file:
            file.write(data)
        os.chmod(top + path, mode)
        os.utime(top + path, ns=(mtime, mtime))
    for path, text in found.links.items():
        os.symlink(text, top + path)
