"""Shell words: quotes, variables, substitutions and splitting, as far as they can be known."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from jail.risk import printing
from jail.risk.scan import (
    BYTES_PER_STEP,
    DECODED,
    EMPTY,
    HOLE,
    UNKNOWN,
    Child,
    Scan,
    Value,
    join,
    marks_of,
)
from jail.risk.shell.syntax import GAP

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_BRACE_WORDS = 64
SPLITS = ("simple_expansion", "expansion", "command_substitution")
EVALUATED = (*SPLITS, "arithmetic_expansion", "process_substitution")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_QUOTED_ESCAPE = re.compile(r"\\([$`\"\\])|\\\n")
_MISSED_COMMAND = re.compile(r"`|\$\(")
_PART = re.compile(r"__part(\d{1,9})__")
_BRACES = re.compile(r"\{([^{},]*+,[^{}]*+)\}")
_SLICE = re.compile(r":(\d{1,6})(?::(\d{1,6}))?")


class Words:
    """The part of a shell that evaluates words. `Shell` adds the statements."""

    def __init__(self, scan: Scan, gap_marks: int, args: list[Value]) -> None:
        self.scan = scan
        self.text = ""
        self.parts: list[str] = []  # the literals that `Rewriter` kept aside
        self.missed_command = False  # the grammar took a command substitution for plain text
        self.args = args or [Value("sh")]
        self._gap = Value(HOLE, gap_marks)

    def statement(self, node: Node, stdin: Value) -> Value:
        raise NotImplementedError

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def fields(self, node: Node) -> list[Value]:
        """The arguments that one word turns into."""
        source = self.source(node)
        if source in ('"$@"', "$@", "$*", '"${@}"'):
            return self.args[1:]
        if node.type == "command_name":
            return self.fields(node.children[0])
        parts = node.children if node.type == "concatenation" else [node]
        value = self.word(node)
        if any(part.type in SPLITS for part in parts) or source.endswith('[@]}"'):
            texts = value.text.split()
            self.scan.step(len(texts) // 16)
            return [value] if texts == [value.text] else [value.with_text(text) for text in texts]
        if node.type == "concatenation" and any(self.source(part) == "{" for part in parts):
            texts = _expand_braces(value.text)
            self.scan.step(sum(map(len, texts)) // BYTES_PER_STEP)
            return [self._tilde(value.with_text(text)) for text in texts]
        return [value]

    def word(self, node: Node) -> Value:
        """A word as one value, without splitting."""
        value = self._part(node)
        self.scan.step(1 + len(value.text) // BYTES_PER_STEP)
        return self._tilde(value) if self.text.startswith("~", node.start_byte) else value

    def _tilde(self, value: Value) -> Value:
        if not value.text.startswith("~"):
            return value
        user, slash, rest = value.text[1:].partition("/")
        home = {"": self.scan.home, "root": "/root"}.get(user, f"/home/{user}")
        return value.with_text(home + slash + rest)

    def _part(self, node: Node) -> Value:
        kind, source = node.type, self.source(node)
        if kind == "raw_string":
            return self._with_gaps(source[1:-1])
        if kind == "ansi_c_string":
            return printing.unescape(self._with_gaps(source[2:-1]))
        if kind == "string":
            return self._string(node)
        if kind in ("concatenation", "translated_string"):
            parts = node.children if kind == "concatenation" else node.named_children
            return join([self._part(part) for part in parts])
        if kind == "array":
            return join([self.word(item) for item in node.named_children], " ")
        if kind == "simple_expansion":
            return self._variable(source.strip()[1:]) or UNKNOWN
        if kind == "expansion":
            return self._expansion(node)
        if kind == "command_substitution":
            return self._substitution(node)
        if kind == "process_substitution":
            return self._process(node)
        if node.child_count:
            return Value(HOLE, marks_of([self._part(child) for child in node.named_children]))
        self._check_literal(source)
        return Value(_ESCAPE.sub(r"\1", source) if "\\" in source else source)

    def _with_gaps(self, text: str) -> Value:
        filled = text.replace("${" + GAP + "}", HOLE)
        return Value(text) if filled == text else self._gap.with_text(filled)

    def _check_literal(self, text: str) -> None:
        if _MISSED_COMMAND.search(_ESCAPE.sub("", text)):
            self.missed_command = True

    def _string(self, node: Node) -> Value:
        """Quoted text. Its literal parts come from the source, as the tree drops some blanks."""
        parts, start = [], node.start_byte + 1
        for child in [*(c for c in node.named_children if c.type in EVALUATED), None]:
            stop = node.end_byte - 1
            if child is not None:
                source = self.source(child)
                stop = child.start_byte + len(source) - len(source.lstrip())
            if literal := self.text[start:stop]:
                self._check_literal(literal)
                parts.append(Value(_QUOTED_ESCAPE.sub(r"\1", literal)))
            if child is not None:
                parts.append(self.word(child))
                start = child.end_byte
        return join(parts)

    def _variable(self, name: str) -> Value | None:
        if name == GAP:
            return self._gap
        if (part := _PART.fullmatch(name)) and int(part[1]) < len(self.parts):
            return self._with_gaps(self.parts[int(part[1])])
        if name in ("@", "*"):
            return join(self.args[1:], " ")
        if name.isascii() and name.isdigit() and len(name) < 4:
            return self.args[int(name)] if int(name) < len(self.args) else None
        value = self.scan.variable(name)
        return Value("/bin/sh") if value is None and name in ("SHELL", "BASH") else value

    def _expansion(self, node: Node) -> Value:
        if not node.named_children:
            return UNKNOWN
        target, *rest = node.named_children
        operands = [self.word(child) for child in rest]
        name, _, index = self.source(target).partition("[")
        self._part(target)
        value = self._variable(name)
        before = self.text[node.start_byte : target.start_byte].strip()
        operation = self.text[target.end_byte : node.end_byte - 1]
        if before == "${" and index in ("", "@]", "*]"):
            if not operation:
                return value or UNKNOWN
            if operation.startswith((":-", "-", ":=", "=")):
                default = self._tilde(join(operands))
                return value if value and value.text else default if default.text else UNKNOWN
            if operation.startswith((":?", "?")):
                return value or UNKNOWN
            if value and HOLE not in value.text:
                return _rewrite(value, operation)
        return Value(HOLE, marks_of([value or UNKNOWN, *operands]))

    def _substitution(self, node: Node) -> Value:
        with Child(self.scan):
            output = join([self.statement(child, EMPTY) for child in node.named_children])
        return Value(output.text.rstrip("\n"), output.marks, output.files)

    def _process(self, node: Node) -> Value:
        """`<(command)` is a file that holds the command's output."""
        path = f"/dev/fd/pipe{node.start_byte}"
        self.scan.written[path] = self._substitution(node)
        return Value(path)


def _rewrite(value: Value, operation: str) -> Value:
    """`${name:1:2}`, `${name/a/b}` and the like, applied to known text with a literal pattern."""
    text = value.text
    if match := _SLICE.fullmatch(operation):
        return value.with_text(text[int(match[1]) :][: int(match[2] or len(text))])
    if operation in (",,", "^^"):
        return value.with_text(text.lower() if operation == ",," else text.upper())
    if operation == "~~":
        return Value(text.swapcase(), value.marks | DECODED)
    if not any(char in operation for char in "*?[$`\"'\\"):
        if operation.startswith("/"):
            old, _, new = operation.lstrip("/").partition("/")
            if old:
                pieces = text.split(old, -1 if operation.startswith("//") else 1)
                return join([value.with_text(piece) for piece in pieces], new)
        elif operation.startswith("#"):
            return value.with_text(text.removeprefix(operation.lstrip("#")))
        elif operation.startswith("%"):
            return value.with_text(text.removesuffix(operation.lstrip("%")))
    return Value(HOLE, value.marks)


def _expand_braces(text: str) -> list[str]:
    done: list[str] = []
    pending = [text]
    while pending:
        text = pending.pop()
        match = _BRACES.search(text)
        if match is None or len(done) + len(pending) > MAX_BRACE_WORDS:
            done.append(text)
        else:
            choices = reversed(match[1].split(",", MAX_BRACE_WORDS))
            pending += [text[: match.start()] + item + text[match.end() :] for item in choices]
    return done
