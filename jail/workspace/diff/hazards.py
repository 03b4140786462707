"""Files that would run on the host without anyone asking, and so are held back from an apply.

Code that someone must choose to run (a Makefile, a test) is not among them: that is what review is
for. Removing a file runs nothing, so deletions are never held back. hazards.txt has the names.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jail.workspace.files import content, tree
from jail.workspace.files.cursor import Cursor, descend
from jail.workspace.files.pack import Packs
from jail.workspace.files.tree import Edit
from jail.workspace.git import settings
from jail.workspace.git.settings import Named

if TYPE_CHECKING:
    from jail.workspace.files.cursor import Task

_GIT_RUNS = frozenset(("hooks", "config", "config.worktree", "commondir"))
_MARKS = frozenset(("head", "objects", "refs", "commondir"))  # by which git knows a repository
_SITE_FOLDERS = ("site-packages", "dist-packages")
_CHECKPOINTS = (b"PK\3\4", b"\x80")  # PyTorch names its zip files and pickles `.pth` too
_MAX_PTH = _MAX_CALLER = 1 << 16
_CALLERS = """
    .envrc .husky/* .pre-commit-config.y*ml prek.toml lefthook*.* .lefthook*.* mise*.toml
    .mise*.toml .claude/settings*.json .cursor/hooks.json .codex/hooks.json
""".split()


class _Rule:
    """One name in a set of paths, and the names that may follow it."""

    def __init__(self) -> None:
        self.file = False  # a path ends here, and means a file or link
        self.whole = False  # a path ends here, and means all that is beneath it too
        self.names: dict[str, _Rule] = {}
        self.globs: dict[str, _Rule] = {}

    def add(self, path: str, *, whole: bool = True, wild: bool = False) -> None:
        rule = self
        for name in map(_fold, path.split("/")):
            table = rule.globs if wild and ("*" in name or "?" in name) else rule.names
            rule = table.setdefault(name, _Rule())
        rule.file = True
        rule.whole |= whole

    def follow(self, name: str) -> Iterator[_Rule]:
        if name in self.names:
            yield self.names[name]
        if self.globs and self._any_glob.match(name):
            yield from (r for form, r in self.globs.items() if fnmatch.fnmatchcase(name, form))

    @functools.cached_property
    def _any_glob(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.globs)))


class _Context(NamedTuple):
    """What the path to a folder means for the entries in it."""

    rules: tuple[_Rule, ...]  # those that the path has begun to match
    held: bool = False


@functools.cache
def _anywhere() -> _Rule:
    root = _Rule()
    with open(os.path.join(os.path.dirname(__file__), "hazards.txt"), encoding="utf-8") as file:
        for path in re.sub(r"(?m)^#.*", "", file.read()).split():
            start, choices, end = re.split("[{}]", path) if "{" in path else (path, "", "")
            for choice in choices.split(","):
                root.add(start + choice + end, wild=True)
    return root


def find(workspace: str, edits: list[Edit], packs: Packs) -> set[Edit]:
    """The edits to hold back. A folder's edit is included only if all beneath it must wait."""
    root = os.path.realpath(workspace)
    rules = _Rule()
    for path, whole in _named(root, edits):
        if path.startswith(root + "/"):
            rules.add(path[len(root) + 1 :], whole=whole)
    # The workspace may itself be `.venv` or `.vscode`, so match its own path against rules too.
    begun: tuple[_Rule, ...] = ()
    for name in map(_fold, root.split("/")[1:]):
        begun = tuple(inner for rule in (*begun, _anywhere()) for inner in rule.follow(name))
    with Cursor(workspace) as host:
        search = _Search(host, packs)
        descend(search.folder(edits, _Context((rules, *begun))))
    return search.held


def _fold(name: str) -> str:
    """The name as read by a filesystem that ignores case and trailing dots or spaces."""
    return name.casefold().rstrip(". ") or name


class _Search:
    def __init__(self, host: Cursor, packs: Packs) -> None:
        self.held: set[Edit] = set()
        self._host = host
        self._packs = packs

    def folder(self, edits: list[Edit], context: _Context) -> Task:
        bare = _bare_repository_parts(self._host, edits)
        outer = (*context.rules, _anywhere(), *self._imported_at_start())
        names = {edit.name for edit in edits}
        for edit in edits:
            if not edit.after:
                continue
            name = _fold(edit.name)
            rules = tuple(inner for rule in outer for inner in rule.follow(name))
            held = context.held or name in bare or any(rule.whole for rule in rules)
            if not tree.is_folder(edit.after):
                # A link in place of a folder on the way could supply the rest of a listed path.
                named = bool(rules) if edit.after and stat.S_ISLNK(edit.after.mode) else False
                named |= any(rule.file for rule in rules)
                if held or named or self._runs(edit, name, names):
                    self.held.add(edit)
            elif name in bare & _MARKS:
                self.held.add(edit)  # even an empty folder would complete the repository
            elif edit.children:
                # git/folders.py knows a `.git` by that spelling alone.
                held |= name in (".git", "git~1") and edit.name != ".git"
                self._host.enter(edit.name)
                yield self.folder(edit.children, _Context(rules, held))
                self._host.leave()

    def _runs(self, edit: Edit, name: str, edited: set[str]) -> bool:
        """Whether a file or link is a hazard that no list of names could tell."""
        assert edit.after is not None
        if name in (".git", "git~1"):  # sends git to a folder of the jail's choosing
            return True
        if name.endswith(".pth"):
            pieces = self._packs.pieces(edit.after.data) if tree.is_file(edit.after) else iter(())
            offset, data = next(pieces, (0, b""))
            return bool(offset) or not data.startswith(_CHECKPOINTS)
        if re.fullmatch(r"\w+(\.(cpython-[\w-]+|abi3))?\.so", name):
            # Python would import this in place of a source that the reviewer sees unchanged.
            source = edit.name.partition(".")[0] + ".py"
            return source not in edited and self._host.status(source) is not None
        return False

    def _imported_at_start(self) -> Iterator[_Rule]:
        """The modules that the host's `.pth` files in this folder import."""
        if not self._host.names or self._host.names[-1] not in _SITE_FOLDERS:
            return
        rule = _Rule()
        for name, status in self._host.listing():
            if name.endswith(".pth"):
                size = min(status.st_size, _MAX_PTH)
                with contextlib.suppress(OSError):
                    code = os.fsdecode(content.join(size, self._host.pieces(name, size)))
                    for module in re.findall(
                        r"""(?:import\s+|from\s+|__import__\(["'])(\w+)""", code
                    ):
                        rule.add(module)
                        rule.add(module + ".*", wild=True)
        yield rule


def _bare_repository_parts(host: Cursor, edits: list[Edit]) -> frozenset[str]:
    """git takes a folder of any name for a repository if it has a HEAD, and obeys its config."""
    written = {_fold(edit.name) for edit in edits if edit.after}
    if written.isdisjoint(_MARKS | _GIT_RUNS):
        return frozenset()
    on_host = {name.lower() for name in ("HEAD", *_MARKS, *_GIT_RUNS) if host.status(name)}
    if not _is_repository(written | on_host):
        return frozenset()
    if _is_repository(on_host) or _GIT_RUNS.isdisjoint(on_host):
        return _GIT_RUNS
    # An earlier apply may have brought this config, harmless until the repository is complete.
    return _GIT_RUNS | _MARKS


def _is_repository(names: set[str]) -> bool:
    return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)


def _named(root: str, edits: list[Edit]) -> Iterator[Named]:
    """The paths that the host's settings name, and every link on the way to each."""
    found = settings.named(_possible_repositories(root, edits)) | {Named(root + "/.envrc", True)}
    if startup := os.environ.get("PYTHONSTARTUP"):
        found.add(Named(os.path.abspath(os.path.expanduser(startup)), False))
    found |= set(_called_by_hooks(root, [path for path, whole in found if whole]))
    for path, whole in found:
        with contextlib.suppress(OSError, ValueError):
            yield Named(os.path.normpath(path), whole)
            yield from (Named(hop, whole) for hop in _hops(path))
            for name in os.listdir(path) if whole else ():
                yield from (Named(hop, True) for hop in _hops(f"{path}/{name}"))


def _called_by_hooks(root: str, folders: list[str]) -> Iterator[Named]:
    """The scripts that the host's hooks and `.envrc` name. What those call is not followed."""
    patterns = [glob.escape(folder) + "/*" for folder in folders]
    patterns += [f"{glob.escape(root)}/{pattern}" for pattern in _CALLERS]
    for caller in {path for pattern in patterns for path in glob.glob(pattern)}:
        if caller.endswith(".sample"):
            continue
        code = re.sub(r"(?m)^\s*#.*", "", settings.read_text(caller)[:_MAX_CALLER])
        for word in re.findall(r"""(?:\bsource\w*|(?<!\S)\.)[ \t]+["']?([\w./-]+)""", code):
            yield Named(os.path.join(root, word), False)
        for word in set(settings.words_of(code)):
            for path in (os.path.join(base, word) for base in (root, os.path.dirname(caller))):
                if os.path.isfile(path) and (path.endswith(".sh") or os.access(path, os.X_OK)):
                    yield Named(path, False)


def _possible_repositories(root: str, edits: list[Edit]) -> list[str]:
    """The workspace, the folders above it, and the repositories on the way to an edit."""
    folders = [root]
    while folders[-1].count("/") > 1:
        folders.append(os.path.dirname(folders[-1]))
    with Cursor(root) as host:
        for _, edit in tree.each_edit(edits, host):
            if edit.children:
                host.enter(edit.name)
                if host.status(".git"):
                    folders.append(os.path.join(root, *host.names))
                host.leave()
    return folders


def _hops(path: str) -> Iterator[str]:
    """Where a chain of links leads, for each link: replacing any of them changes what runs."""
    with contextlib.suppress(OSError):
        for _ in range(40):
            folder, name = os.path.split(path.rstrip("/"))
            folder = os.path.realpath(folder)
            yield os.path.normpath(f"{folder}/{name}")
            path = os.path.join(folder, os.readlink(f"{folder}/{name}"))
