"""A table of verdicts as the `linux.seccomp` object of an OCI bundle.

That format has no order among rules and takes one test for each argument, and libseccomp lets a
plain "allow" swallow a conditional denial of the same call. So each call's arguments are cut into
regions that do not overlap, each with one action, which mean the same in any order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from jail.seccomp.rules import ACTIONS, DATA, U64, Condition, Rule, Table, errno_of
from jail.seccomp.source import refusal

MAX_ENTRIES = 1000  # for one call; each takes several of the kernel's 4096 instructions
_OPPOSITE = {"EQ": "NE", "NE": "EQ", "LT": "GE", "GE": "LT", "GT": "LE", "LE": "GT"}
_Item = TypeVar("_Item")


class Values(NamedTuple):
    """Some of the values of one argument, said in two ways. Any one condition in a list will do."""

    patterns: list[Condition]  # all of them EQ, so that they can be intersected
    shortest: list[Condition]


Region = dict[int, Values]  # by argument; one that is left out may have any value


class _TooIntricate(Exception):
    pass


def to_oci(table: Table) -> dict[str, Any]:
    default = table.unknown.action
    entries: dict[Rule, list[str]] = {}
    for name, rules in table.calls.items():
        try:
            for rule in _bounded(_unordered(rules, default)):
                entries.setdefault(rule, []).append(name)
        except _TooIntricate:
            raise refusal(
                table.profile,
                f"the rules for {name} are too intricate for a container runtime; simplify them",
            ) from None
    return {
        **_action(default, "defaultAction", "defaultErrnoRet"),
        "architectures": [table.machine.oci_name],
        "syscalls": [_entry(names, rule) for rule, names in entries.items()],
    }


def _unordered(rules: list[Rule], default: int) -> Iterator[Rule]:
    undecided: list[Region] = [{}]
    for rule in rules:
        matching, undecided = undecided, []
        for condition in rule.conditions:
            undecided += _narrow(matching, _negated(condition))
            matching = _narrow(matching, condition)
        if len(undecided) > MAX_ENTRIES:
            raise _TooIntricate
        if rule.action != default:  # libseccomp refuses a rule that repeats the default
            for region in matching:
                for tests in itertools.product(*(region[arg].shortest for arg in sorted(region))):
                    yield Rule(rule.action, tuple(test for test in tests if test.mask))


def _narrow(regions: list[Region], condition: Condition) -> list[Region]:
    """The part of each region in which the condition holds."""
    arg, patterns = condition.arg, _patterns(condition)
    narrowed = []
    for region in regions:
        if arg in region:
            common = _bounded(_within(region[arg].patterns, condition))
            values = region[arg] if common == region[arg].patterns else Values(common, common)
        else:
            values = Values(patterns, [condition] if condition.mask == U64 else patterns)
        if values.patterns:
            narrowed.append(region | {arg: values})
    return narrowed


def _within(patterns: list[Condition], condition: Condition) -> Iterator[Condition]:
    holds, fails = _patterns(condition), _patterns(_negated(condition))
    for one in patterns:
        if not any(_overlap(one, other) for other in fails):
            yield one  # splitting the region needlessly would make even Docker's profile too long
            continue
        for other in holds:
            if _overlap(one, other):
                yield Condition(one.arg, "EQ", one.value | other.value, one.mask | other.mask)


def _overlap(one: Condition, other: Condition) -> bool:
    return not (one.value ^ other.value) & one.mask & other.mask


def _negated(condition: Condition) -> Condition:
    return condition._replace(op=_OPPOSITE[condition.op])


def _patterns(condition: Condition) -> list[Condition]:
    """An argument equals the value, or is less or greater by the highest bit that differs."""
    arg, op, value, mask = condition
    found = [condition._replace(op="EQ")] if op in ("EQ", "LE", "GE") else []
    for bit in (1 << place for place in range(64) if mask >> place & 1):
        if op in (("NE", "LT", "LE") if value & bit else ("NE", "GT", "GE")):
            from_here_up = mask & -bit
            found.append(Condition(arg, "EQ", (value ^ bit) & from_here_up, from_here_up))
    return found


def _bounded(items: Iterator[_Item]) -> list[_Item]:
    taken = list(itertools.islice(items, MAX_ENTRIES + 1))
    if len(taken) > MAX_ENTRIES:
        raise _TooIntricate
    return taken


def _entry(names: list[str], rule: Rule) -> dict[str, Any]:
    args = [
        {"index": arg, "op": f"SCMP_CMP_{op}", "value": value, "valueTwo": 0}
        if mask == U64
        else {"index": arg, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
        for arg, op, value, mask in rule.conditions
    ]
    entry = {"names": names, **_action(rule.action, "action", "errnoRet")}
    return entry | {"args": args} if args else entry


def _action(action: int, key: str, errno_key: str) -> dict[str, Any]:
    name = next(name for name, value in ACTIONS.items() if value == action & ~DATA)
    errno = errno_of(action)
    return {key: name} if errno is None else {key: name, errno_key: errno}
