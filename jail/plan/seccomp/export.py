"""A table of verdicts as the `linux.seccomp` object of an OCI bundle.

That format has no order among rules, and libseccomp lets a plain "allow" swallow a conditional
denial of the same call. So each call's arguments are cut into patterns of bits that do not
overlap, each with one action, which mean the same in any order and to any runtime.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from jail.plan.seccomp import refusal
from jail.plan.seccomp.rules import ACTIONS, DATA, U64, Condition, Rule, Table, errno_of

MAX_PATTERNS = 1000  # for one call; each takes at least three of the kernel's 4096 instructions


class Pattern(NamedTuple):
    """The calls whose six arguments, side by side in one number, have `bits` under `mask`."""

    mask: int
    bits: int


class _TooIntricate(Exception):
    pass


def to_oci(table: Table) -> dict[str, Any]:
    default = table.unknown.action
    entries: dict[tuple[int, Pattern], list[str]] = {}
    for name, rules in table.calls.items():
        try:
            verdicts = list(_partition(rules))
        except _TooIntricate:
            raise refusal(
                table.profile,
                f"the rules for {name} are too intricate for a container runtime; simplify them",
            ) from None
        for action, pattern in verdicts:
            if action != default:  # libseccomp refuses a rule that repeats the default
                entries.setdefault((action, pattern), []).append(name)
    return {
        **_action(default, "defaultAction", "defaultErrnoRet"),
        "architectures": [table.machine.oci_name],
        "syscalls": [
            {"names": names, **_action(action, "action", "errnoRet"), **_args(pattern)}
            for (action, pattern), names in entries.items()
        ],
    }


def _partition(rules: list[Rule]) -> Iterator[tuple[int, Pattern]]:
    undecided = [Pattern(0, 0)]
    count = 0
    for rule in rules:
        matching, undecided = undecided, []
        for condition in rule.conditions:
            holds, fails = _sides(condition)
            undecided += _narrow(matching, fails)
            matching = _narrow(matching, holds)
        count += len(matching)
        if count + len(undecided) > MAX_PATTERNS:
            raise _TooIntricate
        yield from ((rule.action, pattern) for pattern in matching)


def _narrow(patterns: list[Pattern], side: list[Pattern]) -> list[Pattern]:
    """The calls that are in both lists."""
    common = [
        Pattern(one.mask | other.mask, one.bits | other.bits)
        for one in patterns
        for other in side
        if not (one.bits ^ other.bits) & one.mask & other.mask
    ]
    if len(common) > MAX_PATTERNS:
        raise _TooIntricate
    return common


def _sides(condition: Condition) -> tuple[list[Pattern], list[Pattern]]:
    """The patterns for which a condition holds, and those for which it fails.

    An argument equals the value, or is less or greater according to the highest bit that differs.
    """
    shift = 64 * condition.arg
    mask, value = condition.mask << shift, condition.value << shift
    less: list[Pattern] = []
    greater: list[Pattern] = []
    for bit in (1 << place for place in range(shift, shift + 64) if mask >> place & 1):
        from_here_up = mask & -bit
        (less if value & bit else greater).append(
            Pattern(from_here_up, (value ^ bit) & from_here_up)
        )
    equal = [Pattern(mask, value)]
    return {
        "EQ": (equal, less + greater),
        "NE": (less + greater, equal),
        "LT": (less, equal + greater),
        "LE": (less + equal, greater),
        "GT": (greater, less + equal),
        "GE": (equal + greater, less),
    }[condition.op]


def _action(action: int, key: str, errno_key: str) -> dict[str, Any]:
    name = next(name for name, value in ACTIONS.items() if value == action & ~DATA)
    errno = errno_of(action)
    return {key: name} if errno is None else {key: name, errno_key: errno}


def _args(pattern: Pattern) -> dict[str, Any]:
    args = [
        {"index": arg, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": bits & U64}
        for arg in range(6)
        for bits in [pattern.bits >> 64 * arg]
        if (mask := pattern.mask >> 64 * arg & U64)
    ]
    return {"args": args} if args else {}
