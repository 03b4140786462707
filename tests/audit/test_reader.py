import itertools
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from jail import errors
from jail.audit import (
    attachments,
    decoding,
    encoding,
    expiry,
    reader,
    receipt_log,
    schedule,
    writer,
)
from jail.audit.query import Query
from jail.cli import receipt_text
from jail.receipt import Change, Event
from tests.audit.samples import EVENTFUL, append, sample, segment, store, stored_ids, unfinished


def test_reading_an_empty_store_makes_nothing(home):
    assert (stored_ids(), reader.latest()) == ([], None)
    assert not home.exists()


def test_find_takes_a_prefix_and_explains_failure():
    wanted = store(id="ab12")
    store(id="ab34", labels={"id": "ab1"})
    writer.begin(unfinished(id="cd56"), None)
    assert reader.find("AB1") == wanted
    for prefix, message in [
        ("ab", r"several runs .*ab12, ab34"),
        ("ff", "no run's id starts with 'ff'"),
        ("", "not the start of a run's id"),
        ("../\x1b", r"'\.\./\\x1b' is not"),
        ("cd", "still running"),
    ]:
        with pytest.raises(errors.JailError, match=message):
            reader.find(prefix)
    store(id="cd56")


def test_a_prefix_is_ambiguous_across_segments_and_slots(monkeypatch, interrupt):
    monkeypatch.setattr(receipt_log, "SEGMENT_SIZE", 1)
    store(id="aa1"), store(id="aa2"), interrupt("aa3")
    with pytest.raises(errors.JailError, match="aa1, aa2, aa3"):
        reader.find("aa")


def test_an_interrupted_run_takes_its_place_in_time(interrupt):
    store(id="before"), interrupt("dead"), store(id="after")
    assert stored_ids() == ["after", "dead", "before"]
    assert reader.latest(lambda run: run.reason == "interrupted").id == "dead"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (Query(since=1000), "dcb"),
        (Query(reasons=("memory", "refused")), "b"),
        (Query(labels=(("task", "é\udcff"),)), "c"),
        (Query(labels=(("task", "é\udcff"), ("agent", "x"))), ""),
        (Query(sandbox="box"), "c"),
        (Query(cwd="/srv/app"), "dba"),
        (Query(cwd="/"), "dcba"),
        (Query(failed=True), "db"),
        (Query(changed=True), "a"),
        (Query(failed=True, cwd="/srv/app/sub"), "b"),
    ],
)
def test_filters(query, expected):
    mimic = Event(1.0, "tool", "t", True, 1, {"returncode": 0, "reason": "exited"})
    store(id="a", started=5.0, changes=[Change("f", "added")], labels={"reason": "memory"})
    store(id="b", cwd="/srv/app/sub", reason="memory", returncode=-9)
    store(id="c", cwd="/srv/apple", sandbox="box", labels={"task": "é\udcff"})
    store(id="d", returncode=1, events=[mimic])
    assert "".join(run.id for run in reader.runs(query)) == expected


def test_a_write_torn_at_any_byte_loses_no_other_record(home):
    ids = [store().id]
    record = b"\n" + encoding.to_line(sample())
    for length in range(len(record)):
        append(home, record[:length])
        ids.insert(0, store().id)
    warnings = []
    assert [run.id for run in reader.runs(warn=warnings.append)] == ids
    assert "damaged" in warnings[0]


def test_any_damage_gives_a_printable_receipt_or_a_clear_refusal():
    chance = random.Random(5)
    receipt = sample(**EVENTFUL, started=1800000000.0, id="abc")
    odd = [None, True, -1, 10**400, float("nan"), 1e17, "\x1b", [], [1], [[]], {}, {"a": 1}]
    lines = [b'{"format":1,"id":"a","argv":' + b"[" * 100_000]
    for _ in range(1500):
        line = bytearray(encoding.to_line(receipt))
        line[chance.randrange(len(line))] = chance.randrange(256)
        fields = part = receipt.to_dict()
        while True:
            key = chance.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not isinstance(part[key], dict | list) or chance.random() < 0.3:
                break
            part = part[key]
        part[key] = chance.choice(odd)
        lines += [bytes(line), json.dumps(fields, separators=(",", ":")).encode()]
    refused = 0
    for line in lines:
        try:
            read = decoding.from_line(line)
        except decoding.Unreadable:
            refused += 1
        else:
            shown = [receipt_text.log_line(read), *receipt_text.describe(read, whole=True)]
            assert "".join(shown).isprintable()
    assert 0 < refused < len(lines)


def test_newer_formats_are_reported_and_kept(home):
    known = store()
    append(home, b'\n{"format":2,"id":"future","shape":"unknown"}\n')
    (home / "live").mkdir()
    (home / "live/0").write_bytes(b"2 unknown")
    writer.begin(unfinished(id="next"), None)
    store(id="next")
    expiry.expire()
    warnings = []
    assert [run.id for run in reader.runs(warn=warnings.append)] == ["next", known.id]
    assert ["newer than this pyjail" in warning for warning in warnings] == [True, True]
    with pytest.raises(errors.JailError, match="future has format 2, which is newer"):
        reader.find("fut")
    assert (home / "live/0").read_bytes() == b"2 unknown"


def test_a_damaged_slot_is_reused(home):
    (home / "live").mkdir(parents=True)
    (home / "live/0").write_bytes(b"1\xff nonsense")
    assert stored_ids() == []
    writer.begin(unfinished(id="next"), None)
    assert os.listdir(home / "live") == ["0"]
    assert reader.lookup("next")[1]
    store(id="next")


def test_another_users_store_is_not_trusted(monkeypatch):
    receipt = store()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(errors.UnavailableError, match="belongs to another user"):
        reader.find(receipt.id)
    with pytest.raises(PermissionError):
        store()


def test_follow_survives_new_segments_expiry_and_slow_writes(home, monkeypatch, interrupt):
    store(id="old")
    slow = b"\n" + encoding.to_line(sample(id="slow")) + b"\n"
    append(home, slow[:100])
    new = reader.follow(interval=0.001)

    def take(count):
        return [run.id for run in itertools.islice(new, count)]

    append(home, slow[100:])
    assert take(1) == ["slow"]
    name = segment(home).name
    shutil.rmtree(home)
    store(id="a"), store(id="b"), store(id="c")
    assert segment(home).name[:8] == name[:8]
    assert take(3) == ["a", "b", "c"]
    monkeypatch.setattr(receipt_log, "SEGMENT_SIZE", 1)
    interrupt("dead")
    assert take(1) == ["dead"]
    writer.begin(unfinished(id="d"), None)  # moves the dead run to the receipt log
    store(id="d"), store(id="e")
    assert take(2) == ["d", "e"]


def test_attachments_come_back(home):
    with attachments.open_attachment("abc", "stdout") as file:
        file.write(b"\xff\0")
    attachments.write_replay("abc", {"cwd": "/\udcff"})
    with attachments.read_attachment("abc", "stdout") as file:
        assert file.read() == b"\xff\0"
    assert attachments.read_replay("abc") == {"cwd": "/\udcff"}
    assert attachments.read_attachment("abc", "stdin") is None
    assert attachments.read_replay("def") is None
    for content, message in [('{"format":2}', "newer"), ("{", "damaged"), ("[]", "damaged")]:
        (home / "attachments/abc/replay.json").write_text(content)
        with pytest.raises(errors.JailError, match=message):
            attachments.read_replay("abc")


@pytest.mark.parametrize(("run_id", "name"), [("..", "stdin"), ("abc", "../x"), ("", "stdin")])
def test_an_attachment_cannot_leave_its_folder(run_id, name):
    with pytest.raises(ValueError):
        attachments.open_attachment(run_id, name)


def test_a_version_1_store_opens(home, monkeypatch):
    """Never regenerate this fixture: it stands for what users have on their disks."""
    shutil.copytree(Path(__file__).parent / "store_v1", home, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(home):
        os.chmod(folder, 0o700)
    dead, refused, done = reader.runs()
    assert (dead.id, dead.reason, dead.returncode) == ("c3c3c3c3c3c3c3c3", "interrupted", None)
    assert (refused.reason, refused.argv) == ("refused", ["sh", "-c", "echo é\udcff"])
    assert done == sample(id="a1a1a1a1a1a1a1a1", started=1800000000.0, duration=1.5, **EVENTFUL)
    with attachments.read_attachment(done.id, "stdout") as file:
        assert file.read() == b"hello\n"
    assert attachments.read_replay(done.id) == {"example": True}
    monkeypatch.setattr(time, "time", lambda: 1800000100.0)
    assert not schedule.due()
    writer.begin(unfinished(id="next"), None)
    store(id="next")
    assert stored_ids() == ["next", dead.id, refused.id, done.id]
