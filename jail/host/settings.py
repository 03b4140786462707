"""The chosen settings of a package manager's file: INI, TOML, YAML, properties or Maven's XML.

Only named settings are kept. Any other may be a secret under a name that gives no hint, or a proxy,
a certificate or a folder that the jail does not have.
"""

from __future__ import annotations

from jail.host.layouts import matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_NAME_MARKS = str.maketrans("", "", "\"' \t")


def selected(data: bytes, names: Sequence[str]) -> bytes:
    """The settings that match `names`, or with no names all. They may hold credentials."""
    is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    if names:
        text = (_elements if text.lstrip().startswith("<") else _lines)(text, names)
    return text.encode()


def _lines(text: str, names: Sequence[str]) -> str:
    """A setting's name is its table's and its own, joined by a dot."""
    kept: list[str] = []
    table = heading = quote = ""
    depth, wanted, is_yaml = 0, False, False
    for line in text.splitlines():
        bare = line.strip()
        if not (quote or depth):
            if not bare or bare[0] in "#;":
                continue
            name, separator = _name_of(bare)
            if is_yaml and line[0] in " \t-":
                pass  # more of the value above
            elif bare[0] == "[":
                heading, wanted = bare.partition("#")[0], False
                table = heading.translate(_NAME_MARKS).strip("[]") + "."
                continue
            elif line[0] not in " \t" or separator == "=":
                wanted = any(matches(table + name, pattern) for pattern in names)
                is_yaml = separator == ":"
        line, quote, depth = _scan(line, quote, depth)
        if wanted:
            kept += [heading, line] if heading else [line]
            heading = ""
    return "".join(f"{line}\n" for line in kept)


def _name_of(line: str) -> tuple[str, str]:
    """The name that a line sets, and what follows the name. Yarn 1 puts only a space there."""
    name, equals, _ = line.partition("=")
    if equals and "://" not in name and ": " not in name:
        return name.translate(_NAME_MARKS), "="
    name = line.split()[0]
    return name.rstrip(":").translate(_NAME_MARKS), ":" if name.endswith(":") else ""


def _scan(line: str, quote: str, depth: int) -> tuple[str, str, int]:
    """The line without its comment, and the string and the brackets that it leaves open."""
    at = 0
    while at < len(line):
        step, mark = 1, line[at]
        if quote:
            if line.startswith(quote, at):
                step, quote = len(quote), ""
            elif mark == "\\" and quote[0] == '"':
                step = 2
        elif mark in "\"'":
            quote = mark * 3 if line.startswith(mark * 3, at) else mark
            step = len(quote)
        elif mark == "#" and line[at - 1 : at] in " \t":
            line = line[:at].rstrip()
        else:
            depth = max(depth + (mark in "[{") - (mark in "]}"), 0)
        at += step
    return line, quote if len(quote) == 3 else "", depth


def _elements(text: str, names: Sequence[str]) -> str:
    # A profile's properties are where plugins keep their logins, under any name.
    for start, end in (("<!--", "-->"), ("<properties>", "</properties>")):
        first, *others = text.split(start)
        text = first + "".join(other.partition(end)[2] for other in others)
    kept = ""
    for name in names:
        content, end, _ = text.partition(f"<{name}>")[2].partition(f"</{name}>")
        kept += f"<{name}>{content}{end}\n" if end else ""
    return kept and f"<settings>\n{kept}</settings>\n"
