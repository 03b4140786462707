"""Reading git's files of settings, in order and with their includes.

Every command does this, and dulwich's parser takes longer to import than a command takes to run.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from jail.host.stat_cache import StatCache

MAX_SIZE = 1 << 20
_MAX_DEPTH = 10  # git's own limit on includes
_MAX_FILES = 100
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b"}


def read(stats: StatCache, path: str) -> bytes:
    """Follows symlinks, as dotfiles often are. Nothing for a file that is missing or too large."""
    try:
        data = stats.read(stats.resolve(path), MAX_SIZE + 1) if stats.lstat(path) else b""
    except (OSError, ValueError):
        return b""
    return data if len(data) <= MAX_SIZE else b""


def settings(
    stats: StatCache, path: str, home: str, holds: Callable[[str, str], bool]
) -> Iterator[tuple[str, str, str]]:
    """Each key and value, with its file. `holds(condition, file)` decides an `includeIf`."""
    opened = []

    def of(file: str, depth: int) -> Iterator[tuple[str, str, str]]:
        opened.append(file)
        for key, value in parse(read(stats, file)):
            is_conditional = key.startswith("includeif.") and key.endswith(".path")
            if key != "include.path" and not is_conditional:
                yield key, value, file
            elif depth < _MAX_DEPTH and len(opened) < _MAX_FILES:
                if not is_conditional or holds(key[len("includeif.") : -len(".path")], file):
                    other = os.path.join(os.path.dirname(file), expand(value, home))
                    yield from of(other, depth + 1)

    return of(path, 0)


def expand(path: str, home: str) -> str:
    return home + path[1:] if path.startswith("~/") else os.path.expanduser(path)


def parse(data: bytes) -> Iterator[tuple[str, str]]:
    """Keys are spelled as `git config --list` does. A key with no value is "true"."""
    text = os.fsdecode(data.removeprefix(b"\xef\xbb\xbf").replace(b"\0", b""))
    lines, section = iter(text.replace("\r\n", "\n").split("\n")), ""
    for line in lines:
        line = line.lstrip()
        if line.startswith("["):
            section, line = _heading(line)
        name, has_value, rest = line.partition("=")
        if "#" in name or ";" in name:
            name, has_value = name.partition("#")[0].partition(";")[0], ""
        if name := name.strip().lower():
            yield f"{section}.{name}", _value(rest, lines) if has_value else "true"


def _heading(line: str) -> tuple[str, str]:
    """The section, and the rest of its line."""
    name, quote, rest = line[1:].partition('"')
    if "]" in name or not quote:
        name, _, rest = line[1:].partition("]")
        return name.strip().lower(), rest
    chars, subsection = iter(rest), ""
    for char in chars:
        if char == '"':
            break
        subsection += next(chars, "") if char == "\\" else char
    return f"{name.strip().lower()}.{subsection}", "".join(chars).partition("]")[2]


def _value(line: str, more: Iterator[str]) -> str:
    if '"' not in line and "\\" not in line:
        return line.partition("#")[0].partition(";")[0].strip(" \t")
    value, spaces, quoted, chars = "", "", False, iter(line)
    while (char := next(chars, "")) and (quoted or char not in "#;"):
        if char in " \t" and not quoted:
            spaces += char if value else ""
            continue
        value += spaces
        spaces = ""
        if char == '"':
            quoted = not quoted
        elif char != "\\":
            value += char
        elif escaped := next(chars, ""):
            value += _ESCAPES.get(escaped, escaped)
        else:
            chars = iter(next(more, ""))
    return value


def render(pairs: list[tuple[str, str]]) -> bytes:
    lines = []
    for key, value in pairs:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        heading = f"{section} {_quoted(subsection)}" if subsection else section
        lines.append(f"[{heading}]\n\t{name} = {_quoted(value)}\n")
    return os.fsencode("".join(lines))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def is_true(value: str) -> bool:
    return value.lower() not in ("", "0", "false", "no", "off")
