"""What the file tools do with a file's bytes: ranges and edits. Nothing here does I/O."""

from __future__ import annotations

import base64
import codecs
import re

BASE64_PAGE = 24_000  # bytes, whose base64 fits one answer
_MAX_PLACES = 10
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LINE_END = r"(?:\r\n|(?<!\r)\n)"


def _encoding(data: bytes) -> tuple[bytes, str]:
    return next((pair for pair in _BOMS.items() if data.startswith(pair[0])), (b"", "utf-8"))


def as_utf8(data: bytes) -> bytes:
    """Text that a BOM marks as UTF-16 or UTF-32, in UTF-8. Anything else is left as it is."""
    bom, codec = _encoding(data)
    try:
        return data if codec == "utf-8" else data[len(bom) :].decode(codec).encode()
    except UnicodeDecodeError:
        return data


def line_range(data: bytes, first: int, last: int | None) -> tuple[bytes, str]:
    """The lines, numbered from 1 as `grep -n` numbers them, and a remark on which they are."""
    total = data.count(b"\n") + (not data.endswith(b"\n") and bool(data))
    if last is not None and last < first:
        raise ValueError(f"end_line {last} is before start_line {first}")
    if first > total:
        raise ValueError(f"start_line is {first}, but the file's lines number {total}")
    last = min(last or total, total)
    start = _after_lines(data, 0, first - 1)
    end = _after_lines(data, start, last - first + 1)
    return data[start:end], f"lines {first}-{last} of {total}"


def _after_lines(data: bytes, position: int, count: int) -> int:
    for _ in range(count):
        position = data.find(b"\n", position) + 1 or len(data)
    return position


def base64_page(data: bytes, offset: int) -> tuple[bytes, str]:
    if offset > len(data):
        raise ValueError(f"offset is {offset}, but the file's size is {len(data)}")
    end = min(offset + BASE64_PAGE, len(data))
    more = f"; go on with offset={end}" if end < len(data) else ""
    return base64.b64encode(data[offset:end]), f"bytes {offset}-{end} of {len(data)}{more}"


def from_base64(content: str) -> bytes:
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"content is not base64 ({error}), so nothing was written") from None


def edited(data: bytes, old: str, new: str, replace_all: bool) -> tuple[bytes, int]:
    """The new content, and the number of replacements. Every other byte stays as it is."""
    bom, codec = _encoding(data)
    errors = "surrogateescape" if codec == "utf-8" else "surrogatepass"
    text = data[len(bom) :].decode(codec, errors)
    if bom:
        old, new = old.removeprefix("\ufeff"), new.removeprefix("\ufeff")
    if not old:
        raise ValueError("old_text is empty; to create or replace a file, use write_file")
    # Models write LF, whatever the file has.
    has_crlf = "\r\n" in text
    pattern = re.compile(_LINE_END.join(map(re.escape, re.split(r"\r?\n", old))))
    if not (found := pattern.search(text)):
        raise ValueError(
            "old_text is not in the file; read the file again, and copy the text with its exact"
            " spaces and tabs"
        )
    if not replace_all and pattern.search(text, found.start() + 1):
        raise ValueError(
            f"old_text is in the file more than once, at lines {_places(pattern, text)}; add the"
            " text around the one to change, or pass replace_all=true"
        )
    with_lf = new.replace("\r\n", "\n")
    with_crlf = with_lf.replace("\n", "\r\n")
    line_end = -1

    def replacement(match: re.Match[str]) -> str:
        """New lines end as the line does on which the match starts, or else the line before."""
        nonlocal line_end
        if not has_crlf:
            return new
        if line_end < match.start() <= last_end:
            line_end = text.find("\n", match.start())
        end = line_end if match.start() <= last_end else last_end
        return with_crlf if text[end - 1 : end] == "\r" else with_lf

    last_end = text.rfind("\n")
    result, count = pattern.subn(replacement, text)
    return bom + result.encode(codec, errors), count


def _places(pattern: re.Pattern[str], text: str) -> str:
    lines: list[str] = []
    start = 0
    while found := pattern.search(text, start):
        if len(lines) == _MAX_PLACES:
            return ", ".join(lines) + " and more"
        lines.append(str(text.count("\n", 0, found.start()) + 1))
        start = found.start() + 1
    return ", ".join(lines)
