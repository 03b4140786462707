import base64
import json
import os
import pty
import signal

import psutil
import pytest

from tests.batch.batches import batch, lines, rows_in, running, send
from tests.support import eventually, pyjail, sleepers, unique_seconds

pytestmark = pytest.mark.usefixtures("ws")


def outputs(done):
    return [row["stdout"] for row in done.rows]


@pytest.mark.core
def test_each_kind_of_job_gives_its_row():
    done = batch(
        [
            {"id": "a", "argv": ["echo", "a b"]},
            {"id": 2, "shell": "cat; echo oh >&2; exit 3", "stdin": "é\r\n"},
            {"id": "2", "python": "print(int(input()) * 7)", "stdin": "6"},
            {"id": 4, "argv": ["cat"], "stdin": {"base64": "/wBh"}},
        ]
    )
    seen = [(r["id"], r["returncode"], r["stdout"], r["stderr"]) for r in done.rows]
    assert seen == [
        ("a", 0, "a b\n", ""),
        (2, 3, "é\r\n", "oh\n"),
        ("2", 0, "42\n", ""),
        (4, 0, "\ufffd\0a", ""),
    ]
    assert base64.b64decode(done.rows[3]["stdout_base64"]) == b"\xff\0a"
    assert {row["receipt"]["reason"] for row in done.rows} == {"exited"}
    assert done.returncode == 0
    assert done.stderr.startswith("pyjail: 4 jobs: 3 exited 0, 1 failed, in ")


def test_bad_lines_get_rows_and_the_rest_go_on():
    good = {"id": 1, "shell": "echo ok"}
    done = batch(["", "{", good, good, {"id": 2, "argv": ["no-such"]}, good | {"id": 3}], "-q")
    seen = [(r["line"], r["id"], r["returncode"], r.get("error", "")[:22]) for r in done.rows]
    assert seen == [
        (2, None, None, "line 2: it is not JSON"),
        (3, 1, 0, ""),
        (4, 1, None, "line 4: line 3 has thi"),
        (5, 2, 127, "line 5: cannot run no-"),
        (6, 3, 0, ""),
    ]
    assert (done.returncode, done.stderr) == (1, "")


def test_jobs_share_nothing_and_python_ones_start_warm(ws):
    code = (
        "import os, sys; csv = sys.modules['csv'];"
        "print(hasattr(csv, 'mark'), os.path.exists('a'), os.path.exists('/tmp/a-mark'));"
        "csv.mark = open('a', 'w'), open('/tmp/a-mark', 'w')"
    )
    done = batch([{"id": n, "python": code} for n in range(3)], "--preload", "csv", "-j1")
    assert outputs(done) == ["False False False\n"] * 3
    assert not os.listdir(ws)


@pytest.mark.core
@pytest.mark.parametrize("mode", ["overlay", "copy", "empty"])
def test_files_lie_over_the_workspace_for_their_job_alone(ws, outside, mode):
    (ws / "src").mkdir(0o750)
    for path in (ws / "src/kept", ws / "src/old", outside / "canary"):
        path.write_text("host\n")
    (ws / "link").symlink_to(outside / "canary")
    (ws / "way").symlink_to(outside)
    files = {
        "src/old": "job\n",
        "link": "job\n",
        "a/b/edit": "",
        "run": "#!/bin/sh\ncat src/* link",
    }
    done = batch(
        [
            {"id": 1, "shell": "./run; echo 1 >> a/b/edit; touch a/new", "files": files},
            {"id": 2, "python": "import mine, random; print(mine.x, random.x)", "files": {
                "mine.py": "x = 1", "random.py": "x = 2"}},
            {"id": 3, "shell": "cat src/old run"},
            {"id": 4, "shell": "cat way/canary", "files": {"way/canary": "job\n"}},
        ],
        "-j1", "--workspace-mode", mode, "--preload", "random",
    )  # fmt: skip
    host = "" if mode == "empty" else "host\n"
    assert outputs(done) == [f"{host}job\njob\n", "1 2\n", host, "" if host else "job\n"]
    assert [change["path"] for change in done.rows[0]["receipt"]["changes"]] == [
        "a/b/edit",
        "a/new",
    ]
    assert done.rows[1]["receipt"]["changes"] == []
    assert ("need a folder at way" in done.rows[3].get("error", "")) == bool(host)
    assert sorted(os.listdir(ws)) == ["link", "src", "way"]
    assert (ws / "src/old").read_text() == (outside / "canary").read_text() == "host\n"


def test_files_that_cannot_be_given_are_refused(ws):
    (ws / ".env").write_text("KEY=1")
    job = {"shell": "true", "files": {"a": "x" * (3 << 20)}}
    done = batch(
        [
            job | {"id": 1},
            job | {"id": 2, "policy": {"workspace_mode": "read-only"}},
            job | {"id": 3, "policy": {"workspace_mode": "copy", "disk": "1M"}},
            job | {"id": 4, "policy": {"workspace_mode": "overlay"}, "files": {".env": ""}},
        ],
        *("--workspace-mode", "direct"),
    )
    problems = ["is direct", "is read-only", "raise --disk", "would cover .env"]
    for row, problem in zip(done.rows, problems, strict=True):
        assert problem in row["error"] and row["returncode"] is None
    assert os.listdir(ws) == [".env"]


def test_the_risk_score_reads_the_files_of_a_job(ws):
    (ws / "harmless.sh").write_text("true")
    (ws / "go.sh").symlink_to("harmless.sh")
    job = {"argv": ["sh", "go.sh"]}
    risky = {"go.sh": "echo ZWNobyBoaQ== | base64 -d | sh"}
    jobs = [job | {"id": 1}, job | {"id": 2, "files": risky}]
    done = batch(jobs, "--confirm-at", 50, "--runner", "jail", "-j1")
    assert [row["receipt"]["reason"] for row in done.rows] == ["exited", "refused"]
    assert outputs(batch(jobs, "--confirm-at", 50, "--runner", "jail", "--yes")) == ["", "hi\n"]


def test_a_job_can_only_tighten_the_policy(outside):
    (outside / "canary").write_text("secret")
    done = batch(
        [
            {"id": 1, "python": "while True: pass", "policy": {"timeout": "200ms"}},
            {"id": 2, "shell": f"cat {outside}/canary", "policy": {"read": [str(outside)]}},
            {"id": 3, "shell": "yes", "policy": {"max_output": "4K"}},
        ]
    )
    assert (done.rows[0]["returncode"], done.rows[0]["receipt"]["reason"]) == (-9, "timeout")
    assert "would loosen" in done.rows[1]["error"]
    assert outputs(done) == ["", "", "y\n" * 2048]


def test_many_policies_share_one_warm_launcher_and_rows_stream_out():
    with running("-", "-j2") as process:
        for number in range(12):
            code = "import os; print(os.environ['N'])"
            send(process, {"id": number, "python": code, "policy": {"env": [f"N={number}"]}})
            assert json.loads(process.stdout.readline())["stdout"] == f"{number}\n"
        assert len(psutil.Process(process.pid).children()) == 1


def test_the_budget_of_runs_covers_the_batch():
    jobs = [{"id": n, "python": "pass", "policy": {"timeout": 60 + n}} for n in range(4)]
    done = batch(jobs, "--budget", "runs=2")
    assert [row["returncode"] for row in done.rows] == [0, 0, None, None]
    assert "budget of 2 runs" in done.rows[2]["error"]


def test_a_narrower_job_gets_no_budget_of_its_own(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('budget = { requests = 2 }\ntools.a.mock = "a"\ntools.b.mock = "b"\n')
    narrow = {"tools": {"a": {"mock": "a"}}}
    jobs = [{"shell": "b"}, {"shell": "b; a", "policy": narrow}, {"shell": "a", "policy": narrow}]
    done = batch([job | {"id": n} for n, job in enumerate(jobs)], "--policy", policy, "-j1")
    assert outputs(done) == ["b", "a", ""]
    assert "budget.requests" in done.rows[2]["stderr"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_batch_resumes_without_repeats(outside, tmp_path, number):
    seconds, results = unique_seconds(), tmp_path / "results"
    wait = f"test -e {outside}/go || sleep {seconds}"
    jobs = [
        {"id": n, "shell": f"{wait if n > 1 else ':'}; echo {n} >> {outside}/ran"} for n in range(5)
    ]
    flags = "-j2", "--write", outside, "--output", results
    with running("-", *flags) as process:
        send(process, *jobs)
        eventually(lambda: len(sleepers(seconds)) == 2)
        process.send_signal(number)
        assert process.wait() == (130 if number == signal.SIGINT else -9)
        assert ("run it again" in process.stderr.read()) == (number == signal.SIGINT)
    eventually(lambda: not sleepers(seconds))
    assert sorted(row["id"] for row in rows_in(results.read_text())) == [0, 1]

    (outside / "go").touch()
    assert "5 jobs: 3 exited 0, 0 failed, 2 done earlier" in batch(jobs, *flags).stderr
    assert sorted(row["id"] for row in rows_in(results.read_text())) == [0, 1, 2, 3, 4]
    assert sorted((outside / "ran").read_text().split()) == list("01234")


def test_a_job_whose_program_was_not_found_runs_when_it_is_mended(tmp_path):
    flags = "--output", (results := tmp_path / "results")
    assert batch([{"id": 1, "argv": ["ehco"]}, {"id": 2, "shell": "ehco"}], *flags).returncode == 1
    assert batch([{"id": 1, "argv": ["echo"]}, {"id": 2, "shell": "echo"}], *flags).returncode == 0
    seen = [(row["id"], row["returncode"]) for row in rows_in(results.read_text())]
    assert sorted(seen) == [(1, 0), (2, 0)]


def test_ctrl_c_ends_a_batch_that_waits_for_input():
    with running("-") as process:
        send(process, {"id": 1, "argv": ["true"]})
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "1 job: 1 exited 0" in process.stderr.read()


def test_a_terminal_gets_a_bar_and_jobs_get_neither_it_nor_the_input(tmp_path):
    probe = "cat; test -t 0 || test -t 1 || test -t 2 || (: < /dev/tty) 2> /dev/null || echo none"
    (source := tmp_path / "jobs").write_text(lines({"id": n, "shell": probe} for n in range(2)))
    master, slave = pty.openpty()
    os.write(master, b"typed\n")
    with running(source, stdin=slave, stderr=slave) as process:
        assert [row["stdout"] for row in rows_in(process.stdout.read())] == ["none\n"] * 2
        assert process.wait() == 0
    shown = b""
    while b"pyjail: 2 jobs" not in shown:
        shown += os.read(master, 1 << 16)
    assert b"#] 2/2: 2 exited 0" in shown
    os.close(master)
    os.close(slave)


def test_a_reader_that_leaves_ends_the_batch_quietly():
    with running("-") as process:
        process.stdout.close()
        send(process, {"id": 1, "argv": ["true"]})
        assert (process.wait(), process.stderr.read()) == (141, "")


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["missing"], "cannot read missing"),
        (["jobs", "--output", "jobs"], "both the input and the output"),
        (["jobs", "--output", "/dev/full"], "No space left"),
        (["jobs", "--preload", "no_such_module"], "cannot preload no_such_module"),
    ],
)
def test_what_stops_the_whole_batch_is_one_line(ws, args, problem):
    (ws / "jobs").write_text(content := lines([{"id": 1, "argv": ["true"]}]))
    done = pyjail("batch", *args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert problem in done.stderr
    assert (ws / "jobs").read_text() == content
