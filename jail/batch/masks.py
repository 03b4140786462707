"""The paths of a batch's own input and output, which no job may read."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from jail import errors
from jail.batch.results import draft_of
from jail.plan_cache import current_folder
from jail.policy import Policy
from jail.text import printable

_MOST_SEARCHED = 1_000_000  # entries, in search of a file's other hard links


def own_files(source: int, output: str | None, policy: Policy) -> tuple[str, ...]:
    """The paths to mask. Descriptors are looked up too, so that redirected files are found."""
    paths: set[str] = set()
    if output:  # which may not exist yet
        paths |= {real := os.path.realpath(output), draft_of(real)}
    for name in (f"/proc/self/fd/{source}", output or "/proc/self/fd/1"):
        try:
            status = os.stat(name)
        except OSError:
            continue
        path = os.path.realpath(name)
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)
        if not is_file:  # jobs need their own /dev/null
            paths.discard(path)
            continue
        is_named = os.path.exists(path)  # a pipe is not, nor a file whose first name is gone
        if is_named:
            paths.add(path)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > is_named:
            paths.update(_hard_links(path, status, policy))
    for shown in policy.substitute.values():
        if os.path.realpath(shown) in paths:
            raise errors.PolicyError(
                f"substitute {printable(shown)}: no job may read the batch's input or output;"
                " substitute a copy"
            )
    return tuple(sorted(paths))


def _hard_links(path: str, status: os.stat_result, policy: Policy) -> Iterator[str]:
    """The file's names in the folders that jobs are shown."""
    shown = [*policy.read, *policy.write, *policy.substitute.values()]
    workspace = policy.workspace or current_folder()
    if policy.workspace_mode != "empty" and workspace not in ("", "/"):
        shown.append(workspace)
    todo, searched = [os.path.realpath(top) for top in shown], 0
    found = {path} if os.path.exists(path) else set()
    while todo and len(found) < status.st_nlink:
        with contextlib.suppress(OSError):
            other = os.lstat(name := todo.pop())
            if os.path.samestat(other, status):
                found.add(name)
                yield name
            elif stat.S_ISDIR(other.st_mode) and name not in ("/proc", "/sys"):
                todo += [os.path.join(name, entry) for entry in os.listdir(name)]
        if (searched := searched + 1) > _MOST_SEARCHED:
            raise errors.JailError(
                f"{printable(path)} has other hard links, and jobs are shown too many files to"
                " find and mask them; use a copy of that file"
            )
