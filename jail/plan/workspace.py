"""Where a run works, and how that folder is best shown."""

from __future__ import annotations

import errno
import os
import stat

from jail import errors
from jail.host import listener
from jail.host import user as host_user
from jail.launcher.spec import LAYER, Mount
from jail.paths import within
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from jail.host.user import User
    from jail.plan.grants import Grants
    from jail.policy import Policy

EMPTY_WORKSPACE = "/workspace"  # for a run from /, which is never shown
DELETED_FOLDER = "the current folder has been deleted; cd to one that exists"
# Only this many entries are checked for another owner, so that a large folder starts as quickly.
_SAMPLE = 64
# Where an overlay might fail, `auto` copies a workspace that is no larger than this.
_SMALL_FILES, _SMALL_BYTES = 1000, 32 << 20
_TMPFS_USER_XATTRS = (6, 6)


def locate(
    grants: Grants, workspace: str | None, cwd: str | None, here: str | None
) -> tuple[str, str]:
    """The real paths of the workspace and of the working folder."""
    if cwd is None:
        if workspace:
            return workspace, here if here and within(here, workspace) else workspace
        if not here:
            raise errors.JailError(DELETED_FOLDER)
        return here, here
    if not stat.S_ISDIR(os.stat(cwd).st_mode):  # these raise as they do in `subprocess`
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), cwd)
    real = grants.resolve(cwd)
    if workspace and not within(real, workspace):
        raise errors.PolicyError(
            f"cwd {printable(cwd)} lies outside the workspace {printable(workspace)};"
            " give a cwd inside it, or another workspace"
        )
    return workspace or real, real


def choose_mode(
    grants: Grants, policy: Policy, workspace: str, user: User, no_overlay: Container[int]
) -> tuple[str, str]:
    """The workspace mode to use, and a hint to print if the run fails."""
    mode = policy.workspace_mode
    if mode not in ("auto", "overlay"):
        return mode, ""
    if beneath := grants.table.beneath(workspace):
        if mode == "auto":
            return "copy", ""
        raise errors.PolicyError(
            f"an overlay cannot show the workspace, because {printable(beneath[0].point)} is a"
            " mount beneath it; use --workspace-mode copy"
        )
    status = grants.stats.lstat(workspace, contents=True)
    if mode == "auto" and status and status.st_dev in no_overlay:
        return "copy", ""
    owner = (status.st_uid, status.st_gid) if status and user.privileged else user.ids
    mode, caveat = avoid(_overlay_trouble(workspace, owner, user), workspace, policy)
    if mode == "copy":
        grants.stats.repeatable = False  # the workspace may have grown too large by the next run
    return mode, caveat


def avoid(trouble: str, workspace: str, policy: Policy) -> tuple[str, str]:
    """As `choose_mode`, given what an overlay could not do here, if anything."""
    if trouble and policy.workspace_mode == "auto" and _is_small(workspace, policy.disk):
        return "copy", ""
    return "overlay", trouble and f"{trouble}; if that is the cause, use --workspace-mode copy"


def rename_trouble(workspace: str, where: str) -> str:
    """For a jail whose init cannot hear of renames: see launcher/renames/."""
    has_folder = any(stat.S_ISDIR(status.st_mode) for _, status in _entries(workspace, _SAMPLE))
    return f"{where} an overlay cannot rename an existing folder" if has_folder else ""


def _overlay_trouble(workspace: str, owner: tuple[int, int], user: User) -> str:
    old_kernel = not user.privileged and host_user.kernel_version() < _TMPFS_USER_XATTRS
    for entry, status in _entries(workspace, _SAMPLE):
        if old_kernel and stat.S_ISDIR(status.st_mode):
            return "on this kernel an overlay cannot remove and remake an existing folder"
        if (status.st_uid, status.st_gid) != owner and not stat.S_ISLNK(status.st_mode):
            if os.access(entry, os.W_OK):
                return f"an overlay cannot change {printable(entry)}, which has another owner"
        if _has_acl(entry):
            return f"an overlay cannot change {printable(entry)}, which has an ACL"
    return "" if listener.can_serve_renames() else rename_trouble(workspace, "on this host")


def _has_acl(path: str) -> bool:
    """An overlay cannot copy up an ACL that names a user or a group which the jail does not map."""
    try:
        keys = os.listxattr(path, follow_symlinks=False)
    except OSError:
        return False
    return any(key.startswith("system.posix_acl_") for key in keys)


def _is_small(workspace: str, disk: int | None) -> bool:
    sizes = [status.st_size for _, status in _entries(workspace, _SMALL_FILES + 1)]
    room = min(_SMALL_BYTES, disk // 4) if disk else _SMALL_BYTES
    return len(sizes) <= _SMALL_FILES and sum(sizes) <= room


def _entries(top: str, most: int) -> list[tuple[str, os.stat_result]]:
    """The first entries of a tree, shallow ones first."""
    found: list[tuple[str, os.stat_result]] = []
    folders = [top]
    for folder in folders:
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    found.append((entry.path, entry.stat(follow_symlinks=False)))
                    if len(found) == most:
                        return found
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError:
            continue
    return found


def show(grants: Grants, workspace: str, mode: str) -> None:
    if mode == "overlay":
        grants.bind("overlay", workspace, workspace, writable=True)
    elif mode == "direct":
        grants.write(workspace)
    elif mode == "read-only":
        grants.read(workspace)
    else:
        status = grants.stats.lstat(workspace) if mode == "copy" else None
        bits = stat.S_IMODE(status.st_mode) & 0o1777 if status else 0o755
        grants.add(Mount("private", workspace, LAYER, writable=True, mode=bits))
