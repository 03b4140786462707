"""Redirections: where a command's input comes from, and where its output goes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jail.risk import paths
from jail.risk.scan import DOWNLOADED, EMPTY, HOLE, SOCKET, UNKNOWN, Value
from jail.risk.shell.rewrite import TEXT

if TYPE_CHECKING:
    from tree_sitter import Node

    from jail.risk.shell.words import Words


class Streams:
    """The redirections of one command."""

    def __init__(self, shell: Words, stdin: Value, descriptors: dict[str, Value]) -> None:
        self._shell, self._descriptors = shell, descriptors
        self.stdin = stdin
        self.outputs: list[tuple[Value, bool, bool]] = []  # file, appends, takes standard output
        self.arguments: list[Node] = []  # the grammar files these under the redirection before them

    def add(self, node: Node) -> None:
        shell = self._shell
        words = node.children_by_field_name("destination")
        if not words:
            return
        self.arguments += words[1:]
        target = shell.word(words[0])
        head = shell.text[node.start_byte : words[0].start_byte].strip()
        operator = head.lstrip("0123456789")
        is_input = operator.startswith("<") or shell.text.endswith(" 0", 0, node.start_byte)
        number = head.removesuffix(operator) or ("0" if is_input else "1")
        is_copy = operator.endswith("&") and target.text.isdigit()
        if is_copy:
            opened = self._descriptors.get(target.text)
        elif operator == "<" and target.text.startswith(TEXT):
            opened = Value(target.text.removeprefix(TEXT), target.marks, target.files)
        elif operator.startswith("<") or target.text.startswith(("/dev/tcp/", "/dev/udp/")):
            opened = paths.read(shell.scan, target)
        else:
            opened = None
        if opened is not None and opened.marks & SOCKET:
            self._descriptors[number] = Value(HOLE, SOCKET | DOWNLOADED)
            target, is_copy = Value(f"/dev/tcp/{HOLE}") if is_copy else target, False
        if opened is not None and number == "0":
            self.stdin = opened
        if ">" in operator and not is_copy:
            self.outputs.append((target, ">>" in operator, number == "1"))

    def deliver(self, output: Value) -> Value:
        """Write the output to its files, and return what is left for a pipe."""
        for target, appends, takes_output in self.outputs:
            content = output if takes_output else UNKNOWN
            paths.write(self._shell.scan, target, content, append=appends)
        return EMPTY if any(takes_output for *_, takes_output in self.outputs) else output
