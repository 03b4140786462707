"""The caller's interpreters and compilers, found by their layouts without exposing home.

Only the caller's PATH, its own Python and the places in toolchains.txt are consulted. Nothing is
read from the command or from a folder that a jail may have written, so neither can show a path.
"""

from __future__ import annotations

import os
import stat
import sys

from jail.host import layouts
from jail.host.layouts import ENTRIES, matches, words
from jail.host.stat_cache import StatCache, names
from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

SYSTEM_TREES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/gnu")

# Each enters the jail if it names a place that is shown.
LOCATION_VARIABLES = [word for entry in ENTRIES for word in words(entry, "locates")]

# What an installation prefix holds. Anything else there, such as pip.conf or .condarc, may be
# private, and then the prefix is shown part by part.
_USUAL_PARTS = (
    ".gitignore .lock BUILD CACHEDIR.TAG CHANGELOG.md LICENSE NOTICE README README.md README.txt"
    " bin include lib lib64 libexec man pyvenv.cfg sbin share".split()
)
_PREFIXES = [entry for entry in ENTRIES if "holds" in entry or "inside" in entry]
PARTS = {*_USUAL_PARTS, *(word for entry in _PREFIXES for word in words(entry, "parts"))}
_MAX_ENTRIES = 2000  # of one folder on PATH that are searched for symlinks


class Toolchains:
    def __init__(
        self,
        env: Mapping[str, str],
        home: str,
        untrusted: Sequence[str],
        pythons: Sequence[str],
        relied_on: StatCache,
    ) -> None:
        self.entries: set[int] = set()  # the numbers of the entries whose `when` is met
        self.variables: dict[str, str] = {}  # that lead a tool to what is shown
        self.skipped: list[str] = []  # programs that would fail on a read-only toolchain
        self.shown: dict[str, bool] = {}  # real path: whether its layout is a known one
        self.links: dict[str, str] = {}  # the symlinks on the way to them
        self.relied_on: list[str] = []  # a change to one of these may alter the result
        self._home, self._untrusted = home, untrusted
        self._stats = StatCache()
        self._places, self._watched = layouts.Places(env, home), relied_on
        self._visited: set[str] = set()

        path = [folder for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
        for number, entry in enumerate(ENTRIES):
            if "when" in entry and self._add_entry(entry, path):
                self.entries.add(number)
        for prefix in (sys.prefix, sys.base_prefix):
            self._add_folder(f"{prefix}/bin", alone=False)
        for python in (sys.executable, *pythons):
            self._add_folder(os.path.dirname(python), alone=False)
            self._add_program(python)
        for folder in path:
            self._add_folder(folder, alone=True)
        if env.get("JAVA_HOME", "").startswith("/"):
            self._add_folder(env["JAVA_HOME"] + "/bin", alone=False)

    def covers(self, path: str) -> bool:
        """A folder of no known layout shows its programs, and none of the folders in it."""
        whole = [tree for tree, known in self.shown.items() if known]
        if path in self.shown or any(within(path, tree) for tree in (*SYSTEM_TREES, *whole)):
            return True
        return os.path.dirname(path) in self.shown and not os.path.isdir(path)

    def _add_entry(self, entry: layouts.Entry, path: Sequence[str]) -> bool:
        """Show a version manager's folders if it is in use. `path` lists the folders on PATH."""
        places, watched, when = self._places, self._watched, words(entry, "when")
        folders = [places.expand(word) for word in when if word[0] in "~$/"]
        programs = [word for word in when if word[0] not in "~$/"]
        spellings = {*folders, *map(os.path.realpath, folders)}
        is_used = when == ["always"] or any(within(p, f) for p in path for f in spellings)
        if not (is_used or programs):
            return False
        found = list(places.find(watched, words(entry, "show")))
        if not is_used:
            candidates = (f"{folder}/{program}" for folder in path for program in programs)
            if not (found and any(map(watched.lstat, candidates))):
                return False
        for pattern, folder in found:
            self._show(folder)
            if self.covers(os.path.realpath(folder)):
                self.variables |= places.variable(pattern)
        self.skipped += [os.path.realpath(p) for _, p in places.find(watched, words(entry, "skip"))]
        return True

    def _resolve(self, path: str) -> str | None:
        """The real path, unless the way there leads through a place that a jail can write."""
        links: dict[str, str] = {}
        try:
            real = self._stats.resolve(path, links)
        except OSError:
            return None
        if any(within(hop, place) for hop in (*links, real) for place in self._untrusted):
            return None
        if os.path.lexists(real):
            self.links |= links
        self.relied_on += links
        return real

    def _show(self, path: str, known: bool = True) -> None:
        real = self._resolve(path) if path.startswith("/") else None
        if real is None or self.covers(real) or layouts.is_too_wide(real, self._home):
            return
        self.relied_on.append(real)
        if os.path.isdir(real) or os.path.isfile(real):
            self.shown = {
                p: was for p, was in self.shown.items() if not (known and within(p, real))
            }
            self.shown[real] = known

    def _add_folder(self, folder: str, *, alone: bool) -> bool:
        """Show the toolchain that holds `folder`. If there is none, `alone` shows the folder."""
        real = self._resolve(folder)
        if real is None or real in self._visited:
            return real is not None and self.covers(real)
        if not self.covers(real) and not self._add_layout(real):
            if not alone:
                return False
            self._show(real, known=False)
        self._visited.add(real)
        # The distribution's own links stay inside the system, and there are thousands of them.
        if real not in ("/usr/bin", "/usr/sbin", "/bin", "/sbin") and self.covers(real):
            self._follow_links(real)
        return True

    def _add_layout(self, folder: str) -> bool:
        for entry in _PREFIXES:
            if prefix := self._prefix_of(folder, entry):
                self._show_parts(prefix, words(entry, "parts"))
                self._add_base_of(prefix)
                return True
        return False

    def _prefix_of(self, folder: str, entry: layouts.Entry) -> str | None:
        for name in words(entry, "inside"):
            prefix, found, _ = f"{folder}/".partition(f"/{name}/")
            if found and ("+" not in words(entry, "parts") or self._may_be_prefix(prefix)):
                return prefix
        prefix, name = os.path.split(folder)
        if name in ("bin", "sbin", "shims", "condabin") and self._may_be_prefix(prefix):
            for line in entry.get("holds", ()):
                if all(_holds(prefix, pattern) for pattern in line):
                    return prefix
        return None

    def _may_be_prefix(self, folder: str) -> bool:
        # ~/.local looks like one, but its `share` holds every program's data.
        local = os.path.realpath(f"{self._home}/.local")
        return bool(folder) and folder != local and not within(self._home, folder)

    def _show_parts(self, prefix: str, parts: list[str]) -> None:
        if not parts:
            self._show(prefix)
            return
        self.relied_on.append(prefix)
        parts, entries = parts + (_USUAL_PARTS if "+" in parts else []), names(prefix)
        wild = [part for part in parts if "*" in part]
        wanted = [n for n in entries if n in parts or any(matches(n, part) for part in wild)]
        if wanted == entries and "+" in parts and self._may_be_prefix(prefix):
            self._show(prefix)
            return
        for name in wanted + [part for part in parts if "/" in part]:
            self._show(f"{prefix}/{name}")

    def _add_base_of(self, venv: str) -> None:
        for home in _homes(self._stats, venv):
            self._add_folder(home, alone=False)

    def _follow_links(self, folder: str) -> None:
        """pipx, uv and hand-made links in a folder on PATH lead to toolchains elsewhere."""
        if folder in self.shown or within(folder, "/usr/local"):
            self.relied_on.append(folder)
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry, _ in zip(listing, range(_MAX_ENTRIES), strict=False)]
            links = [(entry.path, os.readlink(entry)) for entry in entries if entry.is_symlink()]
        except OSError:
            return
        in_venv = os.path.exists(f"{folder}/../pyvenv.cfg")  # an earlier jail may have made it
        for path, text in links:
            if "/" in text and not self.covers(os.path.normpath(os.path.join(folder, text))):
                self._add_program(path, alone=not in_venv)

    def _add_program(self, path: str, *, alone: bool = True) -> None:
        before = len(self.relied_on)
        real = self._resolve(path)
        del self.relied_on[before:]  # a change to the link shows in its folder, which is listed
        if (
            real is None
            or self.covers(real)
            or self._add_folder(os.path.dirname(real), alone=False)
        ):
            return
        status = self._stats.lstat(real)
        if alone and status and stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IXUSR:
            self._show(real)


def uncompiled(stats: StatCache, prefixes: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The site-packages and the base Python of each venv among `prefixes` that lacks bytecode."""
    found = {}
    for venv in prefixes:
        if not os.access(f"{venv}/pyvenv.cfg", os.F_OK):
            continue
        for version in names(f"{venv}/lib")[:4]:  # there is one, unless a jail has made more
            site = f"{venv}/lib/{version}/site-packages"
            if _lacks_bytecode(stats, site) and os.path.realpath(site) == site:
                for home in _homes(stats, venv):
                    found[site] = os.path.realpath(f"{home}/{version}")
    return (*found.items(),)


def _lacks_bytecode(stats: StatCache, site: str) -> bool:
    """Whether half of the packages or more have none."""
    folders = [f"{site}/{name}" for name in stats.names(site) if name.isidentifier()]
    rest = [path for path in folders if not os.access(f"{path}/__pycache__", os.F_OK)]
    if len(rest) < (compiled := len(folders) - len(rest)):
        return False
    return sum(os.access(f"{path}/__init__.py", os.F_OK) for path in rest) >= max(compiled, 1)


def _homes(stats: StatCache, venv: str) -> list[str]:
    """The folder of the base Python, as a venv's settings give it."""
    lines = os.fsdecode(stats.read(f"{venv}/pyvenv.cfg", 8192)).splitlines()
    pairs = [line.partition("=") for line in lines if "\0" not in line]
    return [v.strip() for key, _, v in pairs if key.strip() == "home" and v.strip()[:1] == "/"]


def _holds(prefix: str, pattern: str) -> bool:
    folder, last = os.path.split(path := f"{prefix}/{pattern}")
    return any(matches(n, last) for n in names(folder)) if "*" in last else os.path.exists(path)
