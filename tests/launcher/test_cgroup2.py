"""cgroup v2 for real, which only the guest has."""

import os
import sys
from pathlib import Path

import psutil
import pytest

import jail
from tests.support import IS_ROOT, bare, jailed

HOG = "dd if=/dev/zero of=/dev/null bs=80M count=1"
REPORT = (
    "import jail; r = jail.run('"
    + HOG
    + "', shell=True, policy=jail.Policy(memory='30M')).receipt;"
    " print(r.reason, r.enforced['memory'])"
)


def cgroup_of(pid):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip()[3:])


@pytest.mark.guest_only
@pytest.mark.parametrize("rlimits", [{}, {"nofile": 100}], ids=["spawned", "forked"])
def test_limits_are_written_to_a_cgroup_with_room_for_init(ws, rlimits):
    policy = jail.Policy(memory="64M", processes=9, cpus=0.5, rlimits=rlimits)
    with jail.Popen(["cat"], stdin=jail.PIPE, policy=policy) as process:
        group = cgroup_of(process.pid)
        values = [(group / name).read_text() for name in ("memory.max", "pids.max", "cpu.max")]
        assert values == [f"{64 << 20}\n", "9\n" if rlimits else "10\n", "50000 100000\n"]
        assert (group / "memory.swap.max").read_text() == "0\n"
        assert (cgroup_of(psutil.Process(process.pid).ppid()) == group) == (not rlimits)
        assert IS_ROOT or group.parent.stat().st_uid == os.geteuid()
    assert {process.receipt.enforced[key] for key in ("memory", "processes", "cpus")} == {"cgroup2"}


@pytest.mark.guest_only
def test_memory_processes_and_cpu_time_hold(ws):
    done = jailed(f"{HOG}; sleep 5; echo survived", keys={"memory": "30M"})
    assert (done.returncode, done.receipt.reason, done.stdout) == (-9, "memory", "")
    assert done.receipt.usage.peak_memory == 30 << 20
    done = jailed("for i in $(seq 50); do sleep 9 & echo; done", keys={"processes": 6})
    assert done.stdout == "\n" * 5
    assert [(event.kind, event.target) for event in done.receipt.events] == [("limit", "processes")]
    done = jailed("timeout 60 sh -c 'while :; do :; done'", keys={"cpu_time": 1})
    assert (done.receipt.reason, done.receipt.enforced["cpu_time"]) == ("cpu_time", "cgroup2")


@pytest.mark.guest_only
@pytest.mark.parametrize("company", ["exec", "sleep 600 >&- 2>&- & trap 'kill $!' EXIT;"])
def test_a_cgroup_that_still_holds_processes(ws, company):
    """Alone in it, the caller steps into a child. A stranger in it is never moved."""
    jailed("true")  # switches the controllers on above
    own = cgroup_of("self")
    group = (
        own.parent if (own / "cgroup.type").exists() else own
    ) / f"crowded-{os.urandom(4).hex()}"
    group.mkdir()
    script = f'echo $$ > {group}/cgroup.procs; {company} "$0" -c "$1"'
    reason, means = bare(["sh", "-c", script, sys.executable, REPORT]).stdout.split()
    assert reason == "memory"
    assert means == ("watchdog" if IS_ROOT and company != "exec" else "cgroup2")


@pytest.mark.systemd
def test_a_scope_is_obtained_from_systemd(ws):
    assert not os.access(cgroup_of("self"), os.W_OK)
    for _ in range(2):  # the first kill must not take the scope down
        receipt = jailed(HOG, keys={"memory": "30M"}).receipt
        assert (receipt.reason, receipt.enforced["memory"]) == ("memory", "cgroup2")


@pytest.mark.systemd
def test_without_a_user_bus_the_limit_still_holds(ws):
    done = bare([sys.executable, "-c", REPORT], env=os.environ | {"XDG_RUNTIME_DIR": str(ws)})
    assert done.stdout == "memory watchdog\n"
