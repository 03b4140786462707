"""The part of a plan that does not depend on the workspace, and is seldom worked out again."""

from __future__ import annotations

import stat

from jail.host.survey import Survey, within
from jail.host.toolchains import SYSTEM_TREES, Toolchains
from jail.launcher.spec import Mount
from jail.plan import masks
from jail.plan.grants import Grants
from jail.plan.system import system_mounts
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.host.mounts import Table
    from jail.host.user import User

_NO_PLACE_FOR_HOME = (*SYSTEM_TREES, "/etc", "/dev", "/proc", "/sys")


class Ground(Record):
    survey: Survey
    home: str  # as the caller spells it
    real_home: str
    system: tuple[Mount, ...]
    fixed: tuple[Mount, ...]
    by_target: dict[str, Mount]  # both of those
    toolchains: tuple[str, ...]
    credentials: tuple[str, ...]  # real paths, which need not exist
    touched: tuple[str, ...]  # every path that the search for toolchains relied on


def survey_ground(
    env: dict[str, str],
    home: str,
    user: User,
    table: Table,
    untrusted: tuple[str, ...],
    pythons: tuple[str, ...],
) -> Ground:
    watch, grants = Survey(), Grants(Survey(), table)
    real_home = grants.resolve(home)
    found = Toolchains(env, real_home, untrusted, pythons)
    credentials = masks.credential_paths(real_home)
    watch.lstat(real_home, contents=True)  # a credential may have become a symlink

    unusable = real_home in ("/", "/tmp") or any(within(real_home, p) for p in _NO_PLACE_FOR_HOME)
    if unusable:
        home = real_home = "/home/jail"
    for name, path in (("tmp", "/tmp"), ("vartmp", "/var/tmp"), ("shm", "/dev/shm")):
        grants.add(Mount("private", path, name, writable=True, mode=0o1777))
    grants.add(Mount("private", real_home, "home", writable=True, mode=0o700))

    grants.links |= found.links
    for path, known in found.shown.items():
        if not known:
            grants.read(path)
            continue
        # A plain bind shares the host's path cache, and so lets Python start as fast as outside.
        grants.bind("system", path, path)
        if grants.mounts[path].mode & stat.S_IROTH:  # then no id mapping is needed
            grants.add(grants.mounts[path]._replace(owner=None))
    for path in found.watched:
        if not any(within(path, tree) and path != tree for tree in found.shown):
            watch.lstat(path, contents=True)

    system = system_mounts(watch, user.inside, home)
    by_target = {mount.target: mount for mount in system}
    fixed = grants.ordered(by_target)
    by_target |= grants.mounts
    shown, touched = (*found.shown,), (*found.shown, *found.links)
    return Ground(watch, home, real_home, system, fixed, by_target, shown, credentials, touched)
