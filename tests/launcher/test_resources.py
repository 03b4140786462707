"""Programs are told of no more memory and cores than their limits allow."""

import os

import pytest

import jail
from tests.support import bare, jailed, python

M = 1 << 20
SMALL = {"memory": "256M", "cpus": 0.9}
ASK = python(
    "import os; print(os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGESIZE'),"
    " len(os.sched_getaffinity(0)))"
)
# It makes 1G of garbage, and keeps 40M alive.
CHURN = """class Churn {
    public static void main(String[] arguments) {
        byte[][] live = new byte[640][];
        for (int i = 0; i < 16000; i++) live[i % live.length] = new byte[1 << 16];
        Runtime java = Runtime.getRuntime();
        System.out.println(java.maxMemory() + " " + java.availableProcessors());
    }
}"""


def numbers(result):
    assert (result.returncode, result.stderr) == (0, "")
    return [int(word) for word in result.stdout.split()]


@pytest.mark.guest
def test_the_kernel_seems_to_have_what_the_limits_allow(ws):
    assert numbers(jailed(ASK, keys=SMALL)) == [256 * M, 1]


@pytest.mark.parametrize(
    "keys",
    [
        {"seccomp": "strict"},
        {"audit": "full"},
        {"audit": "trace"},
        {"changes": "apply"},
        {"rlimits": {"nofile": 64}},
        *({"runner": "container", "runtime": name} for name in ("runsc", "runc", "podman")),
    ],
    ids=str,
)
def test_however_the_program_is_started(ws, keys):
    assert numbers(jailed(ASK, keys={"memory": "512M", "cpus": 1} | keys)) == [512 * M, 1]


def test_in_every_call_of_a_sandbox(ws):
    with jail.Sandbox(policy=jail.Policy(runner="jail", **SMALL)) as box:
        for _ in range(2):
            assert numbers(box.run(ASK, capture_output=True, text=True)) == [256 * M, 1]


@pytest.mark.parametrize("keys", [{"memory": None}, {"memory": "1000G", "cpus": 1000}], ids=str)
def test_never_more_than_the_host_has(ws, keys):
    assert numbers(jailed(ASK, keys=keys)) == numbers(bare(ASK))


def test_no_jail_is_tied_to_the_cores_that_it_is_told_of(ws):
    allowed = ["grep", "Cpus_allowed:", "/proc/self/status"]
    assert jailed(allowed, keys=SMALL).stdout == bare(allowed).stdout


def test_a_programs_own_affinity_wins(ws):
    code = "import os, sys\nfor c in map(int, sys.argv[1:]):\n"
    code += " os.sched_setaffinity(0, [c]); print(*os.sched_getaffinity(0))"
    cores = sorted(os.sched_getaffinity(0))
    assert numbers(jailed(python(code, *cores), keys=SMALL)) == cores


def test_bad_arguments_fail_as_they_do_outside(ws):
    code = """import ctypes
c = ctypes.CDLL(None, use_errno=True)
mask = ctypes.create_string_buffer(128)
for call, *args in [
    (c.sysinfo, None), (c.sysinfo, c.sysinfo), (c.sched_getaffinity, 0, 128, None),
    (c.sched_getaffinity, 0, 0, mask), (c.sched_getaffinity, 0, 9, mask),
    (c.sched_getaffinity, -1, 128, mask), (c.sched_getaffinity, 2**30, 128, mask),
]:
    print(call(*args), ctypes.get_errno())"""
    assert numbers(jailed(python(code), keys=SMALL)) == numbers(bare(python(code)))


def test_asking_is_no_event(ws):
    assert not [e for e in jailed(ASK, keys=SMALL).receipt.events if e.kind == "syscall"]


def test_java_collects_its_garbage_before_it_meets_the_limit(ws):
    (ws / "Churn.java").write_text(CHURN)
    bare(["javac", "Churn.java"], check=True)
    heap, cores = numbers(jailed(["java", "Churn"], keys=SMALL))
    assert (heap <= 128 * M, cores) == (True, 1)
    own = ["java", "-Xmx160m", "-XX:ActiveProcessorCount=3", "-XX:+UseG1GC", "Churn"]
    assert numbers(jailed(own, keys={"memory": "1G", "cpus": 1})) == [160 * M, 3]


@pytest.mark.guest
def test_node_sizes_its_heap_and_counts_its_cores(ws):
    ask = "`${v8.getHeapStatistics().heap_size_limit} ${os.availableParallelism()}`"
    heap, cores = numbers(jailed(["node", "-p", ask], keys={"memory": "600M", "cpus": 1}))
    assert (heap < 400 * M, cores) == (True, 1)


def test_go_is_told_by_a_variable_that_the_user_can_set(ws):
    show = ["printenv", "GOMEMLIMIT"]
    assert numbers(jailed(show, keys={"memory": "100M"})) == [90 * M]
    assert jailed(show, keys={"env": ["GOMEMLIMIT=off"]}).stdout == "off\n"
    assert jailed(show, keys={"memory": None}).stdout == ""
