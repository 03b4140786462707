"""tree-sitter-bash, with limits on its work and fixes for where it differs from a shell."""

from __future__ import annotations

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from jail.risk.scan import HOLE, LimitError

MAX_SIZE = 128 << 10
MAX_PIPES = 1500  # recovering from an error in a pipeline takes quadratic time
MAX_HEREDOC_WORD = 100  # the grammar's scanner keeps these in a buffer of fixed size
MAX_SUBSTITUTION = 500
CHUNK = 256
GAP = "__gap__"  # the variable that stands in for a hole

_BASH = Language(tree_sitter_bash.language())
# Valid shell that the grammar rejects, each with a stand-in of the same length.
_STAND_INS = (
    (re.compile(r"[^\0-\x7f]"), "x"),  # also makes byte offsets equal to character offsets
    (re.compile(r"<>"), "> "),
    (re.compile(r"(?<=[})] )<<<|(?<=done )<<<"), "<  "),
    (re.compile(r"(\bfor \w++) do\b"), r"\1;do"),
    (re.compile(r"""(<<-? ?['"]?\w++['"]?); """), r"\1 |"),
    (re.compile(r"(?m)(<<[^\n&<]{1,200}+)&$"), r"\1 "),
    (re.compile(r"` `"), "`.`"),
    (re.compile(r"(?<=\$\(\()0(?=\$)"), "+"),  # $((0$mode & 022))
    (re.compile(r"\b10#\$"), "10+$"),
)
_SPLIT_WORD = re.compile(r"(?<=[^\s\\])\\\n(?=\S)")
_LONG_HEREDOC_WORD = re.compile(rf"<<-?[ \t]*+[^\s<]{{{MAX_HEREDOC_WORD}}}")


def prepare(code: str) -> str:
    return code.replace(HOLE, "${" + GAP + "}")


def splits_word(text: str) -> bool:
    """Whether a backslash and newline fall inside a word, where the grammar sees two words."""
    return _SPLIT_WORD.search(text) is not None


def parse(text: str) -> Node:
    if len(text) > MAX_SIZE or text.count("|") > MAX_PIPES or _LONG_HEREDOC_WORD.search(text):
        raise LimitError("the shell code is too large")
    for pattern, stand_in in _STAND_INS:
        text = pattern.sub(stand_in, text)
    data = text.encode() + b"\n"
    reads_left = 200 + len(data) // 8

    # Some broken input makes the scanner reread the rest at every token: 60 KB took 12 s. Counting
    # its reads stops that at the same point on every machine, which a timeout would not.
    def read(offset: int, _: object) -> bytes:
        nonlocal reads_left
        reads_left -= 1
        return data[offset : offset + CHUNK] if reads_left > 0 else b""

    root = Parser(_BASH).parse(read).root_node
    if reads_left <= 0:
        raise LimitError("the shell code is too hard to parse")
    return root


def substitution_end(text: str, start: int) -> int | None:
    """Where the `$(` at `start` closes, if it does so within its line."""
    line = text[start : start + MAX_SUBSTITUTION].partition("\n")[0]
    ends = [match.end() for match in re.finditer(r"\)", line)][:8]
    return next((start + end for end in ends if not parse(line[:end]).has_error), None)


def first_error(node: Node) -> Node:
    while not node.is_error and (child := next((c for c in node.children if c.has_error), None)):
        node = child
    return node
