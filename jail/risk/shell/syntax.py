"""tree-sitter-bash, with limits on its work and fixes for where it differs from a shell."""

from __future__ import annotations

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from jail.risk.scan import HOLE, LimitError

MAX_SIZE = 128 << 10
MAX_PIPES = 1500  # recovering from an error in a pipeline takes quadratic time
CHUNK = 256
GAP = "__gap__"  # the variable that stands in for a hole

_BASH = Language(tree_sitter_bash.language())
# Valid shell that the grammar rejects, each with a stand-in of the same length.
_STAND_INS = (
    (re.compile(r"[^\0-\x7f]"), "x"),  # also makes byte offsets equal to character offsets
    (re.compile(r"(\bfor \w++) do\b"), r"\1;do"),
)


def prepare(code: str) -> str:
    return code.replace(HOLE, "${" + GAP + "}")


def parse(text: str) -> Node:
    if len(text) > MAX_SIZE or text.count("|") > MAX_PIPES:
        raise LimitError("the shell code is too large")
    # Only arithmetic still has these. The grammar's scanner must not take one for a here-document,
    # whose word it keeps in a buffer of fixed size.
    text = text.replace("<<", "+ ").replace("+ =", "+= ")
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


def first_error(node: Node) -> Node:
    while not node.is_error and (child := next((c for c in node.children if c.has_error), None)):
        node = child
    return node
