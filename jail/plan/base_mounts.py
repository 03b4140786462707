"""The part of a plan that does not depend on the workspace, and is seldom worked out again."""

from __future__ import annotations

import stat

from jail.host.stat_cache import StatCache
from jail.host.toolchains import SYSTEM_TREES, Toolchains, uncompiled
from jail.launcher.spec import Mount
from jail.paths import within
from jail.plan import credentials, store_settings
from jail.plan.grants import Grants
from jail.plan.masks import Masks
from jail.plan.system import system_mounts
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.host.mounts import Table
    from jail.host.user import User

_NO_PLACE_FOR_HOME = (*SYSTEM_TREES, "/etc", "/dev", "/proc", "/sys")
_DOES_NOTHING = b"#!/bin/sh\n"


class BaseMounts(Record):
    stats: StatCache
    home: str  # as the caller spells it
    real_home: str
    system: tuple[Mount, ...]
    toolchain_mounts: tuple[Mount, ...]
    by_target: dict[str, Mount]  # `system` and `toolchain_mounts` together
    toolchains: tuple[str, ...]
    credentials: tuple[str, ...]  # real paths of those linked from home, or in a toolchain
    touched: tuple[str, ...]  # every path that the search for toolchains relied on
    entries: frozenset[int]  # the numbers of the toolchains in use, among `layouts.ENTRIES`
    variables: dict[str, str]  # that lead those to their folders
    settings: dict[int, store_settings.Settings]
    uncompiled: tuple[tuple[str, str], ...]  # as in a `Plan`


def find_base_mounts(
    env: dict[str, str],
    home: str,
    user: User,
    table: Table,
    untrusted: tuple[str, ...],
    pythons: tuple[str, ...],
) -> BaseMounts:
    relied_on, grants = StatCache(), Grants(StatCache(), table)
    real_home = grants.resolve(home)
    found = Toolchains(env, real_home, untrusted, pythons, relied_on)
    linked = credentials.linked_from_home(relied_on, real_home)
    replaced = credentials.in_toolchains(relied_on, [*found.shown])
    settings = tuple(path for path, data in replaced.items() if not data)
    replaced |= dict.fromkeys(found.skipped, _DOES_NOTHING) | dict.fromkeys(linked, b"")

    unusable = real_home in ("/", "/tmp") or any(within(real_home, p) for p in _NO_PLACE_FOR_HOME)
    if unusable:
        home = real_home = "/home/jail"
    for name, path in (("tmp", "/tmp"), ("vartmp", "/var/tmp"), ("shm", "/dev/shm")):
        grants.add(Mount("private", path, name, writable=True, mode=0o1777))
    grants.add(Mount("private", real_home, "home", writable=True, mode=0o700))

    grants.links |= found.links
    for path, known in sorted(found.shown.items()):  # sorted, so that outer ones come first
        if not known:
            _show_programs(grants, path)
            continue
        # A plain bind shares the host's path cache, and so lets Python start as fast as outside.
        grants.bind("system", path, path)
        if grants.mounts[path].mode & stat.S_IROTH:  # then no id mapping is needed
            grants.add(grants.mounts[path]._replace(owner=None))
    for path in found.relied_on:
        if not any(within(path, t) and path != t for t, known in found.shown.items() if known):
            relied_on.lstat(path, contents=True)

    system = system_mounts(relied_on, user.inside, home)
    by_target = {mount.target: mount for mount in system}
    for path in Masks(grants, by_target, "").cover(replaced):
        relied_on.lstat(path)  # the kernel detaches the mask if the host replaces the file
        if any(within(path, tree) for tree in SYSTEM_TREES):  # mounted once, in the shared root
            system += (by_target.setdefault(path, grants.mounts.pop(path)),)
    toolchain_mounts = grants.ordered(by_target)
    by_target |= grants.mounts
    shown, touched = (*found.shown,), (*found.shown, *found.links)
    return BaseMounts(
        relied_on,
        home,
        real_home,
        system,
        toolchain_mounts,
        by_target,
        shown,
        linked + settings,
        touched,
        frozenset(found.entries),
        found.variables,
        store_settings.find(relied_on, env, real_home, found.entries),
        uncompiled(relied_on, [path.removesuffix("/lib") for path in shown]),
    )


def _show_programs(grants: Grants, folder: str) -> None:
    """A plain folder on PATH may hold anything, so only its programs and symlinks are shown."""
    modes = {}
    for name in grants.stats.names(folder):
        if status := grants.stats.lstat(path := f"{folder}/{name}"):
            modes[path] = status.st_mode
    programs = [p for p, mode in modes.items() if not stat.S_ISDIR(mode) and mode & 0o111]
    # Each mount costs time in every jail, so take the way that needs fewer.
    if len(programs) < len(modes) / 2:
        grants.add(Mount("folder", folder, "read"))
        for path in programs:
            grants.read(path)
    else:
        grants.read(folder)
        for path in modes.keys() - programs:
            grants.mask(path)
