"""The paths that git's settings name: hook folders, included files, and scripts in commands."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.workspace.files.cursor import FILE
from jail.workspace.git.files import Unreadable, parsing

MAX_CONFIG = 4 << 20
_MAX_FILES = 1000
_INCLUDE = re.compile(r"include(if\..*)?\.path", re.S)
_PATH = re.compile(r"core\.(hookspath|attributesfile)|init\.templatedir")
_COMMAND = re.compile(
    r"core\.(fsmonitor|editor|pager|askpass|sshcommand|gitproxy|alternaterefscommand)"
    r"|(alias|pager)\..*|diff\.external|interactive\.difffilter|instaweb\.httpd|imap\.tunnel"
    r"|(difftool|mergetool|browser|man)\..*\.path|submodule\..*\.update|remote\..*\.vcs"
    r"|sendemail\..*(cmd|smtpserver)"
    r"|.*\.(\w*command|\w*cmd|clean|smudge|process|textconv|driver|editor|helper|program"
    r"|uploadpack|receivepack|\w*hook|path)",
    re.S,
)
_COMMAND_VARIABLES = """
    GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_PAGER GIT_SSH GIT_SSH_COMMAND GIT_ASKPASS GIT_EXTERNAL_DIFF
    GIT_PROXY_COMMAND SSH_ASKPASS EDITOR VISUAL PAGER
""".split()


class Named(NamedTuple):
    path: str  # absolute
    whole: bool  # whether all that is beneath it is meant too


def parse(data: bytes) -> list[tuple[str, str]]:
    """Each setting of one file, with its key in lower case. Includes are not followed."""
    from dulwich.config import ConfigFile

    with parsing("its config"):
        config = ConfigFile.from_file(io.BytesIO(data), expand_includes=False)
        return [
            (os.fsdecode(b".".join((*section, key))).lower(), os.fsdecode(value))
            for section in dict.fromkeys(config.sections())
            for key, value in config.items(section)
        ]


def named(folders: Iterable[str]) -> set[Named]:
    """What the settings name for the repositories whose work trees start at any of `folders`."""
    shared = [*_settings(_global_files()), *_from_environment()]
    # The workspace may become a repository later, so the shared settings count without one too.
    found = set(_paths(shared, next(iter(folders))))
    for top, git in _repositories(folders):
        common = os.path.realpath(os.path.join(git, read_text(git + "/commondir").strip()))
        own = list(_settings([common + "/config", git + "/config.worktree"]))
        if work_tree := dict(own).get("core.worktree"):
            top = os.path.join(git, work_tree)
        found |= {Named(common + "/hooks", True), *_paths(shared + own, top, git)}
    return found


def _repositories(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each work tree with its git folder, and then those of its submodules."""
    for top in folders:
        pointer = read_text(top + "/.git").removeprefix("gitdir:").strip()
        git = os.path.join(top, pointer or ".git")
        if not os.path.isdir(git):
            if not os.path.isfile(top + "/HEAD"):
                continue
            git = top
        yield top, git
        for parent, inner, names in os.walk(git + "/modules"):
            if "HEAD" in names:
                inner[:] = {"modules"}.intersection(inner)
                yield top, parent


def _global_files() -> list[str]:
    """All that git might read, even where a variable has it read another for now."""
    home = os.path.expanduser("~")
    xdg = os.environ.get("XDG_CONFIG_HOME") or home + "/.config"
    files = ["/etc/gitconfig", home + "/.gitconfig", home + "/.config/git/config"]
    files += [xdg + "/git/config"]
    files += [os.environ.get(f"GIT_CONFIG_{scope}", "") for scope in ("SYSTEM", "GLOBAL")]
    # A git that was built for another prefix has its system file there.
    files += [f"{folder}/../etc/gitconfig" for folder in _search_path("git")]
    return [os.path.abspath(path) for path in files if path]


def _search_path(program: str) -> list[str]:
    return [folder for folder in os.get_exec_path() if os.path.exists(f"{folder}/{program}")]


def _from_environment() -> Iterator[tuple[str, str]]:
    for name, value in os.environ.items():
        if name in _COMMAND_VARIABLES:
            yield "core.editor", value
        elif name == "GIT_TEMPLATE_DIR":
            yield "init.templatedir", value
        elif name.startswith("GIT_CONFIG_KEY_"):
            setting = os.environ.get(name.replace("_KEY_", "_VALUE_"), "")
            if _INCLUDE.fullmatch(value.lower()):
                yield from _settings([os.path.expanduser(setting)])
            yield value.lower(), setting


def _settings(files: list[str]) -> Iterator[tuple[str, str]]:
    """Every include is followed, whatever its condition, since a checkout can make it true."""
    for path in files:
        yield "include.path", path
        data = _read(path)
        try:
            values = parse(data) if data else []
        except Unreadable:  # git may make more of it than dulwich, so any value could be anything
            words = re.findall(r'=[ \t]*"?([^"\n]+)', os.fsdecode(data))
            values = [(key, word) for word in words for key in ("include.path", "core.editor")]
        for key, value in values:
            if not _INCLUDE.fullmatch(key):
                yield key, value
            elif value and len(files) < _MAX_FILES:
                other = os.path.join(os.path.dirname(path), os.path.expanduser(value))
                if other not in files:
                    files.append(other)


def _paths(values: list[tuple[str, str]], *bases: str) -> Iterator[Named]:
    for key, value in values:
        if value and (_INCLUDE.fullmatch(key) or _PATH.fullmatch(key)):
            yield from (Named(os.path.join(b, os.path.expanduser(value)), True) for b in bases)
        elif _COMMAND.fullmatch(key) and not _is_plain_alias(key, value):
            for word in words_of(value):
                yield from (Named(os.path.join(base, word), False) for base in bases)
            for program in re.findall(r"(?:^!?|[;&|(])\s*([\w.-]+)(?![^\s;&|)])", value):
                names = (program, "git-credential-" + program)
                for folder in os.get_exec_path():
                    yield from (Named(os.path.join(bases[0], folder, n), False) for n in names)


def _is_plain_alias(key: str, value: str) -> bool:
    """Such an alias runs only git, unless it passes git a command, as `rebase --exec` does."""
    runs = re.search(r"^\s*!|(^|\s)(-[cx]|--exec|--extcmd|run|foreach)\b", value)
    return key.startswith("alias.") and not runs


def words_of(command: str) -> Iterator[str]:
    """Whatever in a shell command might be a script. A wrong guess only holds a file back."""
    words = re.split(r"""[\s;&|<>()`'"=!]+""", command)
    words += [command, *re.findall(r'"([^"]*)"', command), *re.findall(r"'([^']*)'", command)]
    words += re.findall(r"(?:\\ |[^\s!])+", command)
    for word in filter(None, words):
        word = word.replace("\\ ", " ")
        yield os.path.expanduser(os.path.expandvars(word))
        # What follows `$(git rev-parse --show-toplevel)` or a variable starts from the work tree.
        yield re.split(r"\$\w+|[})`]", word)[-1].lstrip("/")
    for module in re.findall(r"\s-m\s*([\w.]+)", command):
        stem = module.replace(".", "/")
        yield from (stem + ".py", stem + "/__main__.py", stem + "/__init__.py")


def read_text(path: str) -> str:
    return os.fsdecode(_read(path))


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(os.open(path, FILE), "rb") as file:
                return file.read(MAX_CONFIG).replace(b"\0", b"")
    return b""
