"""Classic BPF, built as a graph of decisions and then laid out as instructions.

Loading a filter costs time for each instruction, so equal decisions are one node, and a decision
whose branches agree is none.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from jail.seccomp.rules import ALLOW, MACHINES, U32

LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
JEQ, JGT, JGE = 0x15, 0x25, 0x35
NUMBER, ARCH = 0, 4  # offsets in struct seccomp_data
MAX_INSTRUCTIONS = 4096
_REACH = 255  # of a conditional jump

Instruction = tuple[int, int, int, int]  # code, jt, jf, k


class Decision(NamedTuple):
    """Go to node `yes` if `(word at offset & mask) <jump> k`, else to node `no`."""

    offset: int | None  # None: the word that the previous decision loaded
    mask: int
    jump: int
    k: int
    yes: int
    no: int


class Graph:
    """Nodes are numbered as they are made, so a node only ever leads to lower numbers."""

    def __init__(self) -> None:
        self._numbers: dict[Decision | int, int] = {}

    def verdict(self, action: int) -> int:
        return self._numbers.setdefault(action, len(self._numbers))

    def decide(
        self, offset: int | None, jump: int, k: int, yes: int, no: int, mask: int = U32
    ) -> int:
        if yes == no:
            return yes
        return self._numbers.setdefault(
            Decision(offset, mask, jump, k, yes, no), len(self._numbers)
        )

    def search(self, ranges: Sequence[tuple[int, int]], offset: int | None = NUMBER) -> int:
        """A binary search for the call's number in sorted (first number, node) pairs."""
        if len(ranges) == 1:
            return ranges[0][1]
        middle = len(ranges) // 2
        above, below = self.search(ranges[middle:], None), self.search(ranges[:middle], None)
        return self.decide(offset, JGE, ranges[middle][0], above, below)

    def graft(self, program: Sequence[Instruction], yes: int, no: int) -> int:
        """Take in a `library.comparison`, going on to `yes` where it allows and else to `no`."""
        given = {NUMBER: 0, ARCH: MACHINES["x86_64"].audit}

        def follow(at: int, offset: int, mask: int) -> int:
            code, jt, jf, k = program[at]
            if code == RETURN:
                return yes if k == ALLOW else no
            if code == LOAD:
                return follow(at + 1, k, U32)
            if code == AND:
                return follow(at + 1, offset, mask & k)
            if code not in (JEQ, JGT, JGE):
                raise NotImplementedError(f"BPF instruction {code:#x} from libseccomp")
            if offset in given or not mask:  # the outcome is known already
                word = given.get(offset, 0) & mask
                taken = {JEQ: word == k, JGT: word > k, JGE: word >= k}[code]
                return follow(at + 1 + (jt if taken else jf), offset, mask)
            branches = follow(at + 1 + jt, offset, mask), follow(at + 1 + jf, offset, mask)
            return self.decide(offset, code, k, *branches, mask)

        return follow(0, NUMBER, U32)

    def assemble(self, root: int) -> bytes:
        """The program that starts at `root`. BPF only jumps forward, so it is written backward."""
        nodes = list(self._numbers)
        backward: list[Instruction] = []
        place: dict[int, int] = {}  # node -> where in `backward` to enter it

        def distance(number: int) -> int:
            return len(backward) - 1 - place[number]

        for number in self._used(nodes, root):
            node = nodes[number]
            if isinstance(node, Decision):
                for target in (node.yes, node.no):
                    if distance(target) >= _REACH:  # one spare, for the other target's relay
                        backward.append((JUMP, 0, 0, distance(target)))
                        place[target] = len(backward) - 1
                backward.append((node.jump, distance(node.yes), distance(node.no), node.k))
                if node.mask != U32:
                    backward.append((AND, 0, 0, node.mask))
                if node.offset is not None:
                    backward.append((LOAD, 0, 0, node.offset))
            else:
                backward.append((RETURN, 0, 0, node))
            place[number] = len(backward) - 1
        return b"".join(struct.pack("=HBBI", *instruction) for instruction in reversed(backward))

    @staticmethod
    def _used(nodes: list[Decision | int], root: int) -> list[int]:
        used = {root}
        for number in range(root, -1, -1):
            node = nodes[number]
            if number in used and isinstance(node, Decision):
                used.update((node.yes, node.no))
        return sorted(used)


def replace_verdict(program: bytes, old: int, by_call: dict[int, int], otherwise: int) -> bytes:
    """`program`, but where it returned `old`, it returns the action for that call's number."""
    body: list[Instruction] = list(struct.iter_unpack("HBBI", program))
    lookup = [(LOAD, 0, 0, NUMBER)]
    for number, action in by_call.items():
        lookup += [(JEQ, 0, 1, number), (RETURN, 0, 0, action)]
    lookup.append((RETURN, 0, 0, otherwise))
    # One instruction takes the place of one, so every other jump keeps its distance.
    for place, (code, _, _, k) in enumerate(body):
        if code == RETURN and k == old:
            body[place] = JUMP, 0, 0, len(body) - (place + 1)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in body + lookup)
