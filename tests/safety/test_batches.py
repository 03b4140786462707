"""A batch's jobs cannot read each other's answers, results match the jobs, and no job is left."""

import json
import os
import signal
import subprocess

import pytest

from tests.batch.batches import batch, lines, rows_in, running, send
from tests.batch.test_batch_cluster import cluster  # noqa: F401
from tests.support import PYJAIL, eventually, pyjail, sleepers, unique_seconds

pytestmark = pytest.mark.usefixtures("ws")


def write_snooping_jobs(folder):
    (folder / "control").write_text("visible\n")
    look = f"cat {folder}/* 2> /dev/null"
    jobs = [
        {"id": "first", "shell": "echo canary"},
        {"id": "shell", "shell": look},
        {"id": "own policy", "shell": look, "policy": {"timeout": 60, "hide": ["*.pem"]}},
        {"id": "python", "python": f"import os; os.system({look!r})", "files": {"own": ""}},
    ]
    (folder / "jobs").write_text(lines(jobs))


def assert_nothing_seen(results):
    seen = [row["stdout"] for row in rows_in(results.read_text())]
    assert seen == ["canary\n", *["visible\n"] * 3]


@pytest.mark.parametrize("way", ["named", "redirected", "symlinks", "hard links", "read", "copy"])
def test_a_job_reads_neither_the_input_nor_the_output(ws, outside, way):
    folder = outside if way == "read" else ws
    write_snooping_jobs(folder)
    jobs, results = folder / "jobs", folder / "results"
    flags = {"read": ["--read", outside], "copy": ["--workspace-mode", "copy"]}.get(way, [])
    if way.endswith("links"):
        results.touch()
        for name in ("jobs", "results"):
            (os.symlink if way == "symlinks" else os.link)(ws / name, outside / name)
        jobs, results = outside / "jobs", outside / "results"
    if way == "redirected":
        with open(jobs) as source, open(results, "w") as sink:
            subprocess.run([*PYJAIL, "batch", "-", "-j1"], stdin=source, stdout=sink, check=True)
    else:
        assert pyjail("batch", jobs, "-j1", "-o", results, *flags).returncode == 0
    assert_nothing_seen(results)


def test_nor_does_a_job_on_a_cluster(cluster, ws):  # noqa: F811
    cluster.add_worker()
    write_snooping_jobs(ws)
    done = pyjail("batch", "jobs", "-j1", "-o", "results", "--scheduler", cluster.scheduler_address)
    assert done.returncode == 0, done.stderr
    assert_nothing_seen(ws / "results")


def test_jobs_end_when_the_client_of_a_cluster_is_killed(cluster):  # noqa: F811
    cluster.add_worker()
    seconds = unique_seconds()
    with running("-", "--scheduler", cluster.scheduler_address) as process:
        send(process, *({"id": n, "argv": ["sleep", seconds]} for n in range(3)))
        eventually(lambda: sleepers(seconds))
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not sleepers(seconds))
    done = batch([{"id": 1, "shell": "echo next"}], "--scheduler", cluster.scheduler_address)
    assert (done.rows[0]["stdout"], sleepers(seconds)) == ("next\n", [])


def resume(results, jobs):
    """Each id's output and run, from a file that must have one row for each."""
    batch(jobs, "-o", results)
    rows = rows_in(results.read_text())
    assert sorted(row["id"] for row in rows) == sorted(job["id"] for job in jobs)
    return {row["id"]: (row["stdout"], (row["receipt"] or {}).get("id")) for row in rows}


def test_a_changed_job_runs_again_and_replaces_its_row(tmp_path):
    def jobs(word):
        return [
            {"id": "same", "shell": "echo same"},
            {"id": "shell", "shell": f"printf {word}"},
            {"id": "stdin", "argv": ["cat"], "stdin": word},
            {"id": "files", "argv": ["cat", "f"], "files": {"f": word}},
            {"id": "policy", "argv": ["true"], "policy": {"timeout": 60 + len(word)}},
        ]

    old = resume(results := tmp_path / "results", jobs("old"))
    before = results.read_text()
    new = resume(results, jobs("mended"))
    assert [name for name in old if old[name] == new[name]] == ["same"]
    assert {new[name][0] for name in ("shell", "stdin", "files")} == {"mended"}

    results.write_text(before + results.read_text().partition("\n")[2])  # as a kill leaves it
    respelled = [dict(reversed(job.items())) | {"python": None} for job in jobs("mended")[1:]]
    batch(respelled, "-o", results)
    rows = [row for row in rows_in(results.read_text()) if row["id"] != "same"]
    assert sorted(row["receipt"]["id"] for row in rows) == sorted(
        new[job["id"]][1] for job in respelled
    )


def test_a_job_that_is_now_invalid_keeps_no_result(tmp_path):
    resume(results := tmp_path / "results", [{"id": 1, "shell": "echo old"}])
    assert resume(results, [{"id": 1, "shell": 5}]) == {1: ("", None)}


def test_rows_without_a_digest_resume_by_their_command(tmp_path):
    jobs = [
        {"id": 1, "shell": "echo a"},
        {"id": 2, "python": "print(2)"},
        {"id": 3, "argv": ["sh", "-c", "cat"], "stdin": "c"},
        {"id": 4, "argv": ["echo", "old"]},
    ]
    old = resume(results := tmp_path / "results", jobs)
    rows = [{k: v for k, v in r.items() if k != "digest"} for r in rows_in(results.read_text())]
    results.write_text("".join(json.dumps(row) + "\n" for row in rows))
    new = resume(results, [*jobs[:3], {"id": 4, "argv": ["echo", "new"]}])
    assert (new.pop(4)[0], old.pop(4)[0], new) == ("new\n", "old\n", old)


def test_a_worker_preloads_nothing_from_the_workspace(cluster, ws, outside, monkeypatch):  # noqa: F811
    for name in ("planted", "tree_sitter"):
        (ws / f"{name}.py").write_text(f"open('{outside}/{name}', 'w')")
    monkeypatch.setenv("PYTHONPATH", str(ws))
    cluster.add_worker()
    flags = "--scheduler", cluster.scheduler_address
    jobs = [{"id": 1, "shell": "echo a | cat"}]
    assert batch(jobs, *flags).rows[0]["stdout"] == "a\n"
    done = batch(jobs, *flags, "--preload", "planted")
    assert (done.returncode, "planted" in done.stderr) == (125, True), done.stderr
    assert list(outside.iterdir()) == []
