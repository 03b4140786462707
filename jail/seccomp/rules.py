"""What a filter is made of. Actions are the kernel's SECCOMP_RET_* values."""

from __future__ import annotations

from typing import NamedTuple

KILL_PROCESS = 0x8000_0000
KILL_THREAD = 0x0000_0000
TRAP = 0x0003_0000
ERRNO = 0x0005_0000  # the errno goes in the low 16 bits
USER_NOTIF = 0x7FC0_0000
LOG = 0x7FFC_0000
ALLOW = 0x7FFF_0000
DATA = 0xFFFF

FATAL = (KILL_PROCESS, KILL_THREAD, TRAP)
RUNS = (LOG, ALLOW)

# A profile's name for each action, strictest first.
ACTIONS = {
    "SCMP_ACT_KILL_PROCESS": KILL_PROCESS,
    "SCMP_ACT_KILL": KILL_THREAD,
    "SCMP_ACT_KILL_THREAD": KILL_THREAD,
    "SCMP_ACT_TRAP": TRAP,
    "SCMP_ACT_ERRNO": ERRNO,
    "SCMP_ACT_LOG": LOG,
    "SCMP_ACT_ALLOW": ALLOW,
}

U32 = (1 << 32) - 1
U64 = (1 << 64) - 1


class Machine(NamedTuple):
    audit: int  # AUDIT_ARCH_*, which is also libseccomp's token
    go_name: str  # as in a Docker profile's "arches"
    oci_name: str


MACHINES = {
    "x86_64": Machine(0xC000_003E, "amd64", "SCMP_ARCH_X86_64"),
    "aarch64": Machine(0xC000_00B7, "arm64", "SCMP_ARCH_AARCH64"),
}


class Condition(NamedTuple):
    """`(args[arg] & mask) op value`, unsigned. Only EQ and NE take a mask."""

    arg: int
    op: str  # EQ, NE, LT, LE, GT or GE
    value: int
    mask: int = U64


class Rule(NamedTuple):
    """The action for a call when all the conditions hold."""

    action: int
    conditions: tuple[Condition, ...] = ()
    quiet: bool = False  # a probe that programs fall back from: not worth a trip to init


class Table(NamedTuple):
    """The verdict on every call of one machine.

    In each list the first rule that matches decides, and the last rule, alone, has no conditions.
    """

    profile: str
    machine: Machine
    names: list[str]  # by call number; "" for a number without a call
    calls: dict[str, list[Rule]]
    unknown: Rule  # for a number without a name


def errno_of(action: int) -> int | None:
    return action & DATA if action & ~DATA == ERRNO else None


def reachable(rules: list[Rule]) -> list[Rule]:
    """Drop what follows a rule without conditions, and final conditions that change nothing."""
    end = next(place for place, rule in enumerate(rules) if not rule.conditions)
    last = rules[end]
    while end and rules[end - 1]._replace(conditions=()) == last:
        end -= 1
    return [*rules[:end], last]
