import os
import time

import pytest

from jail.audit import attachments, expiry, reader, receipt_log, schedule, writer
from tests.audit.samples import segment, store, stored_ids, unfinished

DAY = 86400


@pytest.fixture(autouse=True)
def one_run_a_segment(monkeypatch):
    monkeypatch.setattr(receipt_log, "SEGMENT_SIZE", 1)


def age(path, days):
    for part in (path, *(path.iterdir() if path.is_dir() else ())):
        os.utime(part, (time.time() - days * DAY,) * 2)


def attach(run_id, size):
    with attachments.open_attachment(run_id, "stdout") as file:
        file.write(b"x" * size)


def test_old_records_go(home, interrupt):
    for run_id, days in (("old", 31), ("recent", 29)):
        store(id=run_id), attach(run_id, 10)
        age(segment(home), days), age(home / "attachments" / run_id, days)
    interrupt("dead")
    assert expiry.expire(None, None) == expiry.Expired(0, 0, 0)
    gone = expiry.expire()
    assert (gone.receipts, gone.attachments, gone.size > 0) == (1, 1, True)
    assert stored_ids() == ["dead", "recent"]
    assert os.listdir(home / "attachments") == ["recent"]
    age(home / "live/0", 31)
    assert expiry.expire().receipts == 1
    assert stored_ids() == ["recent"]


def test_the_oldest_go_until_the_rest_fit():
    ids = [store(argv=["x" * 100_000]).id for _ in range(6)]
    assert expiry.expire(max_bytes=350_000).receipts == 3
    assert stored_ids() == ids[:2:-1]


def test_a_flood_of_output_does_not_evict_receipts():
    ids = [store().id for _ in range(3)]
    attach(ids[-1], 2_000_000)
    assert expiry.expire(max_bytes=1_000_000).attachments == 1
    assert stored_ids() == ids[::-1]


def test_expiring_everything_spares_live_runs_and_other_files(home):
    writer.begin(unfinished(id="live"), None)
    writer.begin(unfinished(id="done", argv=["private"]), None)
    store(id="done", argv=["private"]), attach("live", 10), attach("done", 10)
    (home / "receipts/notes.txt").write_text("mine")
    expiry.expire(0, 0)
    assert stored_ids() == []
    assert not any(b"private" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert os.listdir(home / "attachments") == ["live"]
    assert os.listdir(home / "receipts") == ["notes.txt"]
    assert reader.lookup("live")[1]
    store(id="live")
    assert stored_ids() == ["live"]


def test_without_a_store_nothing_is_due_or_made(home):
    assert not schedule.due()
    assert expiry.expire() == expiry.Expired(0, 0, 0)
    assert not home.exists()


@pytest.mark.parametrize("days", [1.01, -2])
def test_a_sweep_is_due_after_a_day(monkeypatch, days):
    store()
    assert not schedule.due()
    later = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert schedule.due()
    expiry.expire()
    assert not schedule.due()


@pytest.mark.parametrize(
    "write", [lambda: attach("abc", 1 << 20), lambda: (store(argv=["x" * (1 << 20)]), store())]
)
def test_a_sweep_is_due_after_much_was_written(write):
    store()
    schedule.note_written(63 << 20)
    assert not schedule.due()
    write()
    assert schedule.due()
    expiry.expire()
    assert not schedule.due()


def test_a_damaged_schedule_is_mended_by_a_sweep(home):
    store()
    (home / "swept").write_bytes(b"\0\0")
    assert schedule.due()
    expiry.expire()
    assert not schedule.due()
