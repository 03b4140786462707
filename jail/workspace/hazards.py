"""Files that would run on the host without anyone asking, and so are held back from an apply.

Code that someone must choose to run (a Makefile, a test) is not among them: that is what review is
for. Removing a file runs nothing, so deletions are never held back.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jail.receipt import Change
from jail.workspace import tree
from jail.workspace.cursor import Cursor, descend
from jail.workspace.tree import Edit

if TYPE_CHECKING:
    from jail.workspace.cursor import Task
    from jail.workspace.tree import Paths

# At any depth, with all that is beneath them. A link in place of a leading folder is held too.
ANYWHERE = tree.nest_paths(
    """
    .envrc .direnv .mise.toml mise.toml .mise.local.toml mise.local.toml
    .gitconfig .config/git .githooks .husky .pre-commit-config.yaml .hg/hgrc
    lefthook.yml .lefthook.yml lefthook-local.yml
    .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .config/fish
    .zshrc .zshenv .zprofile .zlogin .zlogout .xprofile .xinitrc
    .ssh .config/autostart .config/systemd .config/environment.d
    .vscode/tasks.json .vscode/settings.json .idea/workspace.xml .idea/watchertasks.xml
    .devcontainer .devcontainer.json .dir-locals.el .exrc .vimrc .nvimrc .nvim.lua .gdbinit
    .mcp.json .vscode/mcp.json .cursor/mcp.json .cursor/hooks.json .gemini/settings.json
    .claude/settings.json .claude/settings.local.json .claude/hooks .codex/config.toml
    """.split()
)
# In a git folder, at any depth, since submodules and worktrees nest theirs there.
GIT_RUNS = frozenset(("hooks", "config", "config.worktree", "commondir", "git-rebase-todo"))
GIT_DATA = frozenset(("objects", "refs", "logs"))  # a branch may well be called "config"
_MARKS = frozenset(("head", "objects", "refs", "commondir"))  # by which git knows a repository
_GIT_SETTING = re.compile(r'^\s*(?:hookspath|path|fsmonitor)\s*=\s*"?([^"\n\0#;]+)', re.I | re.M)
_MAX_CONFIG = 1 << 20


class _Context(NamedTuple):
    """What the path to a folder means for the entries in it."""

    rules: tuple[Paths, ...]  # those that the path has begun to match
    held: bool = False
    git: str = ""  # "top" in a `.git`, "data" beneath its GIT_DATA, "inner" elsewhere beneath it


def hold_back(workspace: str, edits: list[Edit]) -> tuple[list[Edit], list[Change]]:
    """Split edits into those that are safe to apply and those that are not."""
    safe: list[Edit] = []
    held: list[Edit] = []
    rules = tree.nest_paths(_fold(path) for path in _named_by_git(workspace))
    with Cursor(workspace) as host:
        descend(_split(host, edits, _Context((rules,)), safe, held))
    return safe, tree.changes_of(held)


def _fold(name: str) -> str:
    """As the most forgiving filesystem would read it."""
    return name.casefold().rstrip(". ") or name


def _split(
    host: Cursor, edits: list[Edit], context: _Context, safe: list[Edit], held: list[Edit]
) -> Task:
    bare = _bare_repository_parts(host, edits)
    for edit in edits:
        name = _fold(edit.name)
        inner = _enter(context, name, bare)
        if edit.after and not tree.is_folder(edit.after):
            (held if _runs(inner, name, edit.after.mode) else safe).append(edit)
        elif edit.after and name in bare & _MARKS:
            held.append(edit)  # even an empty folder would do for git
        elif edit.after and edit.children:
            passed = Edit(edit.name, edit.before, edit.after)
            stopped = Edit(edit.name, edit.after, edit.after)
            host.enter(edit.name)
            yield _split(host, edit.children, inner, passed.children, stopped.children)
            host.leave()
            if passed.children or edit.listed:
                safe.append(passed)
            if stopped.children:
                held.append(stopped)
        else:
            safe.append(edit)


def _enter(context: _Context, name: str, bare: frozenset[str]) -> _Context:
    rules = tuple(rule[name] for rule in (*context.rules, ANYWHERE) if name in rule)
    held = context.held or name in bare or any("" in rule for rule in rules)
    if name in (".git", "git~1"):
        return _Context(rules, held, "top")
    if context.git == "data" or (context.git == "top" and name in GIT_DATA):
        return _Context(rules, held, "data")
    if context.git or name in bare:
        return _Context(rules, held or name in GIT_RUNS, "inner")
    return _Context(rules, held)


def _runs(context: _Context, name: str, mode: int) -> bool:
    """Whether a file or link with this context of its own is a hazard."""
    if context.git == "top":  # a `.git` that is no folder sends git to one of the jail's choosing
        return True
    if stat.S_ISLNK(mode):
        return context.held or bool(context.git or context.rules)
    is_sample = context.git and name.endswith(".sample") and not context.rules  # from `git init`
    return context.held and not is_sample


def _bare_repository_parts(host: Cursor, edits: list[Edit]) -> frozenset[str]:
    """git takes a folder of any name for a repository if it has a HEAD, and obeys its config."""
    written = {_fold(edit.name) for edit in edits if edit.after}
    if written.isdisjoint(_MARKS | GIT_RUNS):
        return frozenset()
    on_host = {name.lower() for name in ("HEAD", *_MARKS, *GIT_RUNS) if host.status(name)}
    if not _is_repository(written | on_host):
        return frozenset()
    if _is_repository(on_host) or GIT_RUNS.isdisjoint(on_host):
        return GIT_RUNS
    # An earlier apply may have brought this config, harmless until the repository is complete.
    return GIT_RUNS | _MARKS


def _is_repository(names: set[str]) -> bool:
    return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)


def _named_by_git(workspace: str) -> Iterator[str]:
    """Paths in the workspace that its repository uses as hooks or settings, by name or by link."""
    root = os.path.realpath(workspace)
    named, usual = [], [root + "/.envrc"]
    for top, git in _repositories(root):
        usual += [git + "/hooks", git + "/config"]
        for value in _GIT_SETTING.findall(_read(git, "config")):
            named += [os.path.join(base, os.path.expanduser(value.strip())) for base in (top, git)]
    paths = [form(path) for path in named for form in (os.path.normpath, os.path.realpath)]
    for path in (*named, *usual):
        entries = [path]
        with contextlib.suppress(OSError):
            entries += [f"{path}/{name}" for name in os.listdir(path)]
        paths += [hop for entry in entries for hop in list(_hops(entry))[1:]]
    return (path[len(root) + 1 :] for path in paths if path.startswith(root + "/"))


def _repositories(top: str) -> Iterator[tuple[str, str]]:
    """Each folder from `top` upwards, and the folder where git would keep its settings."""
    while top:
        pointer = _read(top, ".git").removeprefix("gitdir:").strip()
        git = os.path.join(top, pointer or ".git")
        yield top, os.path.realpath(os.path.join(git, _read(git, "commondir").strip()))
        top = top.rpartition("/")[0]


def _hops(path: str) -> Iterator[str]:
    """Where a chain of links leads, for each link: replacing any of them changes what runs."""
    with contextlib.suppress(OSError):
        for _ in range(40):
            folder, name = os.path.split(path)
            folder = os.path.realpath(folder)
            yield os.path.normpath(f"{folder}/{name}")
            path = os.path.join(folder, os.readlink(f"{folder}/{name}"))


def _read(folder: str, name: str) -> str:
    try:
        with Cursor(folder) as cursor:
            data = b"".join(data for _, data in cursor.pieces(name, _MAX_CONFIG))
    except OSError:
        return ""
    return os.fsdecode(data).replace("\0", "")
