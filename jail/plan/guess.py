"""A guess at the next plan's mounts, good for starting early and never for running anything."""

from __future__ import annotations

import stat

from jail.host.stat_cache import StatCache
from jail.plan import workspace
from jail.plan.grants import Grants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.spec import Mount
    from jail.plan.model import Plan


def late_in_sibling(plan: Plan, folder: str) -> tuple[Mount, ...] | None:
    """What `plan.late` would be in another folder beside its workspace, as a grader's next is."""
    parent, _, name = folder.rpartition("/")
    if parent != plan.workspace.rpartition("/")[0] or name in ("", ".", ".."):
        return None
    if plan.workspace_mode != "overlay" or plan.masked or not plan.preparable:
        return None
    grants = Grants(stats := StatCache(), plan.host_mounts)
    if not ((status := stats.lstat(folder)) and stat.S_ISDIR(status.st_mode)):
        return None
    grants.mounts = {
        mount.target: mount for mount in plan.run_mounts if mount.target != plan.workspace
    }
    workspace.show(grants, folder, "overlay")
    return grants.ordered({})
