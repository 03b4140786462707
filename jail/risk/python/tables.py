"""Long tables of constants, taken out of Python source so that data counts against no limit."""

from __future__ import annotations

import re

from jail.risk.scan import LEFT_OUT

MIN_TOKENS = 1000
KEPT_ITEMS = 32  # as many as an expression keeps values

STRING = (
    r"'''(?:[^'\\]|\\.|'(?!''))*+'''|"
    r'"""(?:[^"\\]|\\.|"(?!""))*+"""|'
    r"'(?:[^'\\\n]|\\.)*+'|"
    r'"(?:[^"\\\n]|\\.)*+"'
)
_TOKEN = re.compile(
    rf"""[\s:+-]*+(?:
        (?P<data>[rRbBuU]{{0,2}}(?:{STRING})|\#[^\n\r]*+|\.?\d[\d_]*+(?:\.\d*+)?(?:[eE][+-]?\d++)?
            |(?:True|False|None)\b)
        |(?P<comma>,)|(?P<open>[\[({{])|(?P<close>[\])}}])|\w*+(?:{STRING})|\w++|['"][^\n]*+|.|\Z)""",
    re.DOTALL | re.VERBOSE,
)


class _Bracket:
    def __init__(self, first_token: int) -> None:
        self.first_token = first_token
        self.commas = 0
        self.cut = 0  # where the items that are kept end
        self.is_mapping = False


def shorten(text: str) -> tuple[str, int]:
    """The source with the same line numbers, and how many of its characters are long strings."""
    brackets: list[_Bracket] = []  # those that are open, and have held only constants
    cuts: list[tuple[int, int, str]] = []
    strings: list[tuple[int, int]] = []
    for count, token in enumerate(_TOKEN.finditer(text)):
        kind = token.lastgroup
        if kind is None:
            brackets.clear()
        elif kind == "open":
            brackets.append(_Bracket(count))
        elif kind == "data" and token.end() - token.start() > MIN_TOKENS:
            strings.append(token.span())
        if not brackets:
            continue
        inner = brackets[-1]
        if kind == "comma":
            inner.commas += 1
            if inner.commas == KEPT_ITEMS:
                inner.cut = token.end()
        elif kind == "close":
            brackets.pop()
            if inner.cut and count - inner.first_token > MIN_TOKENS:
                while cuts and cuts[-1][0] > inner.cut:
                    cuts.pop()
                while strings and strings[-1][0] >= inner.cut:
                    strings.pop()
                stars = "**" if inner.is_mapping and token["close"] == "}" else "*"
                cuts.append((inner.cut, token.end() - 1, stars + LEFT_OUT))
        elif ":" in token[0][: token.start(kind or 0) - token.start()]:
            brackets[-1 - (kind == "open" and len(brackets) > 1)].is_mapping = True
    pieces, start = [], 0
    for first, last, stand_in in cuts:
        pieces += [text[start:first], stand_in, "\n" * text.count("\n", first, last)]
        start = last
    return "".join([*pieces, text[start:]]), sum(end - start for start, end in strings)
