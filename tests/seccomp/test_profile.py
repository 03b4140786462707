"""Profiles that users write."""

import copy
import json
import os
import random
from errno import EACCES, ENOSYS, EPERM
from pathlib import Path

import pytest

from jail import errors, seccomp
from jail.seccomp import guard
from jail.seccomp.rules import ALLOW, ERRNO, KILL_PROCESS, KILL_THREAD, LOG, TRAP
from jail.seccomp.source import MAX_PROFILE_BYTES
from tests.seccomp.model import Built, entry, profile

DOCKER_STYLE = profile(
    "ERRNO",
    entry("execve sendmsg _llseek call_of_the_future", "ALLOW", includes={}, excludes=None),
    {"name": "read", "action": "SCMP_ACT_ALLOW", "args": None, "comment": ""},
    entry("ptrace", "ALLOW", includes={"minKernel": "4.8"}),
    entry("kcmp", "ALLOW", includes={"minKernel": "999.0"}),
    entry("getpid", "ALLOW", excludes={"minKernel": "4.8"}),
    entry("settimeofday", "ALLOW", includes={"caps": ["CAP_SYS_TIME"]}),
    entry("clone", "ALLOW", (0, "MASKED_EQ", 0x7E020000), excludes={"caps": ["CAP_SYS_ADMIN"]}),
    entry("getuid", "ALLOW", includes={"arches": ["amd64", "x32"]}),
    entry("getgid", "ALLOW", excludes={"arches": ["amd64"]}),
    entry("personality", "ALLOW", (0, "EQ", 0), (0, "EQ", 8)),
    entry("kill", "ALLOW", (0, "GT", 1), (1, "EQ", 15)),
    entry("sync", "ERRNO", errno="EACCES"),
    entry("fsync", "ERRNO", errno="13"),
    entry("syncfs", "ERRNO"),
    defaultErrnoRet=ENOSYS,
    archMap=[{"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]}],
    flags=["SECCOMP_FILTER_FLAG_LOG"],
)


@pytest.mark.parametrize(
    ("machine", "own", "other"), [("x86_64", "getuid", "getgid"), ("aarch64", "getgid", "getuid")]
)
def test_docker_style_profile(machine, own, other):
    outcome = Built(DOCKER_STYLE, machine).outcome
    for attempt in [("read",), ("ptrace",), ("clone", 17), (own,), ("kill", 2, 15)]:
        assert outcome(*attempt) == ALLOW, attempt
    for attempt in [("kcmp",), ("getpid",), ("settimeofday",), (other,), ("kill", 2, 9)]:
        assert outcome(*attempt) == ERRNO | ENOSYS, attempt
    assert [outcome("personality", n) for n in (0, 8, 4)] == [ALLOW, ALLOW, ERRNO | ENOSYS]
    assert [outcome("sync"), outcome("syncfs")] == [ERRNO | EACCES, ERRNO | EPERM]
    assert outcome("fsync") == ERRNO | EACCES


@pytest.mark.parametrize(
    ("name", "action"),
    [("KILL", KILL_THREAD), ("KILL_PROCESS", KILL_PROCESS), ("TRAP", TRAP), ("LOG", LOG)],
)
def test_actions(name, action):
    assert Built(profile("ALLOW", entry("sync", name))).kernel("sync") == action


@pytest.mark.parametrize("step", [1, -1])
def test_strictest_match_wins_in_any_order(step):
    rules = [entry("read", "ALLOW"), entry("read", "ERRNO", (0, "GE", 5))]
    rules.append(entry("read", "TRAP", (0, "EQ", 7)))
    built = Built(profile("ALLOW", *rules[::step]))
    assert [built.outcome("read", n) for n in (4, 5, 7)] == [ALLOW, ERRNO | EPERM, TRAP]


def test_denial_of_a_call_newer_than_libseccomp_is_kept():
    built = Built(profile("ALLOW", entry("file_setattr socketcall", "ERRNO")))
    assert built.outcome(469) == ERRNO | EPERM


MANY_TESTS = [entry("read", "ERRNO", (0, "EQ", n << 32 | n)) for n in range(1, 1200)]
BROKEN = {
    "not JSON": b"{",
    "not JSON that": b"[" * 100_000,
    "not JSON that can": b'"\xff"',
    "top level is a list": b"[]",
    "appears twice": b'{"syscalls": [], "syscalls": []}',
    "larger than 1M": b" " * (MAX_PROFILE_BYTES + 1),
    "defaultAction is missing": {},
    "SCMP_ACT_NOTIFY": profile("NOTIFY"),
    "SCMP_ACT_TRACE": profile("ALLOW", entry("read", "TRACE")),
    'unknown key "sycalls"': profile("ALLOW", sycalls=[]),
    "give exactly one": profile("ALLOW", entry("read", "ERRNO", name="write")),
    r"args\[0\].index is 6": profile("ALLOW", entry("read", "ERRNO", (6, "EQ", 0))),
    "value is -1": profile("ALLOW", entry("read", "ERRNO", (0, "EQ", -1))),
    "SCMP_CMP_LIKE": profile("ALLOW", entry("read", "ERRNO", (0, "LIKE", 0))),
    "errnoRet is 70000": profile("ALLOW", entry("read", "ERRNO", errnoRet=70000)),
    "errno is 4096": profile("ALLOW", entry("read", "ERRNO", errno="4096")),
    'errno is "EWHAT"': profile("ALLOW", entry("read", "ERRNO", errno="EWHAT")),
    "minKernel": profile("ALLOW", entry("read", "ERRNO", includes={"minKernel": "new"})),
    "'ptrcae', which is no known call": profile("ALLOW", entry("ptrcae", "ERRNO")),
    "no known call": profile("ALLOW", entry("read\0\x1b", "ERRNO")),
    "does not allow execve": profile("ERRNO", entry("read", "ALLOW")),
    "use fewer": profile("ALLOW", entry("read " * 30_000, "ERRNO")),
    "the kernel takes 4096": profile("ALLOW", *MANY_TESTS),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_broken_profile_is_one_line(cause, write):
    path = write(BROKEN[cause])
    with pytest.raises(errors.PolicyError, match=cause) as caught:
        seccomp.load(path, deny_setid=False)
    assert path in str(caught.value)
    assert str(caught.value).isprintable()


def test_path_must_be_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path / "fifo", tmp_path, tmp_path / "miss\ning", "/dev/zero", "lax", "/\0"):
        with pytest.raises(errors.PolicyError) as caught:
            seccomp.load(str(path), deny_setid=False)
        assert str(caught.value).isprintable()


def test_other_machines_are_refused():
    with pytest.raises(errors.UnavailableError, match="riscv64"):
        guard.table("default", seccomp.read("default"), "riscv64", False)


def test_mangled_profile_is_refused_or_keeps_the_guard():
    rng = random.Random(3)
    junk = [None, True, -1, 1.5, 1 << 70, "", "\ud800", "SCMP_ACT_ALLOW", [], [[]], {}, {"a": 1}]

    def slots(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from slots(value[key])

    refused = 0
    for _ in range(300):
        mangled = copy.deepcopy(DOCKER_STYLE)
        holder, key = rng.choice(list(slots(mangled)))
        holder[key] = rng.choice(junk)
        try:
            assert Built(mangled).outcome("mount") == ERRNO | EPERM
        except errors.PolicyError as error:
            assert str(error).isprintable()
            refused += 1
    assert 0 < refused < 300


def test_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "seccomp.md").read_text()
    outcome = Built(json.loads(manual.split("```json")[1].split("```")[0])).outcome
    assert [outcome("socket", n) for n in (2, 10, 1 << 32 | 10)] == [ALLOW, ERRNO | 97, ERRNO | 97]
    for group, _ in guard.ALWAYS + guard.NO_SETID:
        assert [call for call in group.split() if f"`{call}`" not in manual] == []
