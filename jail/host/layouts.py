"""The entries of toolchains.txt, and the host paths that they name for this caller."""

from __future__ import annotations

import os

from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping

    from jail.host.stat_cache import StatCache

Entry = dict[str, list[list[str]]]  # for each key, the words of its lines

_SHARED_FOLDERS = ("/tmp", "/var/tmp", "/dev", "/proc", "/sys", "/run", "/etc", "/var", "/opt")


def _parse(text: str) -> list[Entry]:
    entries: list[Entry] = []
    for line in text.splitlines():
        if line.startswith("["):
            entries.append({})
        elif found := line.partition("#")[0].split():
            entries[-1].setdefault(found[0], []).append(found[1:])
    return entries


with open(os.path.join(os.path.dirname(__file__), "toolchains.txt"), "rb") as _file:
    ENTRIES = _parse(_file.read().decode())

_DEFAULTS = {line[0]: "".join(line[1:]) for entry in ENTRIES for line in entry.get("place", ())}


def words(entry: Entry, key: str) -> list[str]:
    return [word for line in entry.get(key, ()) for word in line]


def matches(name: str, pattern: str) -> bool:
    """A pattern may hold one `*`."""
    start, star, end = pattern.partition("*")
    return name.startswith(start) and name[len(start) :].endswith(end) if star else name == pattern


def is_too_wide(path: str, home: str) -> bool:
    """Whether a folder holds far more than one tool's files, whatever a variable claims."""
    return within(home, path) or path in _SHARED_FOLDERS


def existing(stats: StatCache, pattern: str) -> list[str]:
    """The paths that an absolute pattern matches. `stats` will notice when another appears."""
    found = [""] if pattern.startswith("/") else []
    for part in filter(None, pattern.split("/")):
        if "*" in part:
            found = [
                f"{folder}/{name}"
                for folder in found
                for name in stats.names(os.path.realpath(folder))
                if matches(name, part)
            ]
        else:  # stopping at the first missing name leaves one path to check before each run
            found = [f"{folder}/{part}" for folder in found if stats.lstat(f"{folder}/{part}")]
    return [path for path in found if path]


class Places:
    """Expands `~` and the variables that move a tool's folders."""

    def __init__(self, env: Mapping[str, str], home: str) -> None:
        self._env, self._home = env, home

    def expand(self, pattern: str) -> str:
        """Empty if the pattern starts with a variable that has no value and no default."""
        first, slash, rest = pattern.partition("/")
        if first == "~":
            first = self._home
        elif first.startswith("$"):
            first = self._given(first[1:]) or self.expand(_DEFAULTS[first[1:]])
            if not first:
                return ""
        return first + slash + rest

    def find(self, stats: StatCache, patterns: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each path that exists, after the pattern that matches it."""
        for pattern in patterns:
            for path in existing(stats, self.expand(pattern)):
                yield pattern, path

    def variable(self, pattern: str) -> dict[str, str]:
        """What a tool in the jail must be told to find `pattern`, if it is not in its usual place.

        XDG's variables stay outside, since they would move every other program's files too.
        """
        first = pattern.partition("/")[0]
        if not first.startswith("$") or first.startswith("$XDG_"):
            return {}
        value = self.expand(first)
        return {} if value == Places({}, self._home).expand(first) else {first[1:]: value}

    def inside(self, pattern: str, path: str) -> str:
        """Where a tool in the jail looks for the host's `path`, which `pattern` matched."""
        first = pattern.partition("/")[0]
        if not first.startswith("$XDG_"):
            return path
        return Places({}, self._home).expand(first) + path[len(self.expand(first)) :]

    def _given(self, name: str) -> str:
        value = self._env.get(name) or self._env.get(name.swapcase(), "")  # npm takes either case
        value = value.partition(":")[0]  # of a list such as GOPATH, the first is written to
        value = self._home + value[1:] if value.startswith("~/") else value
        return os.path.normpath(value) if value.startswith("/") and "*" not in value else ""
