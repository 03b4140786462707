"""Showing pyjail's own bytecode beneath the venvs that have none. See host/bytecode.py."""

from __future__ import annotations

import os

from jail.host.bytecode import Entry
from jail.host.toolchains import SYSTEM_TREES
from jail.paths import within
from jail.plan.grants import enclosing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.plan.model import Plan


def with_bytecode(plan: Plan) -> tuple[Plan, list[Entry]]:
    """The plan with a layer for each finished entry, and the entries that are still to be made."""
    mounts = {mount.target: mount for mount in plan.toolchain_mounts + plan.run_mounts}
    run_mounts, missing = {mount.target: mount for mount in plan.run_mounts}, []
    for site, python in dict(plan.uncompiled).items():
        holder = mounts.get(site) or enclosing(mounts, site)
        if not holder or holder.source != holder.target or not _is_trusted(python, plan):
            continue
        covered = [path for path in mounts if within(path, site)]
        if holder.kind == "system" and not (covered or plan.host_mounts.beneath(site)):
            holder = holder._replace(kind="layered", target=site, source=site)
        elif holder.kind not in ("overlay", "view") or holder.target not in run_mounts:
            continue
        if any(path.endswith(".py") for path in covered):
            continue  # the bytecode would give a hidden file away
        try:
            entry, status = Entry(site, python, holder.target), os.lstat(site)
        except OSError:
            continue
        if not entry.is_finished():
            missing.append(entry)
            continue
        if holder.kind == "layered":
            holder = holder._replace(identity=(status.st_dev, status.st_ino))
        holder = holder._replace(beneath=(*holder.beneath, entry.tree))
        mounts[holder.target] = run_mounts[holder.target] = holder
    return plan._replace(run_mounts=tuple(run_mounts[t] for t in sorted(run_mounts))), missing


def _is_trusted(python: str, plan: Plan) -> bool:
    """A jail may have written the pyvenv.cfg that names `python`."""
    return (
        os.path.basename(python).startswith("python3")
        and any(within(python, tree) for tree in (*SYSTEM_TREES, *plan.toolchains))
        and not any(within(python, place) for place in plan.writable())
    )
