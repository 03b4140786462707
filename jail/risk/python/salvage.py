"""The imports, assignments and calls in lines that do not parse. Another Python may run them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from jail.risk.python.tables import STRING
from jail.risk.scan import LimitError

if TYPE_CHECKING:
    from collections.abc import Callable

MAX_WORK = 1_000_000  # tokens read or compiled

_START = re.compile(
    r"(?<![\w.])(?:(?:import|from|exec)\b|[^\W\d][\w.]*+[ \t]*+(?:[(\[]|\+?=(?!=)))"
)
_TOKEN = re.compile(
    rf"""(?:[ \t]|\\\n|\#[^\n]*+)*+
    (?:(\w{{0,2}})(?:({STRING})|(['"][^\n]*+))|([\w.]++|[-+*/%=!<>:|&]++|.))""",
    re.DOTALL | re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Salvage:
    def __init__(self, lines: list[str], compile_text: Callable[[str], Any]) -> None:
        self._lines, self._compile = lines, compile_text
        self._text = "\n".join(lines)
        self._work = 0

    def statements(self, indexes: set[int]) -> list[Any]:
        found, offset = [], 0
        for index, line in enumerate(self._lines):
            if index in indexes and _START.search(line):
                pieces = self._parsed(line.strip()) or [
                    node
                    for start in _START.finditer(line)
                    for node in self._longest(self._tokens(offset + start.start()))
                ]
                found += [_on_line(node, index + 1) for node in pieces]
            offset += len(line) + 1
        return found

    def _spend(self, tokens: int) -> None:
        self._work += tokens
        if self._work > MAX_WORK:
            raise LimitError("too much of the Python code does not parse")

    def _parsed(self, text: str) -> list[Any]:
        self._spend(10 + len(text) // 4)
        try:
            return list(self._compile(text).body)
        except SyntaxError:
            return []

    def _tokens(self, position: int) -> list[tuple[str, str]]:
        """The tokens of one statement, each with the brackets that are to be closed after it."""
        tokens: list[tuple[str, str]] = []
        closers = ""
        while (match := _TOKEN.match(self._text, position)) and len(tokens) < 200:
            self._spend(1 + len(match[0]) // 16)
            position = match.end()
            prefix, string, unclosed, token = match.groups()
            if token is None:
                token = string or repr(unclosed[1:].rstrip(") "))
                # An f-string that only a later Python reads is taken as plain text.
                token = prefix + token if self._parsed(prefix + token) else token
            elif token == ";" or (not closers and token in "\n)]}"):
                break
            elif token in _CLOSERS:
                closers = _CLOSERS[token] + closers
            elif token in ")]}":
                token, closers = closers[0], closers[1:]
            tokens.append((token, closers))
        return tokens

    def _longest(self, tokens: list[tuple[str, str]]) -> list[Any]:
        """The longest start of a statement that parses, once its brackets are closed."""
        if len(tokens) > 1 and tokens[0][0] == "exec" and tokens[1][0] != "(":  # Python 2
            tokens = [("exec(", ")"), *((token, closers + ")") for token, closers in tokens[1:])]
        words = [token for token, _ in tokens]
        for end in range(len(words), 1, -1):
            if parsed := self._parsed(" ".join(words[:end]) + tokens[end - 1][1]):
                return parsed
        return []


def _on_line(statement: Any, number: int) -> Any:
    from ast import increment_lineno

    return increment_lineno(statement, number - 1)
