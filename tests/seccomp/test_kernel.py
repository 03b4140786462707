"""The real filters in the real kernel. Invalid arguments make a call that gets through harmless."""

import json
import marshal
import os
import shlex
import signal
import subprocess
import sys
from errno import EBADF, EFAULT, EINVAL, ENOSYS, EPERM
from pathlib import Path

import pytest

from jail import seccomp
from jail.seccomp import library
from jail.seccomp.rules import MACHINES
from tests.seccomp.model import entry, profile

MACHINE = os.uname().machine
NUMBER = {name: n for n, name in enumerate(library.call_names(MACHINES[MACHINE]))}
AT_FDCWD = -100


def child(found, steps, cwd=None):
    steps = [[NUMBER.get(s[0], s[0]), *s[1:]] if isinstance(s, tuple) else s for s in steps]
    return subprocess.run(
        [sys.executable, "-I", str(Path(__file__).with_name("filtered.py"))],
        input=marshal.dumps((found and vars(found), steps)),
        capture_output=True,
        cwd=cwd,
    )


def run(found, steps, cwd=None):
    """Each step's errno or status, and the names of the calls that init would have heard of."""
    done = child(found, steps, cwd)
    assert done.returncode == 0, done.stderr
    print(done.stderr.decode())
    results, heard = json.loads(done.stdout)
    return results, [seccomp.call_name(number) for number in heard]


@pytest.fixture(params=["default", "strict", "allow-all"])
def any_filter(request, write):
    source = write(profile("ALLOW")) if request.param == "allow-all" else request.param
    return seccomp.load(source, deny_setid=True)


def test_denied_calls_are_reported_and_not_reached(any_filter):
    reached = {
        ("unshare", 0x1000_0001): EINVAL,
        ("clone", 0x1000_0200): EINVAL,  # CLONE_NEWUSER cannot go with CLONE_FS
        ("setns", -1): EBADF,
        ("mount",): EFAULT,
        ("chroot",): EFAULT,
        ("ioctl", -1, 0x5412): EBADF,
        ("ioctl", -1, 1 << 32 | 0x541C): EBADF,
        ("socket", 1 << 32 | 40, -1): EINVAL,
        ("seccomp", 1, 8): EFAULT,
        ("fchmod", -1, 0o4755): EBADF,
        ("openat", -1, 0, os.O_CREAT, 0o2755): EFAULT,
    }
    assert run(None, reached) == (list(reached.values()), [])
    assert run(any_filter, reached) == ([EPERM] * len(reached), [step[0] for step in reached])


def test_probes_are_quiet_and_unknown_calls_are_not(any_filter):
    steps = [("clone3",), ("openat2",), ("io_uring_setup",), (-1,), (9999,), ("ioctl", -1, 0x5413)]
    assert run(None, steps)[0][:2] == [EINVAL, EINVAL]
    assert run(any_filter, steps) == ([ENOSYS] * 5 + [EBADF], ["syscall_9999"])


def test_foreign_calls_kill(any_filter):
    x32_getpid = (0x4000_0027,)
    assert child(None, [x32_getpid]).returncode == 0
    assert child(any_filter, [x32_getpid]).returncode == -signal.SIGSYS
    if MACHINE == "x86_64":
        i386_getpid = bytes.fromhex("b814000000 cd80 c3")  # mov eax, 20; int 0x80; ret
        control = child(None, [i386_getpid]).returncode  # SIGSEGV in a kernel without i386
        assert child(any_filter, [i386_getpid]).returncode == (control or -signal.SIGSYS)


def test_mkdir_needs_no_rule_because_it_cannot_set_id_bits(tmp_path, any_filter):
    assert run(any_filter, [("mkdirat", AT_FDCWD, b"made", 0o6755)], tmp_path) == ([0], [])
    assert not (tmp_path / "made").stat().st_mode & 0o6000


def test_watched_calls_continue(tmp_path):
    found = seccomp.load("default", deny_setid=True, watch=True)
    setuid = ("openat", AT_FDCWD, b"setuid", os.O_CREAT, 0o4755)
    results, heard = run(found, ["touch plain", setuid], tmp_path)
    assert results == [0, EPERM]
    assert {"execve", "openat"} <= set(heard)
    assert {"plain", "setuid"} & set(os.listdir(tmp_path)) == {"plain"}


def test_kernel_accepts_a_long_profile(write):
    denials = [entry("close", "ERRNO", (0, "EQ", 10_000 + n), errnoRet=n) for n in range(1, 400)]
    found = seccomp.load(write(profile("ALLOW", *denials)), deny_setid=False)
    steps = [("close", 10_000 + n) for n in (1, 200, 399, 400)]
    assert run(found, steps) == ([1, 200, 399, EBADF], ["close"])


WORK = """
import asyncio, multiprocessing, shutil, socket, sqlite3, subprocess, threading
thread = threading.Thread(target=socket.getaddrinfo, args=("127.0.0.1", 80), kwargs={"flags": 32})
thread.start(), thread.join()
asyncio.run(asyncio.sleep(0))
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
sqlite3.connect("db").execute("create table t (x)")
shutil.copy2("db", "copy")
subprocess.run(["true"], check=True)
"""


@pytest.mark.parametrize("name", seccomp.BUILTIN)
def test_ordinary_programs_run_without_a_denial(name, tmp_path):
    (tmp_path / "work").mkdir()
    steps = [
        shlex.join([sys.executable, "-c", WORK]),
        "echo 'int main() { return 0; }' > a.c && gcc a.c && ./a.out",
        "git init -q && git add a.c && tar cf a.tar a.c && tar xf a.tar && cp -a a.c b.c && ls -l",
    ]
    assert run(seccomp.load(name, deny_setid=True), steps, tmp_path / "work") == ([0, 0, 0], [])
