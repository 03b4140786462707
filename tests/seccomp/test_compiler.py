"""The program says what the rules say, and so does the OCI object."""

import json
import operator
import random
from errno import EACCES, ENOSYS, EPERM

import pyseccomp
import pytest

from jail import errors, seccomp
from jail.seccomp import bpf, compiler, export, guard, library
from jail.seccomp.rules import ALLOW, ERRNO, KILL_PROCESS, U32, U64, USER_NOTIF
from tests.seccomp.model import (
    BOTH,
    Built,
    arguments,
    by_libseccomp,
    entry,
    first_match,
    interpret,
    known_to_libseccomp,
    profile,
)

pytestmark = pytest.mark.any_user


def samples(table, rng, each):
    for number, name in enumerate([*table.names, *[""] * 100]):
        rules = table.calls[name] if name else [table.unknown]
        for _ in range(each if len(rules) > 1 else 1):
            args = arguments(rules, rng)
            yield number, name, args, first_match(rules, args)


def passes(test, value):
    if test["op"] == "SCMP_CMP_MASKED_EQ":
        return value & test["value"] == test["valueTwo"]
    return getattr(operator, test["op"][-2:].lower())(value, test["value"])


def random_profile(rng, size, most_tests=3):
    calls = "read ioctl socket clone openat chmod mount clone3 mseal getpid fchmodat2".split()
    actions = ["ALLOW", "ALLOW", "ERRNO", "ERRNO", "KILL", "KILL_PROCESS", "TRAP", "LOG"]

    def value():
        return rng.choice([0, 1, 40, U32, U32 + 1, U64, rng.getrandbits(12), rng.getrandbits(64)])

    def test():
        op = rng.choice(["EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ"])
        return rng.randrange(6), op, value(), value()

    entries = [
        entry(
            rng.choice(calls),
            rng.choice(actions),
            *[test() for _ in range(rng.randint(size > 50, most_tests))],
            errnoRet=rng.choice([0, EPERM, EACCES, ENOSYS]),
        )
        for _ in range(size)
    ]
    needed = rng.choice(["execve", "execve sendmsg"])
    return profile(rng.choice(actions), entry(needed, "ALLOW"), *entries)


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("name", seccomp.BUILTIN)
@pytest.mark.parametrize("deny_setid", [False, True])
def test_builtin_program_and_oci_object_match_the_rules(machine, name, deny_setid):
    built = Built(name, machine, deny_setid)
    watching = Built(name, machine, deny_setid, watch=True)
    table = built.table
    exported = by_libseccomp(export.to_oci(table), table)
    assert len(exported) <= bpf.MAX_INSTRUCTIONS
    for number, call, args, expected in samples(table, random.Random(1), 200):
        assert built.outcome(number, *args) == expected, (call, args)
        assert watching.outcome(number, *args) == expected, (call, args)
        if call and not known_to_libseccomp(call, table):
            expected = ERRNO | ENOSYS
        assert interpret(exported, table.machine.audit, number, args) == expected, (call, args)


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_builtin_means_what_it_means_to_libseccomp(machine, name, monkeypatch):
    monkeypatch.setattr(guard, "ALWAYS", [])
    built = Built(name, machine)
    reference = by_libseccomp(json.loads(seccomp.read(name)), built.table)
    for number, call, args, _ in samples(built.table, random.Random(2), 300):
        if call and known_to_libseccomp(call, built.table):
            expected = interpret(reference, built.table.machine.audit, number, args)
            assert built.outcome(number, *args) == expected, (call, args)


@pytest.mark.parametrize("seed", range(24))
def test_random_profile_matches_its_rules(seed):
    rng = random.Random(seed)
    large = seed < 4
    built = Built(random_profile(rng, 200 if large else 15), BOTH[seed % 2], seed % 3 == 0)
    assert not large or any(op == bpf.JUMP for op, *_ in built.code), "no far jump was tried"
    for number, call, args, expected in samples(built.table, rng, 40):
        assert built.outcome(number, *args) == expected, (call, args)


@pytest.mark.parametrize("seed", range(12))
def test_random_profile_exports_rules_that_never_overlap(seed):
    rng = random.Random(seed)
    table = Built(random_profile(rng, 4, most_tests=1), BOTH[seed % 2], True).table
    spec = export.to_oci(table)
    by_call = {}
    for item in spec["syscalls"]:
        for name in item["names"]:
            by_call.setdefault(name, []).append(item)
    for _, call, args, expected in samples(table, rng, 20):
        found = [
            export.ACTIONS[item["action"]] | item.get("errnoRet", 0)
            for item in by_call.get(call, ())
            if all(passes(test, args[test["index"]]) for test in item.get("args", ()))
        ]
        assert found == ([] if expected == table.unknown.action else [expected]), (call, args)


@pytest.mark.parametrize(
    "families",
    [
        [[(0, "NE", 40)]],
        [[(0, "LT", 38)], [(0, "EQ", 39)], [(0, "GT", 40)]],
        [[(2, "NE", 9)], [(0, "NE", 16)]],
    ],
)
def test_socket_rules_like_those_of_docker_and_podman_export(families):
    sockets = [entry("socket", "ALLOW", *tests) for tests in families]
    table = Built(profile("ERRNO", entry("execve ioctl", "ALLOW"), *sockets)).table
    exported = by_libseccomp(export.to_oci(table), table)
    assert len(exported) <= bpf.MAX_INSTRUCTIONS
    for number, call, args, expected in samples(table, random.Random(4), 500):
        if call in ("socket", "ioctl"):
            assert interpret(exported, table.machine.audit, number, args) == expected, (call, args)


def test_rules_too_intricate_to_export_are_refused(write):
    tests = [(index, "MASKED_EQ", U32, 5) for index in range(4)]
    path = write(profile("ALLOW", *[entry("read", "ERRNO", test) for test in tests]))
    assert seccomp.load(path, deny_setid=False).program
    with pytest.raises(errors.PolicyError, match="rules for read are too intricate"):
        seccomp.oci(path, deny_setid=False)


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("source", [*seccomp.BUILTIN, profile("ALLOW")])
def test_foreign_abis_never_run(machine, source):
    built = Built(source, machine)
    i386, arm32 = 0x4000_0003, 0x4000_0028
    for number in range(600):
        assert interpret(built.code, i386, number) == KILL_PROCESS
        assert interpret(built.code, arm32, number) == KILL_PROCESS
        assert built.kernel(compiler.X32_CALLS | number) == KILL_PROCESS
    assert built.kernel(U32) == ERRNO | ENOSYS


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_program_is_short_and_the_kernel_can_cache_it(machine, name):
    built = Built(name, machine, deny_setid=True)
    assert len(built.code) < 256
    for call, rules in built.table.calls.items():
        if len(rules) == 1 and rules[0].action == ALLOW:
            number = built.number(call)
            assert interpret(built.code, built.table.machine.audit, number, None) == ALLOW


def test_denials_go_to_init_and_probes_do_not():
    built = Built("default", deny_setid=True)
    for call, errno in [("mount", EPERM), ("settimeofday", EPERM), (400, ENOSYS), (9999, ENOSYS)]:
        assert (built.kernel(call), built.outcome(call)) == (USER_NOTIF, ERRNO | errno)
    for call in ("clone3", "openat2", "io_uring_setup"):
        assert built.kernel(call) == ERRNO | ENOSYS


def test_second_errno_of_a_call_is_left_to_the_kernel():
    denials = [entry("read", "ERRNO", (0, "EQ", n), errnoRet=n) for n in (0, 5, 6)]
    built = Built(profile("ALLOW", *denials))
    assert [built.kernel("read", n) for n in (0, 5, 6)] == [ERRNO, USER_NOTIF, ERRNO | 6]


@pytest.mark.parametrize("tests", [(), [(0, "EQ", 9)]])
def test_no_notifications_unless_sendmsg_always_works(tests):
    built = Built(profile("ALLOW", entry("sendmsg", "ERRNO", *tests)), watch=True)
    assert (built.filter.notify, built.filter.errnos, built.filter.watched) == (False, {}, {})
    assert (bpf.RETURN, 0, 0, USER_NOTIF) not in built.code
    assert built.kernel("mount") == ERRNO | EPERM


def test_watching_never_continues_a_denied_call():
    assert set(Built("default", watch=True).filter.watched.values()) == set(compiler.WATCHED)
    built = Built(profile("ALLOW", entry("connect", "ERRNO")), deny_setid=True, watch=True)
    assert not {"connect", "openat2"} & set(built.filter.watched.values())
    assert built.outcome("connect") == ERRNO | EPERM
    assert built.kernel("openat", 0, 0, 0o100, 0o755) == USER_NOTIF
    assert built.kernel("openat", 0, 0, 0o100, 0o4755) == ERRNO | EPERM


@pytest.mark.parametrize("machine", BOTH)
def test_numbers_agree_with_libseccomp(machine):
    names = library.call_names(guard.MACHINES[machine])
    for number, name in enumerate(names):
        theirs = pyseccomp.resolve_syscall(guard.MACHINES[machine].audit, name)
        assert theirs < 0 or theirs == number, name
    assert names[452] == "fchmodat2"
