import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jail.audit import attachments, encoding, live, reader, receipt_log, schedule, slots, writer
from jail.receipt import Event, Receipt
from tests.audit.samples import EVENTFUL, sample, segment, store, stored_ids, unfinished


def whole_run():
    first = unfinished()
    writer.begin(first, None)
    return store(id=first.id).id


@pytest.mark.parametrize(
    "fields",
    [
        EVENTFUL,
        {"argv": ["a\nb", "", "\udcff\udc80", "é😀", '"\\'], "cwd": "/tmp/\udcfe"},
        {"argv": ["x" * (1 << 20)]},
    ],
)
def test_a_receipt_comes_back_as_it_was(home, fields):
    receipt = sample(**fields)
    writer.begin(receipt, None)
    assert reader.lookup(receipt.id) == (receipt, True)
    writer.finish(receipt)
    assert list(reader.runs()) == [receipt]
    assert json.loads(segment(home).read_bytes()) == receipt.to_dict()


def test_the_order_in_which_fields_were_given_does_not_matter():
    receipt = sample()
    backwards = Receipt(**dict(reversed(vars(receipt).items())))
    assert encoding.to_line(backwards) == encoding.to_line(receipt)


def test_short_lived_policies_are_not_confused():
    for number in range(300):
        store(policy={"processes": number})
    assert [run.policy["processes"] for run in reader.runs()] == list(range(300))[::-1]


def test_an_odd_detail_does_not_cost_the_receipt():
    receipt = store(events=[Event(1.0, "tool", "send", True, 1, {"input": b"x"})])
    assert reader.find(receipt.id).events[0]["input"] == "b'x'"


def test_the_fallback_encoder_writes_the_same(monkeypatch):
    receipt = sample(**EVENTFUL)
    expected = encoding.to_line(receipt)
    monkeypatch.setitem(sys.modules, "_json", None)
    monkeypatch.setattr(encoding, "_pieces", encoding._make_encoder())
    assert encoding.to_line(receipt) == expected


def test_a_run_stays_within_the_import_budget():
    code = """
import sys
from jail.audit import attachments, schedule, writer
from jail.receipt import *
r = Receipt(1, writer.new_id(), [], "/", 0, 0, {}, {}, [], "jail", None, 0, "exited", Usage(), {},
            Assessment(), [], [], None, None)
writer.begin(r, None), writer.finish(r), schedule.due(), attachments.write_replay(r.id, {})
print(*sys.modules)
"""
    loaded = subprocess.check_output(
        [sys.executable, "-S", "-c", code], cwd=Path(__file__).parents[2], text=True
    ).split()
    assert "jail.audit.writer" in loaded
    assert not {"json", "re", "typing", "enum", "collections", "subprocess"} & set(loaded)


def test_threads_lose_nothing_and_leak_nothing(monkeypatch):
    monkeypatch.setattr(receipt_log, "SEGMENT_SIZE", 20_000)
    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda _: whole_run(), range(800)))
    assert sorted(stored_ids()) == sorted(set(ids))
    assert live.live_runs() == []
    assert len(os.listdir("/proc/self/fd")) == before


def test_processes_lose_nothing(spawn):
    code = """
from jail.audit import receipt_log
receipt_log.SEGMENT_SIZE = 200_000
for number in range(100):
    receipt = unfinished(argv=["x" * 150 * number])
    writer.begin(receipt, None), writer.finish(receipt), print(receipt.id)
"""
    callers = [spawn(code) for _ in range(4)]
    ids = [run_id for caller in callers for run_id in caller.stdout.read().split()]
    assert len(set(ids)) == 400
    assert sorted(stored_ids()) == sorted(ids)


def test_one_run_processes_share_their_files(home, spawn):
    code = """
import os
for _ in range(30):
    if not os.fork():
        receipt = unfinished()
        writer.begin(receipt, None), writer.finish(receipt), os._exit(0)
    os.wait()
"""
    assert spawn(code).wait() == 0
    assert len(set(stored_ids())) == 30
    assert os.listdir(home / "live") == ["0"]
    assert len(os.listdir(home / "receipts")) <= 2  # midnight may pass


def test_a_dead_callers_run_is_listed_once_before_and_after_its_slot_is_reused(home, interrupt):
    interrupt("dead")
    assert stored_ids() == ["dead"]
    assert live.live_runs() == []
    later = whole_run()
    assert stored_ids() == [later, "dead"]
    assert reader.find("dead").reason == "interrupted"
    assert os.listdir(home / "live") == ["0"]


def test_death_between_the_log_and_the_slot_leaves_only_the_final_receipt(spawn):
    code = """
import os
from jail.audit import slots
from tests.audit.samples import store
writer.begin(unfinished(id="late"), None)
slots.clear = lambda _: os._exit(7)
store(id="late")
"""
    assert spawn(code).wait() == 7
    assert [run.reason for run in reader.runs()] == ["exited"]
    assert reader.find("late").reason == "exited"
    whole_run()
    assert [run.reason for run in reader.runs()] == ["exited", "exited"]


def test_a_forked_child_does_not_keep_its_parents_run_alive(spawn):
    code = """
import os
writer.begin(unfinished(id="parent"), None)
if not os.fork():
    print(flush=True)
sys.stdin.read()
"""
    caller = spawn(code)
    caller.stdout.readline()
    assert reader.lookup("parent")[1]
    caller.kill()
    caller.wait()
    assert reader.find("parent").reason == "interrupted"


def test_the_state_folder_may_change(home, tmp_path, monkeypatch):
    first = whole_run()
    writer.begin(unfinished(id="moved"), None)
    monkeypatch.setenv("PYJAIL_HOME", str(tmp_path / "other"))
    store(id="moved")
    second = whole_run()
    assert stored_ids() == [second, "moved"]
    monkeypatch.setenv("PYJAIL_HOME", str(home))
    assert (stored_ids(), live.live_runs()) == ([first], [])


@pytest.mark.parametrize(
    "remove",
    [shutil.rmtree, lambda home: segment(home).unlink(), lambda home: home.rename(f"{home}.old")],
)
def test_files_may_vanish_under_a_live_run(home, remove):
    whole_run()
    writer.begin(unfinished(id="live"), None)
    remove(home)
    store(id="live")
    later = whole_run()
    assert stored_ids() == [later, "live"]


def test_each_day_has_its_own_segment_even_if_the_clock_goes_back(home, monkeypatch):
    ids = []
    for day in (1, 2, 1):
        monkeypatch.setattr(time, "time", lambda day=day: day * 86400.0)
        ids.insert(0, store().id)
    assert sorted(os.listdir(home / "receipts")) == [
        "00000001-19700102.jsonl",
        "00000002-19700103.jsonl",
        "00000003-19700102.jsonl",
    ]
    assert stored_ids() == ids


def test_other_users_can_read_nothing(home):
    mask = os.umask(0)
    try:
        attachments.write_replay(whole_run(), {})
        schedule.due()
    finally:
        os.umask(mask)
    paths = [home, *home.rglob("*")]
    assert len(paths) == 9
    for path in paths:
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path


def test_an_unusable_state_folder_raises_oserror(home):
    home.write_text("a file")
    for step in (lambda: writer.begin(sample(), None), store):
        with pytest.raises(OSError):
            step()
    with pytest.raises(OSError):
        attachments.open_attachment("abc", "stdout")
    assert not slots._held
    assert not schedule.due()


def test_a_full_log_raises_and_the_slot_keeps_the_final_receipt(home, spawn):
    first = store(argv=["x" * 5000])
    code = f"""
import resource
from tests.audit.samples import store
writer.begin(unfinished(id="full"), None)
resource.setrlimit(resource.RLIMIT_FSIZE, ({segment(home).stat().st_size + 100},) * 2)
try:
    store(id="full", returncode=3)
except OSError:
    sys.exit(9)
"""
    assert spawn(code).wait() == 9
    assert reader.find("full").returncode == 3
    later = whole_run()
    assert stored_ids() == [later, "full", first.id]
    assert reader.find("full").returncode == 3
