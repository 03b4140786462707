"""The caller's name and email, so that `git commit` works in a sandbox."""

from __future__ import annotations

import os
import shutil
import subprocess

from jail.kernel import handles

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"  # PATH may lead into the workspace, which is hostile
_QUERY = ("config", "--global", "--includes", "-z", "--get-regexp", r"^user\.(name|email)$")


def git_config(workspace: str) -> bytes:
    """A file with none of their other settings. An `includeIf` may depend on the workspace."""
    if not (git := shutil.which("git", path=_SYSTEM_PATH)):
        return b""
    try:
        # Descriptors of our own, because some Pythons leak theirs when they meet EMFILE.
        with open(os.devnull, "r+b") as null, open(handles.memfd_create("git"), "r+b") as answer:
            cwd = workspace if os.path.isdir(workspace) else "/"
            subprocess.run(
                [git, *_QUERY], stdin=null, stdout=answer, stderr=null, cwd=cwd, timeout=5
            )
            answer.seek(0)
            found = answer.read()
    except (OSError, subprocess.SubprocessError):
        return b""
    lines = [b"[user]"]
    for entry in filter(None, found.split(b"\0")):
        key, _, value = entry.partition(b"\n")
        value = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b" ")
        lines.append(b'%s = "%s"' % (key.removeprefix(b"user."), value))
    return b"\n".join(lines) + b"\n"
