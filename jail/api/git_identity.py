"""The caller's name and email, so that `git commit` works in a sandbox."""

from __future__ import annotations

import os
import shutil
import subprocess

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"  # PATH may lead into the workspace, which is hostile
_QUERY = ("config", "--global", "--includes", "-z", "--get-regexp", r"^user\.(name|email)$")


def git_config(workspace: str) -> bytes:
    """A file with none of their other settings. An `includeIf` may depend on the workspace."""
    if not (git := shutil.which("git", path=_SYSTEM_PATH)):
        return b""
    try:
        found = subprocess.run(
            [git, *_QUERY],
            capture_output=True,
            cwd=workspace if os.path.isdir(workspace) else "/",
            stdin=subprocess.DEVNULL,
            timeout=5,
        )
    except (OSError, subprocess.SubprocessError):
        return b""
    lines = [b"[user]"]
    for entry in filter(None, found.stdout.split(b"\0")):
        key, _, value = entry.partition(b"\n")
        value = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b" ")
        lines.append(b'%s = "%s"' % (key.removeprefix(b"user."), value))
    return b"\n".join(lines) + b"\n"
