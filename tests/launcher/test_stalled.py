"""The program can neither reach its init nor gain by stalling it, or by a caller that is busy."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

import jail
from tests.launcher.test_limits import SPIN, means  # noqa: F401
from tests.support import PATIENCE, eventually, jailed, python, sleepers, unique_seconds

pytestmark = pytest.mark.core
STARTS = pytest.mark.parametrize(
    "keys", [{}, {"rlimits": {"nofile": 200}}], ids=["spawned", "forked"]
)

REACH_FOR_INIT = """
import ctypes, json, os, resource, struct
libc = ctypes.CDLL(None, use_errno=True)
def call(function, *args):
    if function(*args) < 0:
        raise OSError(ctypes.get_errno(), "")
vector = struct.pack("PN", ctypes.addressof(buffer := ctypes.create_string_buffer(8)), 8)
attempts = {
    "trace": lambda: call(libc.ptrace, 0x4206, 1, 0, 0),
    "read memory": lambda: call(libc.process_vm_readv, 1, vector, 1, vector, 1, 0),
    "take a descriptor": lambda: call(libc.syscall, 438, libc.syscall(434, 1, 0), 3, 0),
    "renice": lambda: os.setpriority(os.PRIO_PROCESS, 1, 19),
    "reschedule": lambda: os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0)),
    "pin": lambda: os.sched_setaffinity(1, os.sched_getaffinity(0)),
    "limit": lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0)),
}
for name in "mem environ cmdline maps fd/3 root/ exe oom_score_adj".split():
    attempts[name] = lambda name=name: os.open(f"/proc/1/{name}", os.O_RDONLY)
reached = []
for name, attempt in attempts.items():
    try:
        attempt()
        reached.append(name)
    except OSError:
        pass
print(json.dumps(reached))
"""


@STARTS
@pytest.mark.guest
def test_a_program_cannot_read_trace_or_starve_its_init(ws, keys):
    done = jailed(python(REACH_FOR_INIT), keys=keys)
    assert (json.loads(done.stdout), done.receipt.reason) == ([], "exited")


@STARTS
@pytest.mark.guest
def test_no_signal_from_a_program_harms_its_init(ws, keys):
    script = "for n in $(seq 64); do kill -$n 1 2>/dev/null; done; sleep 0.1; echo alive; exit 3"
    done = jailed(script, keys=keys)
    assert (done.stdout, done.returncode, done.receipt.reason) == ("alive\n", 3, "exited")


@STARTS
def test_a_program_has_none_of_its_inits_rights(ws, keys):
    lines = jailed("grep ^Cap /proc/self/status", keys=keys).stdout.splitlines()
    assert {line.split()[1] for line in lines} == {"0" * 16}


CALLER = """
import json, sys, jail.host.cgroups
policy = jail.Policy(runner="jail", **json.loads(sys.argv[2]))
if sys.argv[1] == "watchdog":
    jail.host.cgroups.find = lambda launcher: {}
with jail.Popen(sys.argv[3:], stdin=jail.PIPE, policy=policy) as process:
    print(process.pid, flush=True)
    sys.stdin.readline()
    process.stdin.close()
print(process.receipt.reason)
"""


@pytest.mark.parametrize("stalled", ["init", "caller", "both"])
@pytest.mark.parametrize(
    ("keys", "command", "reason"),
    [
        ({"timeout": 2}, ["sleep", "60"], "timeout"),
        # Not Python, which would wait for init to answer the `sysinfo` that it calls as it starts.
        ({"memory": "64M"}, ["sh", "-c", "dd if=/dev/zero bs=300M count=1 | sleep 60"], "memory"),
        ({"cpu_time": 0.3}, ["sh", "-c", SPIN], "cpu_time"),
    ],
    ids=["timeout", "memory", "cpu_time"],
)
def test_limits_hold_while_init_or_the_caller_is_stopped(means, stalled, keys, command, reason):  # noqa: F811
    """The program waits for a signal, so that it meets its limit only once they are stopped."""
    waits = ["sh", "-c", 'trap "go=1" USR1; until [ "$go" ]; do sleep 0.05; done; exec "$@"', "sh"]
    argv = python(CALLER, means, json.dumps(keys), *waits, *command)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        program = psutil.Process(int(caller.stdout.readline()))
        victims = [program.parent()] * (stalled != "caller")
        victims += [psutil.Process(caller.pid)] * (stalled != "init")
        eventually(program.children)  # by when its trap is set
        try:
            for victim in victims:
                victim.suspend()
            program.send_signal(signal.SIGUSR1)
            eventually(lambda: _has_ended(program))
        finally:
            caller.send_signal(signal.SIGCONT)
        try:
            assert caller.communicate("\n", PATIENCE)[0] == f"{reason}\n"
        finally:
            caller.kill()


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_ends_when_its_caller_is_killed_and_its_init_is_stopped(ws):
    seconds = unique_seconds()
    argv = python(CALLER, "", "{}", "sleep", seconds)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        psutil.Process(int(caller.stdout.readline())).parent().suspend()
        caller.kill()
    eventually(lambda: not sleepers(seconds))


SYSTEM_V = """
import ctypes, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(20):
    address = libc.shmat(libc.shmget(0, 16 << 20, 0o1600), None, 0)
    ctypes.memset(address, 1, 16 << 20)
    libc.shmdt(ctypes.c_void_p(address))
time.sleep(10)
"""


def test_system_v_memory_that_no_process_maps_is_counted(means):  # noqa: F811
    done = jailed([sys.executable, "-c", SYSTEM_V], keys={"memory": "128M"})
    assert (done.returncode, done.receipt.reason) == (-9, "memory")


def test_a_sandboxs_background_process_is_held_to_its_memory_between_calls(means):  # noqa: F811
    seconds = unique_seconds()
    hog = "import time; time.sleep(1); b = bytearray(300 << 20); time.sleep(60)"
    with jail.Sandbox(policy=jail.Policy(runner="jail", memory="64M")) as box:
        line = ["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *python(hog, "sleep", seconds)]
        assert box.run(line).returncode == 0
        eventually(lambda: sleepers(seconds))
        eventually(lambda: not sleepers(seconds))
        assert box.run(["true"]).returncode == 0
