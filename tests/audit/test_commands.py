import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from jail import errors
from jail.audit import attachments, writer
from jail.cli import records
from jail.receipt import Assessment, Change, Event, Reason
from tests.audit.samples import EVENTFUL, append, store, unfinished

HOSTILE = "\x1b[2J\r\n\x9b\u202e\udcff"


def invoke(name, *args):
    return CliRunner().invoke(getattr(records, name), args, catch_exceptions=False, color=True)


def listed(*args):
    return [json.loads(line)["id"] for line in invoke("log", "--json", *args).stdout.splitlines()]


def test_log_lists_the_newest_first():
    store(id="a" * 16, duration=0.002, **EVENTFUL)
    store(id="b" * 16, argv=["sh", "-c", "kill $$"], reason="signaled", returncode=-15)
    heading, killed, done = invoke("log").stdout.splitlines()
    assert heading.split() == ["RUN", "STARTED", "TOOK", "RESULT", "CHANGES", "COMMAND"]
    assert killed.startswith("bbbbbbbb  ")
    assert killed.endswith("SIGTERM            -  sh -c 'kill $$'")
    assert done.split()[3:] == ["2ms", "exit", "0", "2", "python", "script.py"]


def test_log_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(id="a", started=86400.0 * 365, cwd=os.getcwd(), sandbox="box")
    store(id="b", labels={"k": "v=w"}, reason="timeout", changes=[Change("f", "added")])
    assert listed() == ["b", "a"]
    for args in ("-n 1", "--since 1h", "--since 2000-01-01", "--label k=v=w", "--failed"):
        assert listed(*args.split()) == ["b"]
    assert listed("--reason", "timeout") == listed("--changed") == ["b"]
    assert listed("--here") == listed("--cwd", ".") == listed("--sandbox", "box") == ["a"]
    for _ in range(20):
        store()
    assert (len(listed()), len(listed("--all"))) == (20, 22)


@pytest.mark.parametrize(
    "line",
    [
        "log --since soon",
        "log --since 0001-01-01",
        "log --label k",
        "log -n -1",
        "log -n 99999999999999999999",
        "log --reason x",
        "log --here --cwd /",
        "show --json --stdout",
        "kill",
    ],
)
def test_misuse_is_a_usage_error(line):
    assert invoke(*line.split()).exit_code == 2


def test_an_empty_store_is_explained():
    assert "no run is recorded" in invoke("log").output
    assert "no run matches" in invoke("log", "--failed").output
    assert "no run is live" in invoke("ps").output
    assert json.loads(invoke("ps", "--json").stdout) == listed() == []
    with pytest.raises(errors.JailError, match="no run is recorded"):
        invoke("show")


@pytest.mark.parametrize("line", ["log", "show", "show abc", "ps", "kill abc"])
def test_an_unreadable_store_is_one_line(home, line):
    home.write_text("a file")
    with pytest.raises(errors.UnavailableError, match=r"cannot read .*PYJAIL_HOME$"):
        invoke(*line.split())


def test_log_warns_once_of_damage(home):
    store()
    append(home, b"junk\nmore junk\n")
    assert invoke("log").output.count("damaged") == 1


def test_show():
    receipt = store(**EVENTFUL, started=1800000000.0)
    assert json.loads(invoke("show", receipt.id[:4], "--json").stdout) == receipt.to_dict()
    shown = invoke("show").stdout
    for part in (
        "result    exit 0",
        "250ms of CPU, 3M of memory, 2 requests, 2K uploaded, 0.5 spent",
        "memory by cgroup2",
        "+25 opens a connection (line 3)",
        "deleted  old\\xff.txt",
        "+0.500s  http     denied   api.example.com (3 times)  method=POST",
    ):
        assert part in shown


def test_show_cuts_long_lists_unless_asked():
    store(changes=[Change(f"file{n}", "added") for n in range(25)], argv=["x" * (1 << 20)])
    brief, whole = invoke("show").stdout, invoke("show", "--all").stdout
    assert "and 5 more" in brief
    assert len(brief) < 5000 and len(invoke("log").stdout) < 500
    assert "file24" in whole and "network = none" in whole and "target=/srv/app" in whole


def test_nothing_printed_can_drive_a_terminal():
    fields = dict.fromkeys(["cwd", "runner", "runtime", "sandbox", "snapshot"], HOSTILE) | {
        "id": "abc",
        "argv": [HOSTILE],
        "mounts": [{HOSTILE: HOSTILE}],
        "changes": [Change(HOSTILE, HOSTILE)],
        "events": [Event(1.0, HOSTILE, HOSTILE, True, 1, {HOSTILE: [HOSTILE]})],
        "risk": Assessment(1, (Reason(HOSTILE, 1, HOSTILE, HOSTILE),)),
        **{name: {HOSTILE: HOSTILE} for name in ("labels", "policy", "enforced")},
    }
    writer.begin(unfinished(**fields), None)
    outputs = [invoke("ps").stdout, invoke("ps", "--json").stdout]
    store(**fields, reason=HOSTILE)
    for line in ("log", "log --json", "show --all", "show --json"):
        outputs.append(invoke(*line.split()).stdout)
    for output in outputs:
        assert "[2J" in output
        assert output.replace("\n", "").isprintable()


def test_a_stream_is_exact_in_a_pipe_and_escaped_on_a_terminal():
    data = "é\tb\x1b[2J\n".encode() + b"\xff"
    with attachments.open_attachment(store(id="abc").id, "stdout") as file:
        file.write(data)
    assert invoke("show", "--stdout").stdout_bytes == data
    assert "pyjail show abc --stdout" in invoke("show").stdout
    with pytest.raises(errors.JailError, match="--audit full"):
        invoke("show", "--stdin")

    screen, terminal = pty.openpty()
    code = "from jail.cli.records import show; show(['--stdout'])"
    subprocess.check_call(
        [sys.executable, "-X", "utf8", "-c", code], stdout=terminal, cwd=Path(__file__).parents[2]
    )
    shown = b""
    while not shown.endswith(b"ff"):
        shown += os.read(screen, 1000)
    os.close(screen), os.close(terminal)
    assert shown.decode() == "é\tb\\x1b[2J\r\n\\xff"


def test_log_follows(spawn):
    store(id="a"), store(id="b"), store(id="c")
    follower = spawn("from jail.cli.records import log; log(['-f', '--json', '-n', '2'])")

    def next_id():
        return json.loads(follower.stdout.readline())["id"]

    assert [next_id(), next_id()] == ["b", "c"]
    store(id="d")
    assert next_id() == "d"


def test_ps_show_and_kill_a_live_run(sleeper):
    writer.begin(unfinished(id="abc"), sleeper.pid)
    assert invoke("ps").stdout.splitlines()[1].split()[:2] == ["abc", str(sleeper.pid)]
    assert json.loads(invoke("ps", "--json").stdout)[0]["pid"] == sleeper.pid
    assert "result    running" in invoke("show", "abc").stdout
    assert "killed run abc" in invoke("kill", "ab").output
    assert sleeper.poll() == -9
    store(id="abc")


@pytest.mark.parametrize("name", ["log", "show", "ps", "kill"])
def test_help_has_examples(name):
    assert f"    pyjail {name}" in invoke(name, "--help").stdout
