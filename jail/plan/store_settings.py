"""The caller's settings for package managers, without credentials. No workspace affects them."""

from __future__ import annotations

import os

from jail.host import layouts
from jail.host.layouts import matches, words
from jail.host.redaction import without_credentials, without_path_tokens
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Mapping, Sequence

    from jail.host.stat_cache import StatCache

MAX_SIZE = 1 << 18


class SettingsFile(Record):
    data: bytes
    had_login: bool
    hops: tuple[str, ...]  # its real path, and the symlinks on the way there


class Settings(Record):
    """Those of one entry of toolchains.txt."""

    files: tuple[tuple[str, str, SettingsFile], ...]  # the pattern, and the path in the jail
    env: dict[str, str]
    env_had_login: bool


def find(
    stats: StatCache, env: Mapping[str, str], home: str, in_use: Container[int]
) -> dict[int, Settings]:
    """By the entries' numbers. `in_use` has those of the caller's toolchains."""
    places, found = layouts.Places(env, home), {}
    for number, entry in enumerate(layouts.ENTRIES):
        if "when" in entry and number not in in_use:
            continue
        files = [
            (pattern, places.inside(pattern, path), file)
            for pattern, *names in entry.get("settings", ())
            for _, path in places.find(stats, [pattern])
            if (file := read(stats, path, names))
        ]
        given = {
            name: env[name]
            for pattern in words(entry, "env")
            for name in (env if "*" in pattern else [pattern])
            if name in env and matches(name, pattern)
        }
        clean = {name: _without_logins(name, value) for name, value in given.items()}
        if files or given or "inherit" in entry:
            passed = {name: value for name, value in clean.items() if value}
            found[number] = Settings((*files,), passed, clean != given)
    return found


def read(
    stats: StatCache, path: str, names: Sequence[str], *, follow: bool = True
) -> SettingsFile | None:
    """The settings in the file that match `names`."""
    links: dict[str, str] = {}
    try:
        real = stats.resolve(path, links) if follow else path
    except OSError:
        return None
    if not 0 < len(data := stats.read(real, MAX_SIZE)) < MAX_SIZE:
        return None
    from jail.host import settings

    clean = without_path_tokens(without_credentials(whole := settings.selected(data, names)))
    return SettingsFile(clean, clean != whole, (*links, real))


def _without_logins(name: str, value: str) -> str:
    """A variable may list several URLs, with commas or bars between them."""
    is_proxy = name.endswith("PROXY")  # which may be given with no scheme
    for mark in ",|":
        parts = value.split(mark)
        if parts[1:] and all("://" in part or (is_proxy and "@" in part) for part in parts[:2]):
            return mark.join(_without_logins(name, part) for part in parts)
    if is_proxy and "://" not in value:
        return value.rpartition("@")[2]
    return os.fsdecode(without_path_tokens(without_credentials(os.fsencode(value))))
