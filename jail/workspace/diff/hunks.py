"""The hunks of a unified diff, in about linear time whatever the text.

difflib alone can take cubic time, and a jail chooses the text. So lines that occur once on each
side anchor the match, and difflib sees only small gaps between the anchors.
"""

from __future__ import annotations

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CONTEXT = 3
_SMALL_GAP = 100  # lines on each side


class _Gap(NamedTuple):
    """The old lines from `old` to `old_end` give way to the new ones from `new` to `new_end`."""

    old: int
    old_end: int
    new: int
    new_end: int


def hunks(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """Lines keep their endings; only the last of each side may lack one."""
    group: list[_Gap] = []
    for gap in _gaps(old, new):
        if group and gap.old - group[-1].old_end > 2 * CONTEXT:
            yield from _hunk(old, new, group)
            group = []
        group.append(gap)
    if group:
        yield from _hunk(old, new, group)


def _hunk(old: Sequence[str], new: Sequence[str], gaps: list[_Gap]) -> Iterator[str]:
    first, last = gaps[0], gaps[-1]
    lead, trail = min(CONTEXT, first.old), min(CONTEXT, len(old) - last.old_end)
    was = _range(first.old - lead, last.old_end + trail)
    now = _range(first.new - lead, last.new_end + trail)
    yield f"@@ -{was} +{now} @@\n"
    position = first.old - lead
    for gap in gaps:
        yield from _marked(" ", old[position : gap.old])
        yield from _marked("-", old[gap.old : gap.old_end])
        yield from _marked("+", new[gap.new : gap.new_end])
        position = gap.old_end
    yield from _marked(" ", old[position : position + trail])


def _range(start: int, end: int) -> str:
    count = end - start
    return str(end) if count == 1 else f"{start + 1 if count else start},{count}"


def _marked(mark: str, lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        if line.endswith("\n"):
            yield mark + line
        else:
            yield f"{mark}{line}\n"
            yield "\\ No newline at end of file\n"


def _gaps(old: Sequence[str], new: Sequence[str]) -> Iterator[_Gap]:
    i = j = 0
    for anchor_old, anchor_new in (*_anchors(old, new), (len(old), len(new))):
        old_end, new_end = anchor_old, anchor_new
        while i < old_end and j < new_end and old[i] == new[j]:
            i, j = i + 1, j + 1
        while i < old_end and j < new_end and old[old_end - 1] == new[new_end - 1]:
            old_end, new_end = old_end - 1, new_end - 1
        if 0 < old_end - i <= _SMALL_GAP and 0 < new_end - j <= _SMALL_GAP:
            matcher = difflib.SequenceMatcher(None, old[i:old_end], new[j:new_end])
            for tag, a, a_end, b, b_end in matcher.get_opcodes():
                if tag != "equal":
                    yield _Gap(i + a, i + a_end, j + b, j + b_end)
        elif i < old_end or j < new_end:
            yield _Gap(i, old_end, j, new_end)
        i, j = anchor_old + 1, anchor_new + 1


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The longest series of lines that are unique on both sides and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    where = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    pairs = [(i, where[line]) for i, line in enumerate(old) if line in where]
    ends: list[int] = []  # the least last position of a series of each length
    lengths = []
    for _, j in pairs:
        lengths.append(length := bisect.bisect(ends, j))
        ends[length : length + 1] = [j]
    series: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(series) - 1:
            series.append(pair)
    return series[::-1]
