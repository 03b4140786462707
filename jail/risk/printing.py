"""What `echo` and `printf` print, which matters when it is piped into an interpreter."""

from __future__ import annotations

from jail.risk.scan import (
    DECODED,
    EMPTY,
    HOLE,
    Value,
    join,
    marks_of,
)


def printed(name: str, args: list[Value]) -> Value:
    """The output of an inert program."""
    if name == "echo":
        while args and args[0].text in ("-n", "-e", "-E", "-ne", "-en"):
            args = args[1:]
        text = join([join(args, " "), Value("\n")])
    elif name == "printf" and args:
        text = _format(args[1:] if args[0].text == "--" else args)
    else:
        return Value(HOLE, marks_of(args)) if name not in ("true", "false", ":") else EMPTY
    return unescape(text) if "\\" in text.text else text


def _format(args: list[Value]) -> Value:
    if not args:
        return EMPTY
    pieces = [args[0].with_text(piece) for piece in args[0].text.replace("%b", "%s").split("%s")]
    if len(pieces) == 2:  # printf repeats its format until the arguments run out
        return join([part for arg in args[1:] for part in (pieces[0], arg, pieces[1])])
    fills = [*args[1 : len(pieces)], *[EMPTY] * len(pieces)]
    return join([part for pair in zip(pieces, fills, strict=False) for part in pair])


def unescape(value: Value) -> Value:
    """Resolve backslash escapes. Letters spelled as numbers have no purpose but disguise."""
    import re

    disguised = False

    def resolve(match: re.Match[str]) -> str:
        nonlocal disguised
        escape = match[1]
        if len(escape) == 1 and not escape.isdigit():
            return {"n": "\n", "t": "\t", "r": "\r"}.get(escape, escape)
        char = chr(int(escape[1:], 16) if escape[0] in "xu" else int(escape, 8))
        disguised |= char.isascii() and char.isalpha()
        return char.replace(HOLE, "\n")

    escapes = r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|0?[0-7]{1,3}|[ntr\\'])"
    text = re.sub(escapes, resolve, value.text)
    return Value(text, value.marks | (DECODED if disguised else 0))
