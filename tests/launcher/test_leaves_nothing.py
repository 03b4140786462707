"""Promises 5 and 6: a run leaves nothing behind, and a failed set-up runs nothing."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import jail
from jail.runners.namespace import pool
from tests.support import (
    PYJAIL,
    bare,
    cgroups_of,
    eventually,
    jailed,
    pyjail,
    python,
    sleepers,
    unique_seconds,
)


def launcher_of(caller):
    return next(child for child in psutil.Process(caller).children() if "launcher" in child.name())


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.guest
def test_background_processes_end_with_the_program(ws):
    seconds = unique_seconds()
    done = jailed(f"setsid sleep {seconds} & (sleep {seconds} &); echo started")
    assert (done.stdout, sleepers(seconds)) == ("started\n", [])


@pytest.mark.parametrize("with_launcher", [False, pytest.param(True, marks=pytest.mark.guest)])
def test_a_killed_caller_leaves_nothing(ws, with_launcher):
    (ws / ".env").write_text("masked")
    seconds, mounts = unique_seconds(), bare("cat /proc/self/mountinfo").stdout
    script = f"touch new; setsid sleep {seconds} & sleep {seconds}"
    with subprocess.Popen([*PYJAIL, "exec", "--", "sh", "-c", script]) as caller:
        eventually(lambda: len(sleepers(seconds)) == 2)
        launcher = launcher_of(caller.pid)
        family = psutil.Process(caller.pid).children(recursive=True)
        assert os.listdir(ws) == [".env"]
        if with_launcher:
            launcher.kill()
        caller.kill()
    eventually(lambda: all(map(is_gone, family)))
    assert os.listdir(ws) == [".env"]
    assert str(ws) not in mounts + bare("cat /proc/self/mountinfo").stdout
    assert pyjail("exec", "--", "true").returncode == 0
    assert cgroups_of(launcher.pid) == []


@pytest.mark.core
def test_an_orderly_exit_leaves_no_process_and_no_cgroup(ws):
    code = (
        "import jail, psutil, sys\n"
        "for _ in range(3): jail.run(['true'])\n"
        "print('idle', flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(python(code), stdin=-1, stdout=-1) as caller:
        caller.stdout.readline()
        launcher = launcher_of(caller.pid)
        family = eventually(lambda: launcher.children(recursive=True))
    assert all(map(is_gone, [launcher, *family]))
    assert cgroups_of(launcher.pid) == []


def test_a_dead_launcher_is_replaced(ws):
    assert jailed("true").returncode == 0
    launcher = psutil.Process(pool.shared.start().pid)
    for process in [*launcher.children(), launcher]:
        try:
            process.send_signal(signal.SIGKILL)
        except psutil.NoSuchProcess:
            pass
    assert [jailed("echo again").stdout for _ in range(4)] == ["again\n"] * 4


def test_a_sandbox_keeps_its_cgroups_when_its_launcher_dies(ws):
    with jail.Sandbox(policy=jail.Policy(processes=32)) as box:  # so few that no spare waits
        launcher = psutil.Process(pool.shared.start().pid)
        launcher.kill()
        eventually(lambda: is_gone(launcher))
        assert pyjail("exec", "--", "true").returncode == 0  # its launcher sweeps
        assert box.run(["true"]).returncode == 0


# An outer filter makes one call fail for pyjail and all its helpers.
BROKEN = """
import os, sys, pyseccomp
name, *command = sys.argv[1:]
outer = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
outer.add_rule(pyseccomp.ERRNO(5), name)
outer.load()
os.execv(command[0], command)
"""
STEPS = (
    "unshare setns open_tree mount_setattr fsopen fsconfig fsmount move_mount pivot_root umount2"
    " sethostname capset seccomp close_range landlock_add_rule landlock_restrict_self fchdir"
).split()


@pytest.mark.parametrize("call", STEPS)
def test_a_failure_at_any_step_runs_nothing(ws, call):
    command = [*PYJAIL, "exec", "--workspace-mode", "direct", "--", "touch", "marker"]
    done = bare([sys.executable, "-c", BROKEN, call, *command], stdin=subprocess.DEVNULL)
    assert (done.returncode, os.listdir(ws)) == (125, [])
    assert done.stderr.startswith("pyjail: cannot ")
    assert done.stderr.count("\n") == 1


def test_with_no_failure_the_same_command_runs(ws):
    command = [*PYJAIL, "exec", "--workspace-mode", "direct", "--", "touch", "marker"]
    assert bare([sys.executable, "-c", BROKEN, "acct", *command]).returncode == 0
    assert os.listdir(ws) == ["marker"]
