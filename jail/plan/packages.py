"""The mounts that show what packages put in /etc, /var and /opt. See host/package_files.py.

Hundreds of files qualify, and neither a mount nor a fresh copy for each would be quick enough.
So copies are kept in the state folder and mounted once, at COPIES, and symlinks lead there.
"""

from __future__ import annotations

import os

from jail.host import cache
from jail.host.stat_cache import names
from jail.launcher.spec import Mount, pack_mounts, unpack_mounts
from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from jail.host.stat_cache import StatCache

COPIES = "/etc/.packages"
_WATCHED = ("/etc", "/opt", "/usr/bin", "/usr/local/bin")  # an installation changes one of these


def package_mounts(relied_on: StatCache, live: tuple[str, ...]) -> list[Mount]:
    """`live` are the paths that the jail sees as they are on the host."""
    key = live, [os.path.exists(folder) for folder in _WATCHED]
    packed, watched = cache.fetch("packages", key) or _search(key, live)
    for path in (*_WATCHED, *watched):
        relied_on.lstat(path, contents=True)
    return unpack_mounts(packed)


def make_room(mounts: dict[str, Mount], targets: Iterable[str]) -> None:
    """Turn each link to copies that lies above a target into a folder of links."""
    if COPIES not in mounts:
        return
    for target in targets:
        folder = ""
        for name in target.split("/")[1:-1]:
            folder += f"/{name}"
            if folder in mounts and mounts[folder].source == COPIES + folder:
                del mounts[folder]
                for link in _links_in(mounts[COPIES].source, folder):
                    mounts.setdefault(link.target, link)


def _links_in(copies: str, folder: str) -> list[Mount]:
    links = []
    for name in names(copies + folder):
        path = f"{folder}/{name}"
        # The time zone's name is read from the text of /etc/localtime.
        text = os.readlink(copies + path) if os.path.islink(copies + path) else COPIES + path
        links.append(Mount("link", path, text))
    return links


def _search(key: object, live: tuple[str, ...]) -> tuple[list[tuple[object, ...]], list[str]]:
    """The packed mounts, and the paths that a caller checks before each run."""
    from jail.host import package_copies, package_files, package_records

    found = package_files.PackageFiles(live)
    mounts: dict[str, Mount] = {}
    watched = package_records.databases()
    for top, masks in found.trees.items():
        mounts[top] = Mount("system", top, top)
        # These are no copies, so a file that is added, or replaces a masked one, would show.
        watched += [path for path in found.relied_on if within(path, top) and path.count("/") < 5]
        for path, data in masks.items():
            kind = "folder" if os.path.isdir(path) else "file"
            mounts[path] = Mount(kind, path, "masked", mode=0o444, data=data)
            watched.append(path)
    for path, text in found.tree_links.items():
        if not any(within(path, top) for top in found.trees):
            mounts[path] = Mount("link", path, text)
    try:
        copies = package_copies.write(found)
    except OSError:  # with no state folder, the launcher has to write each file
        for path, (data, mode, _) in found.files.items():
            mounts[path] = Mount("file", path, mode=mode, data=data)
        mounts |= {path: Mount("link", path, text) for path, text in found.links.items()}
        return pack_mounts((*(m for m in mounts.values() if m.target[:5] != "/var/"),)), watched
    mounts[COPIES] = Mount("system", COPIES, copies)
    for folder in ("/etc", "/var/lib"):
        mounts |= {link.target: link for link in _links_in(copies, folder)}
    make_room(mounts, live)
    result = pack_mounts((*mounts.values(),)), [*watched, copies]
    cache.store("packages", key, result, (*found.relied_on, copies))
    return result
