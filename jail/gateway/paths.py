"""One spelling for a URL's path, so that a rule and a server read the same thing. No I/O."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from jail.gateway.refusal import malformed

_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})?")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_BEYOND_ASCII = re.compile(r"[\x80-\xff]")
_DECODINGS = 3


def escaped(text: str) -> str:
    """With each byte beyond ASCII as an escape. `text` holds bytes, read as Latin-1."""
    return _BEYOND_ASCII.sub(lambda byte: f"%{ord(byte[0]):02X}", text)


def canonical(path: str) -> str:
    """RFC 3986's normal form: needless escapes undone, `.` and `..` resolved."""
    segments: list[str] = []
    for segment in (given := _ESCAPE.sub(_normal_escape, path).split("/")[1:]):
        if segment == "..":
            del segments[-1:]
        elif segment != ".":
            segments.append(segment)
    if given[-1] in (".", ".."):
        segments.append("")
    return "/" + "/".join(segments)


def _normal_escape(escape: re.Match[str]) -> str:
    if escape[1] is None:
        raise malformed("the path has a % that starts no escape")
    char = chr(int(escape[1], 16))
    return char if _UNRESERVED.match(char) else escape[0].upper()


def loosest(path: str) -> str:
    """A canonical path as the most lenient server would read it.

    Such servers decode more than once, take `\\` for `/`, drop `;parameters` and merge slashes.
    """
    for _ in range(_DECODINGS):
        path = unquote(path, "latin-1")
    return re.sub("//+", "/", re.sub(";[^/]*", "", path.replace("\\", "/")))


def could_climb(loose: str) -> bool:
    """Whether a path from `loosest` still has a dot segment, a NUL, or an escape to hide one."""
    dots = any(segment.strip() in (".", "..") for segment in loose.split("/"))
    return dots or "\0" in loose or unquote(loose, "latin-1") != loose


def encoded(pattern: str) -> str:
    """A rule's path, spelled as a client would send it."""
    escaped = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", pattern), "/%*:@!$&'()+,;=[]")
    return _ESCAPE.sub(_normal_escape, escaped)


def matches(pattern: str, path: str) -> bool:
    """`*` stands for any run of characters. Linear, since the jail chooses `path`."""
    first, *rest = pattern.split("*")
    if not rest or not path.startswith(first):
        return path == pattern
    at = len(first)
    for part in rest[:-1]:
        if (found := path.find(part, at)) < 0:
            return False
        at = found + len(part)
    return path[at:].endswith(rest[-1])
