import os

import pytest

from jail import errors
from jail.audit import live, reader, slots, writer
from tests.audit.samples import store, stored_ids, unfinished

HOG = """
import time
held = b"x" * (40 << 20)
while time.process_time() < 0.1: pass
print(flush=True)
input()
"""


@pytest.fixture
def begun(sleeper):
    writer.begin(unfinished(id="abc123"), sleeper.pid)
    yield sleeper
    store(id="abc123")


def test_a_live_run_is_measured_through_its_descendants(spawn):
    root = spawn(f"subprocess.run([sys.executable, '-c', {HOG!r}])")
    root.stdout.readline()
    writer.begin(unfinished(id="abc"), root.pid)
    [run] = live.live_runs()
    assert stored_ids() == []
    store(id="abc")
    root.communicate("\n")
    assert (run.receipt.id, run.pid, run.processes) == ("abc", root.pid, 1)
    assert run.cpu_time >= 0.08
    assert 40 << 20 < run.memory < 100 << 20
    assert live.live_runs() == []


def test_kill_ends_the_process(begun):
    assert live.kill("abc").id == "abc123"
    assert begun.poll() == -9
    with pytest.raises(errors.JailError, match="already ended"):
        live.kill("abc")


def test_kill_spares_the_pid_of_a_finished_run(sleeper):
    writer.begin(unfinished(id="abc"), sleeper.pid)
    store(id="abc")
    with pytest.raises(errors.JailError, match="already ended"):
        live.kill("abc")
    assert sleeper.poll() is None


def test_kill_spares_the_pid_of_a_dead_callers_run(spawn, sleeper):
    assert spawn(f"writer.begin(unfinished(id='abc'), {sleeper.pid})").wait() == 0
    with pytest.raises(errors.JailError, match="already ended"):
        live.kill("abc")
    assert sleeper.poll() is None


def test_kill_spares_a_process_younger_than_the_run(home, begun):
    uptime = next(reader.filled_slots())[0].uptime
    path = home / "live/0"
    path.write_bytes(path.read_bytes().replace(b" %d " % uptime, b" 1 "))
    assert live.live_runs()[0].pid is None
    with pytest.raises(errors.JailError, match="already ended"):
        live.kill("abc")
    assert begun.poll() is None


@pytest.mark.parametrize("part", ["boot", "namespace"])
def test_kill_spares_a_pid_recorded_elsewhere(home, begun, part):
    here = slots.place().split(",")[0] if part == "boot" else os.readlink("/proc/self/ns/pid")
    path = home / "live/0"
    path.write_bytes(path.read_bytes().replace(here.encode(), b"elsewhere"))
    assert [(run.receipt.id, run.memory) for run in live.live_runs()] == [("abc123", None)]
    with pytest.raises(errors.UnavailableError, match="another machine or namespace"):
        live.kill("abc")
    assert begun.poll() is None


def test_a_run_without_a_pid_is_listed_and_cannot_be_killed():
    writer.begin(unfinished(id="abc"), None)
    assert [run.pid for run in live.live_runs()] == [None]
    with pytest.raises(errors.UnavailableError, match="no process of its own"):
        live.kill("abc")
    store(id="abc")
