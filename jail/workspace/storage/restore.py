"""Making a sandbox's files match a stored tree, touching only what differs."""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING

from jail.host import user
from jail.host.removal import remove_tree
from jail.workspace.files import tree
from jail.workspace.files.builder import Builder
from jail.workspace.files.cursor import descend
from jail.workspace.files.pack import Packs
from jail.workspace.files.tree import Node
from jail.workspace.git import stat_data

if TYPE_CHECKING:
    from jail.workspace.files.cursor import Task
    from jail.workspace.files.tree import Paths


def restore(fd: int, root: Node, masks: Paths, packs: Packs, owner: tuple[int, int] | None) -> None:
    """No program may be at work there. Leaves the stamps of the files in `root`."""
    with Builder(fd, owner) as jail:
        # All removals come first, so that a tree that fitted in `disk` fits again.
        descend(_prune(jail, root, masks))
        descend(_fill(jail, root, masks, packs))
        jail.stamp_links()
    stat_data.rewrite(fd, root, user.current().inside)
    tree.let_clock_tick()


def _prune(jail: Builder, folder: Node | None, masks: Paths) -> Task:
    wanted = folder.children if folder else {}
    for name, status in jail.listing():
        node, beneath = wanted.get(name), masks.get(name, {})
        # Hard links are made anew, all together, since otherwise they would come apart.
        if node and node.seen == tree.jail_stamp(status) and not node.link:
            continue
        if "" in beneath:  # removing a mount point would lift the mask from it
            continue
        if stat.S_ISDIR(status.st_mode) and (beneath or tree.is_folder(node)):
            jail.enter(name)
            yield _prune(jail, node, beneath)
            jail.leave()
        elif not (node and stat.S_ISLNK(node.mode) and jail.readlink(name) == node.data):
            jail.make_writable()
            remove_tree(name, dir_fd=jail.fd)


def _fill(jail: Builder, folder: Node, masks: Paths, packs: Packs) -> Task:
    present = set(os.listdir(jail.fd))
    jail.make_writable()
    for name, node in folder.children.items():
        if stat.S_ISDIR(node.mode):
            if name not in present:
                jail.begin_folder(name)
            elif "" in masks.get(name, ()):
                continue
            else:
                jail.enter(name)
            yield _fill(jail, node, masks.get(name, {}), packs)
            jail.leave()
        elif name in present:
            continue
        elif stat.S_ISREG(node.mode):
            jail.file(name, node, packs.pieces(node.data))
        else:
            jail.symlink(name, node)
    jail.finish_folder(folder)
