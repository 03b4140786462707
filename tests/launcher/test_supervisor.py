"""Nothing that befalls the supervisor, or that a program does to it, frees a run of its limits."""

import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import jail
from jail.host import cgroups
from jail.kernel import handles
from jail.kernel.waiting import is_readable
from jail.launcher import wire
from jail.launcher.spec import Watch
from jail.runners import helpers
from jail.runners.namespace import pool
from tests.launcher.test_stalled import CALLER, _has_ended
from tests.support import (
    IS_ROOT,
    PATIENCE,
    bare,
    eventually,
    jailed,
    python,
    sleepers,
    unique_seconds,
)

pytestmark = pytest.mark.core


@pytest.fixture
def watchdog(monkeypatch, ws):
    monkeypatch.setattr(cgroups, "find", lambda launcher: {})
    pool.shared.stop()
    yield
    pool.shared.stop()


def supervisor_of(launcher):
    [found] = [child for child in launcher.children() if child.name() == "pyjail-superv"]
    return found


WITHOUT_A_MAIN_THREAD = """
import ctypes, os, threading, time
def hog():
    time.sleep(0.2)
    held = bytearray(b"x") * (200 << 20)
    time.sleep(5)
    print("survived", flush=True)
    os._exit(0)
threading.Thread(target=hog).start()
ctypes.CDLL(None).pthread_exit(None)
"""
FILL_A_MEMFD = """
import ctypes, os, time
fd = ctypes.CDLL(None).memfd_create(b"hog", 0)
for _ in range(200):
    os.write(fd, bytes(1 << 20))
time.sleep(10)
print("survived")
"""
OPEN_A_DEEP_FOLDER = """
import os
os.chdir("/tmp")
for _ in range(20):
    os.mkdir("d" * 250)
    os.chdir("d" * 250)
os.open(".", os.O_RDONLY)
"""
OPEN_MANY = """
import os, resource, time
most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 20_000)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
for _ in range(most - 20):
    os.dup(0)
"""


@pytest.mark.parametrize(
    "code",
    [WITHOUT_A_MAIN_THREAD, OPEN_A_DEEP_FOLDER + FILL_A_MEMFD, OPEN_MANY + FILL_A_MEMFD],
    ids=["no main thread", "a path too long to read", "many descriptors"],
)
def test_the_watchdog_finds_memory(watchdog, code):
    done = jailed(python(code), keys={"memory": "64M"})
    assert (done.stdout, done.receipt.reason) == ("", "memory")


def test_one_jails_descriptors_do_not_delay_the_limits_of_another(watchdog):
    code = (
        OPEN_MANY + "any(os.fork() == 0 for _ in range(100)) or print(flush=True); time.sleep(60)"
    )
    policy = jail.Policy(runner="jail")
    with jail.Popen(python(code), stdout=jail.PIPE, policy=policy) as crowded:
        try:
            crowded.stdout.readline()
            code = (
                "import time; b = bytearray(b'x') * (200 << 20); time.sleep(3); print('survived')"
            )
            done = jailed(python(code), keys={"memory": "64M"})
        finally:
            crowded.kill()
    assert (done.stdout, done.receipt.reason) == ("", "memory")


def test_a_watch_that_fails_ends_its_own_run_and_no_other(ws):
    launcher = helpers.Launcher(rights="none")
    with subprocess.Popen(["sleep", "60"]) as sound, subprocess.Popen(["sleep", "60"]) as faulty:
        pidfds = {process: handles.pidfd_open(process.pid) for process in (sound, faulty)}

        def watch(process, disk):  # a limit on a disk, but no disk to measure
            wanted = Watch(process.pid, None, None, None, None, None, disk, (), {})
            return launcher.supervisor.watch(wanted, {"init": pidfds[process]})

        channels = [watch(sound, None), watch(faulty, 1)]
        try:
            assert wire.take_report(channels[1]) == ("exceeded", "error")
            assert (faulty.wait(PATIENCE), sound.poll()) == (-9, None)
            sound.kill()
            assert wire.take_report(channels[0]) == ("done",)
        finally:
            for process, channel in zip(pidfds, channels, strict=True):
                process.kill()
                os.close(pidfds[process])
                channel.close()
            launcher.stop()
            launcher.reap(PATIENCE)


@pytest.mark.parametrize("fault", ["killed", "out of descriptors"])
@pytest.mark.parametrize("runner", ["jail", "landlock"])
def test_a_run_does_not_outlast_its_supervisor_while_the_caller_is_stopped(ws, runner, fault):
    argv = python(CALLER.replace('"jail"', repr(runner)), "watchdog", "{}", "sleep", "60")
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        program = psutil.Process(int(caller.stdout.readline()))
        supervisor = supervisor_of(program.parent().parent())
        eventually(lambda: supervisor.num_fds() > 6)
        caller.send_signal(signal.SIGSTOP)
        try:
            if fault == "killed":
                supervisor.kill()
            else:
                supervisor.rlimit(resource.RLIMIT_NOFILE, (3, 3))
            eventually(lambda: _has_ended(program))
        finally:
            caller.send_signal(signal.SIGCONT)
        assert caller.communicate("\n", PATIENCE)[0] == "error\n"


if not IS_ROOT:  # whom RLIMIT_NPROC does not bind

    def test_a_supervisor_that_could_not_be_forked_is_forked_for_the_next_run(
        watchdog, monkeypatch
    ):
        request, refused = helpers.Launcher.request, []

        def refuse_the_first_fork(launcher, *args, **options):
            if not refused:
                launcher.await_start()
                refused.append(process := psutil.Process(launcher.pid))
                usual = process.rlimit(resource.RLIMIT_NPROC)
                process.rlimit(resource.RLIMIT_NPROC, (1, usual[1]))
                channel = request(launcher, *args, **options)
                assert is_readable(channel.fileno(), PATIENCE)
                assert wire.take_report(channel)[:2] == ("failed", "start the supervisor")
                channel.close()
                process.rlimit(resource.RLIMIT_NPROC, usual)
            return request(launcher, *args, **options)

        monkeypatch.setattr(helpers.Launcher, "request", refuse_the_first_fork)
        done = jailed(python(FILL_A_MEMFD), keys={"memory": "64M"})
        assert (done.stdout, done.receipt.reason) == ("", "memory")


def test_nothing_runs_where_proc_shows_another_pid_namespace(ws):
    unshare = ["unshare", "-pf"] if IS_ROOT else ["unshare", "-Ucpf"]
    command = [sys.executable, "-m", "jail", "exec", "--runner", "jail", "--", "echo", "ran"]
    assert bare([*unshare, "--mount-proc", *command], input="").stdout == "ran\n"
    done = bare([*unshare, *command], input="")
    assert (done.stdout, "--mount-proc" in done.stderr) == ("", True)


def test_a_call_that_times_out_while_it_forks_leaves_no_process(ws):
    seconds = unique_seconds()
    # Each child ends the one before it, so there are never more than a few.
    line = f"while :; do sleep {seconds} & kill $last; last=$!; done >/dev/null 2>&1"
    with jail.Sandbox(policy=jail.Policy(runner="jail", timeout=0.3)) as box:
        for _ in range(3):
            assert box.run(["sh", "-c", line]).receipt.reason == "timeout"
            assert not sleepers(seconds)


SANDBOX_CALLER = """
import sys, jail
with jail.Sandbox(policy=jail.Policy(runner="jail")) as box:
    box.run(sys.argv[1:])
"""


def test_a_call_does_not_outlast_its_init_while_the_caller_and_call_server_are_stopped(ws):
    seconds = unique_seconds()
    with subprocess.Popen(python(SANDBOX_CALLER, "sh", "-c", f"exec sleep {seconds}")) as caller:
        try:
            [program] = eventually(lambda: sleepers(seconds))
            init = program.parent()
            caller.send_signal(signal.SIGSTOP)
            init.parent().suspend()
            init.kill()
            eventually(lambda: not sleepers(seconds))
        finally:
            caller.kill()


def test_a_sandboxs_helpers_are_not_counted_as_its_processes(watchdog):
    with jail.Sandbox(policy=jail.Policy(runner="jail", processes=2)) as box:
        events = box.run(["sleep", "0.3"]).receipt.events
    assert [event for event in events if event.kind == "limit"] == []


def test_a_sandboxs_helpers_are_not_counted_as_its_memory(watchdog):
    with jail.Sandbox(policy=jail.Policy(runner="jail", memory="64M")) as box:
        calls = [box.Popen(["sleep", "60"]) for _ in range(30)]
        assert box.run(["sleep", "0.3"]).returncode == 0
        assert [call.poll() for call in calls] == [None] * 30
