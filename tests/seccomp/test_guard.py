"""What no profile can lift, and what the built-in profiles decide."""

import json
import os
from errno import ENOSYS, EPERM

import pytest

from jail import seccomp
from jail.seccomp import guard, library
from jail.seccomp.rules import ALLOW, ERRNO, KILL_PROCESS
from tests.seccomp.model import BOTH, Built, entry, profile

DENIED = ERRNO | EPERM
HIGH = 1 << 32
NAMESPACES = [0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000]
NEVER = """setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount mount_setattr
    fsopen fsconfig fsmount fspick open_by_handle_at io_uring_enter io_uring_register bpf
    perf_event_open userfaultfd add_key keyctl request_key init_module syslog""".split()
EAGER = profile("LOG", entry(" ".join(NEVER) + " clone clone3 unshare ioctl socket chmod", "ALLOW"))


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("source", [*seccomp.BUILTIN, profile("ALLOW"), EAGER])
def test_guard_holds_under_every_profile(machine, source):
    outcome = Built(source, machine, deny_setid=True).outcome
    attempts = [(call,) for call in NEVER]
    attempts += [(call, flag | 17) for call in ("clone", "unshare") for flag in NAMESPACES]
    attempts += [("unshare", 0x80)]
    for high in (0, HIGH):
        attempts += [("ioctl", 0, high | request) for request in (0x5412, 0x541C, 0x5423)]
        attempts += [("socket", high | 40, 1), ("seccomp", high | 1, 8)]
    for mode in (0o4755, 0o2755, HIGH | 0o6000):
        attempts += [("fchmod", 0, mode)]
        attempts += [(call, 0, 0, mode) for call in ("fchmodat", "fchmodat2", "mknodat")]
        attempts += [("openat", 0, 0, flags, mode) for flags in (os.O_CREAT, os.O_TMPFILE)]
        if machine == "x86_64":
            attempts += [(call, 0, mode) for call in ("chmod", "creat", "mknod")]
            attempts += [("open", 0, flags, mode) for flags in (os.O_CREAT, os.O_TMPFILE)]
    assert [attempt for attempt in attempts if outcome(*attempt) != DENIED] == []
    for call in ("clone3", "io_uring_setup", "openat2", 423, 512, 600):
        assert outcome(call) == ERRNO | ENOSYS


@pytest.mark.parametrize("machine", BOTH)
@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_builtins_allow_the_neighbours_of_what_is_denied(machine, name):
    kernel = Built(name, machine, deny_setid=True).kernel
    own_steps = """sendmsg recvmsg landlock_restrict_self seccomp prctl close_range dup3 fcntl
        setpgid setsid ioctl prlimit64 chdir umask execve""".split()
    attempts = [(call,) for call in own_steps]
    attempts += [("clone", 0x3D0F00), ("ioctl", 0, 0x5413), ("seccomp", 1, 1)]
    attempts += [("fchmod", 0, 0o1777), ("openat", 0, 0, os.O_RDONLY, 0o7777)]
    attempts += [("socketpair", 1, 1), ("socket", 1, 5), ("socket", 16, 3, 0)]
    attempts += [("socket", f, kind | os.O_CLOEXEC) for f in (2, 10) for kind in (1, 2)]
    assert [attempt for attempt in attempts if kernel(*attempt) != ALLOW] == []
    assert Built(name, machine).kernel("fchmod", 0, 0o4755) == ALLOW


@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_socket_families_are_an_allowlist(name):
    kernel = Built(name).kernel
    assert [f for f in range(300) if kernel("socket", f, 1) == ALLOW] == [1, 2, 10, 16]
    assert [p for p in range(32) if kernel("socket", 16, 3, p) == ALLOW] == [0]


def test_strict_is_within_default():
    default, strict = Built("default"), Built("strict")
    for call in default.table.calls:
        assert strict.kernel(call) != ALLOW or default.kernel(call) == ALLOW, call
    for attempt in [("ptrace",), ("msgget",), ("splice",), ("socket", 2, 1, 132)]:
        assert default.kernel(*attempt) == ALLOW != strict.kernel(*attempt)


@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_every_call_has_a_stated_reason(name):
    entries = json.loads(seccomp.read(name))["syscalls"]
    assert all(item["comment"] for item in entries)
    listed = {call for item in entries for call in item["names"]}
    guarded = {call for group, _ in guard.ALWAYS for call in group.split()}
    known = {call for machine in guard.MACHINES.values() for call in library.call_names(machine)}
    assert listed | guarded == known - {""}


def test_a_profile_can_make_a_guarded_call_fatal():
    built = Built(profile("ALLOW", entry("mount", "KILL_PROCESS", (3, "EQ", 1))))
    assert built.outcome("mount", 0, 0, 0, 1) == KILL_PROCESS
    assert built.outcome("mount") == DENIED
    built = Built(profile("KILL_PROCESS", entry("execve bpf", "ALLOW")))
    assert [built.outcome(c) for c in ("mount", 600, "bpf")] == [KILL_PROCESS, KILL_PROCESS, DENIED]
