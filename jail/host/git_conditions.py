"""Whether the condition of an `includeIf` in the user's git settings holds for a workspace."""

from __future__ import annotations

import os

from jail.host import git_config
from jail.host.git_repository import Repository, repository_around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.host.stat_cache import StatCache


def holds(stats: StatCache, condition: str, file: str, home: str, top: str, spelled: str) -> bool:
    """`file` holds the condition. `spelled` is the workspace `top` as the shell reached it."""
    # A folder that is no repository yet gets what it would have after `git init`.
    repository = repository_around(stats, top) or Repository(top, f"{top}/.git", f"{top}/.git")
    kind, _, pattern = condition.partition(":")
    if kind == "hasconfig" and pattern.startswith("remote.*.url:"):
        own = git_config.parse(stats.read(f"{repository.common}/config", git_config.MAX_SIZE))
        urls = [url for key, url in own if key.startswith("remote.") and key.endswith(".url")]
        return any(_matches(pattern.partition(":")[2], url) for url in urls)
    pattern += "**" if pattern.endswith("/") else ""
    if kind == "onbranch":
        head = os.fsdecode(stats.read(f"{repository.own}/HEAD", 4096)).strip()
        _, on_branch, branch = head.partition("ref: refs/heads/")
        return bool(on_branch) and _matches(pattern, branch)
    if kind not in ("gitdir", "gitdir/i"):
        return False
    if pattern.startswith("./"):
        pattern = os.path.dirname(stats.resolve(file)) + pattern[1:]
    patterns = {git_config.expand(pattern, place) for place in (home, stats.resolve(home))}
    folders = {repository.own, f"{spelled}/.git" if repository.own == f"{top}/.git" else ""} - {""}
    fold = str.lower if kind == "gitdir/i" else str
    return any(
        _matches(fold(glob if glob.startswith("/") else f"**/{glob}"), fold(folder))
        for glob in patterns
        for folder in folders
    )


def _matches(pattern: str, path: str) -> bool:
    """As git's wildmatch: only `**` crosses a slash."""
    names, parts = path.split("/"), pattern.split("/")
    if parts[-1] == "**":
        parts.append("*")  # at the end it stands for at least one name
    reached = {0}  # how many names the parts so far can have matched
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and _matches_name(part, names[n])}
    return len(names) in reached


def _matches_name(part: str, name: str) -> bool:
    if part == "*" or set(part).isdisjoint("*?["):
        return part in ("*", name)
    from fnmatch import fnmatchcase  # it loads `re`, which few patterns need

    return fnmatchcase(name, part.replace("[^", "[!"))
