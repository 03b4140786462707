"""What a run wrote to a git folder outside its workspace, as in a linked work tree.

Those writes lie in the mount's own overlay layer, which ends with the jail.
"""

from __future__ import annotations

import os
import stat

from jail.host.git_repository import MAX_INDEX_SIZE
from jail.host.stat_cache import read_regular
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.spec import Mount
    from jail.plan.model import Plan
    from jail.runners.jailed_process import JailedProcess

# Objects mean nothing until a ref or the index names them, and git-lfs adds its hooks unasked.
_NO_WORK = ("objects", "lfs", "hooks", "FETCH_HEAD", "ORIG_HEAD", "COMMIT_EDITMSG")
_MAX_DEPTH = 32
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def unkept_work(plan: Plan, jailed: JailedProcess, mount: Mount) -> str:
    """What to tell the user if the layer of `mount` holds more than a refreshed index."""
    try:
        layer = jailed.open_private(mount._replace(source=mount.layer))
    except OSError:
        return ""  # this runner shows the folder read-only
    with layer:
        try:
            if not _holds_work(plan, layer.fileno(), mount.target, 0):
                return ""
        except OSError:
            pass  # what cannot be read may be work
    return printable(
        f"commits, stashes and staging in {mount.target} end with the jail, since that folder is"
        " outside the workspace; apply the files and commit on the host, or let git write there"
        f" with --write {mount.target}"
    )


def _holds_work(plan: Plan, folder: int, path: str, depth: int) -> bool:
    for name in os.listdir(folder):
        if name in _NO_WORK and "/refs/" not in f"{path}/":
            continue
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(status.st_mode) and depth < _MAX_DEPTH:
            inner = os.open(name, _FOLDER, dir_fd=folder)
            try:
                if _holds_work(plan, inner, f"{path}/{name}", depth + 1):
                    return True
            finally:
                os.close(inner)
        elif name != "index" or not stat.S_ISREG(status.st_mode):
            return True
        elif not _is_refresh(plan, f"{path}/index", f"/proc/self/fd/{folder}/index"):
            return True
    return False


def _is_refresh(plan: Plan, path: str, written: str) -> bool:
    from jail.workspace.git.index import is_refresh

    shown = next((mount.data for mount in plan.run_mounts if mount.target == path), None)
    before = shown or read_regular(path, MAX_INDEX_SIZE)
    return is_refresh(before, read_regular(written, MAX_INDEX_SIZE))
