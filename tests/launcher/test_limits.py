"""Promise 4: limits hold, and the receipt says which was met and how each was enforced."""

import os
import subprocess
import sys

import psutil
import pytest

import jail
from jail.host import cgroups
from jail.runners.namespace import pool
from tests.support import (
    IN_GUEST,
    IS_ROOT,
    bare,
    eventually,
    jailed,
    python,
    sleepers,
    unique_seconds,
)

pytestmark = pytest.mark.core
HOG = "b = bytearray(300 << 20); import time; time.sleep(5); print('survived')"
SPIN = "end=$(($(date +%s) + 30)); while [ $(date +%s) -lt $end ]; do i=0; while [ $i -lt 9999 ]; do i=$((i+1)); done; done"  # noqa: E501
FORKS = """
import os, time
count = 0
try:
    while count < 200:
        if os.fork() == 0:
            time.sleep(60); os._exit(0)
        count += 1
except BlockingIOError:
    time.sleep(0.5)
print(count)
"""


@pytest.fixture(params=["as found", "no cgroups"])
def means(request, monkeypatch, ws):
    """How memory is enforced: each test runs with what the host has, and with the last resort."""
    if request.param == "no cgroups":
        monkeypatch.setattr(cgroups, "find", lambda launcher: {})
    pool.shared.stop()
    yield jailed("true").receipt.enforced["memory"]
    pool.shared.stop()


def test_the_best_means_are_used(ws):
    enforced = jailed("true").receipt.enforced
    if IS_ROOT or IN_GUEST:
        version = "cgroup2" if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else "cgroup1"
        assert (enforced["memory"], enforced["processes"]) == (version, version)
    assert enforced.keys() == {"memory", "processes", "timeout", "disk", "max_output", "rlimits"}
    assert enforced["disk"] == "tmpfs"


def test_memory(means):
    done = jailed(python(HOG), keys={"memory": "100M"})
    assert (done.returncode, done.receipt.reason, done.stdout) == (-9, "memory", "")
    assert done.receipt.usage.peak_memory >= 90 << 20


def test_memory_counts_the_whole_tree_and_ends_all_of_it(means):
    each = "b = bytearray(60 << 20); import time; time.sleep(30)"
    script = f"for i in 1 2 3 4; do {sys.executable} -c '{each}' & done; wait; echo survived"
    done = jailed(script, keys={"memory": "150M"})
    assert (done.receipt.reason, done.stdout) == ("memory", "")


# conda-forge's Python 3.14 has no os.memfd_create.
@pytest.mark.parametrize("sink", ["'/tmp/f'", "ctypes.CDLL(None).memfd_create(b'm', 0)"])
def test_files_in_memory_count(means, sink):
    code = f"import ctypes, time\nf = open({sink}, 'wb')\n"
    code += "for _ in range(200): f.write(bytes(1 << 20))\ntime.sleep(30)"
    assert jailed(python(code), keys={"memory": "100M", "disk": None}).receipt.reason == "memory"


def test_a_mapped_file_does_not_count(means, ws):
    (ws / "big").write_bytes(bytes(90 << 20))
    code = "import mmap; f = open('big'); print(sum(mmap.mmap(f.fileno(), 0, prot=1)[::4096]))"
    done = jailed(python(code), keys={"memory": "64M"})
    assert (done.stdout, done.receipt.reason) == ("0\n", "exited")


def test_memory_below_the_limit_is_left_alone(means):
    done = jailed(python("b = bytearray(50 << 20)"), keys={"memory": "200M"})
    assert done.receipt.reason == "exited"
    assert 50 << 20 < done.receipt.usage.peak_memory < 200 << 20


def test_processes(means):
    done = jailed(python(FORKS), keys={"processes": 20})
    assert done.stdout == "19\n"
    assert ("limit", "processes") in [(event.kind, event.target) for event in done.receipt.events]
    assert done.receipt.enforced["processes"] == means.replace("watchdog", "rlimit")


def test_jails_do_not_share_a_process_limit(means):
    policy = jail.Policy(runner="jail", processes=8)
    script = "for i in 1 2 3 4 5; do sleep 60 & done; echo up; read go"
    with jail.Popen(script, shell=True, stdin=-1, stdout=-1, policy=policy) as first:
        assert first.stdout.readline() == b"up\n"
        assert jailed(script, keys={"processes": 8}, input="\n").stdout == "up\n"


def test_cpu_time_counts_children_that_have_ended(means):
    script = f"for i in $(seq 60); do timeout 0.1 sh -c '{SPIN}'; done; {SPIN}"
    done = jailed(script, keys={"cpu_time": 0.5})
    assert (done.returncode, done.receipt.reason) == (-9, "cpu_time")
    assert done.receipt.usage.cpu_time >= 0.4


def test_cpus(means):
    code = "import time\nwhile time.process_time() < 0.4: pass"
    receipt = jailed(python(code), keys={"cpus": 0.2}).receipt
    assert (receipt.reason, receipt.enforced["cpus"]) == ("exited", means)
    assert receipt.duration > 1  # a busy machine can only make it longer


@pytest.mark.guest
def test_timeout_ends_even_what_left_the_session(ws):
    seconds = unique_seconds()
    done = jailed(f"setsid sleep {seconds} & sleep {seconds}", keys={"timeout": "500ms"})
    assert (done.returncode, done.receipt.reason, sleepers(seconds)) == (-9, "timeout", [])


def test_the_deadline_holds_while_the_caller_is_stopped(ws):
    seconds = unique_seconds()
    code = (
        "import jail, os, signal\n"
        f"p = jail.Popen(['sleep', '{seconds}'], policy=jail.Policy(timeout=1))\n"
        "os.kill(os.getpid(), signal.SIGSTOP); p.wait(); print(p.receipt.reason)"
    )
    with subprocess.Popen(python(code), stdout=subprocess.PIPE, text=True) as caller:
        os.waitpid(caller.pid, os.WUNTRACED)
        eventually(lambda: not sleepers(seconds))
        caller.send_signal(18)
        assert caller.stdout.read() == "timeout\n"


def test_the_caller_backs_up_the_deadline(ws):
    with jail.Popen(["sleep", "60"], policy=jail.Policy(timeout=0.5)) as process:
        psutil.Process(process.pid).parent().suspend()
    assert process.receipt.reason == "timeout"


@pytest.mark.guest
def test_disk_is_one_pool(ws):
    script = "for f in a /tmp/b ~/c /dev/shm/d; do head -c 3M /dev/zero > $f && echo $f; done"
    done = jailed(script, keys={"disk": "8M"})
    assert done.stdout == "a\n/tmp/b\n"
    assert [event.target for event in done.receipt.events if event.kind == "limit"] == ["disk"]


def test_a_copy_that_does_not_fit_runs_nothing(ws):
    (ws / "big").write_bytes(os.urandom(2 << 20))
    with pytest.raises(jail.PolicyError, match="--disk"):
        jailed("true", keys={"disk": "1M", "workspace_mode": "copy"})


@pytest.mark.parametrize("command", ["head -c 100M /dev/zero", "head -c 2000 /dev/zero >&2"])
def test_max_output(ws, command):
    done = jailed(command, keys={"max_output": 1000})
    assert (done.returncode, done.receipt.reason) == (-9, "output")
    assert len(done.stdout + done.stderr) == 1000


def test_rlimits(ws):
    assert jailed("ulimit -c; ulimit -Hc").stdout == "0\n0\n"
    assert jailed("ulimit -n; ulimit -n 65", keys={"rlimits": {"nofile": 64}}).stdout == "64\n"


def test_lifted_limits_are_not_listed(ws):
    keys = dict.fromkeys(["memory", "processes", "timeout", "disk", "max_output"])
    assert jailed("true", keys=keys).receipt.enforced == {"rlimits": "rlimit"}


def test_four_endings_can_be_told_apart(ws):
    endings = [
        jailed(python(HOG), keys={"memory": "100M"}),
        jailed("sleep 60", keys={"timeout": 0.1}),
        jailed("kill -KILL $$"),
        jailed("exit 137"),
    ]
    assert [(done.returncode, done.receipt.reason) for done in endings] == [
        (-9, "memory"),
        (-9, "timeout"),
        (-9, "signaled"),
        (137, "exited"),
    ]


def test_root_that_cannot_be_held_to_a_process_limit_is_refused(ws):
    """Under `unshare -r` the real root has no other uid, and RLIMIT_NPROC does not bind it."""
    code = (
        "import jail, jail.host.cgroups as c; c.find = lambda launcher: {}\n"
        "print(jail.run(['true']).returncode)"
    )
    done = bare(["unshare", "-Ur", *python(code)])
    assert "cannot hold root to a process limit" in done.stderr if IS_ROOT else done.stdout == "0\n"
