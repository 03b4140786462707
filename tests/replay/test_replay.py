import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest

import jail
from tests.support import jailed
from tests.workspace.trees import picture, sh

FULL = {"audit": "full"}
NOISE = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def replay(cli):
    def run(*args, differs=()):
        result = json.loads(cli("replay", "--json", *args, status=1 if differs else 0))
        assert [difference["what"] for difference in result["differences"]] == list(differs)
        return "\n".join(result["caveats"])

    return run


@pytest.mark.core
def test_a_steady_run_replays_the_same_and_leaves_only_a_receipt(seeded, cli, replay):
    run = jailed("tee out; echo e >&2; exit 3", keys=FULL, input="fed").receipt.id
    assert replay() == ""
    assert json.loads(cli("show", "--json"))["labels"] == {"replay_of": run}
    assert json.loads(cli("diff", "--json"))["run"] == run
    assert f"replayed {run[:8]}" in cli("replay")


def test_what_came_out_differently(seeded, cli, replay):
    jailed(f"{NOISE} > noise; printf '\\033'; cat src/main.py && cp src/main.py copy", keys=FULL)
    sh(seeded, "rm src/main.py")
    caveats = replay(differs=["result", "stdout", "stderr", "changes", "contents"])
    assert "the workspace has changed since it started: src/" in caveats
    shown = cli("replay", status=1)
    assert "-exit 0\n  +exit 1" in shown and "-\\x1bmain" in shown and "-added copy" in shown


@pytest.mark.parametrize("streams", [{"stderr": jail.STDOUT}, {"stderr": jail.DEVNULL}])
def test_merged_and_dropped_streams_are_no_difference(seeded, replay, streams):
    jailed("echo a; echo b >&2", keys=FULL, capture_output=False, stdout=jail.PIPE, **streams)
    assert replay() == ""


@pytest.mark.core
@pytest.mark.parametrize("keys", [{"workspace_mode": "direct"}, {"changes": "apply"}])
def test_it_never_writes_to_the_host(seeded, outside, replay, keys):
    tools = {"send": {"command": ["sh", "-c", f"echo x >> {outside}/sent"]}}
    line = f"echo x >> log; send; echo x >> {outside}/log"
    assert jailed(line, keys=keys | {"write": [outside], "tools": tools}).returncode == 0
    before = picture(seeded), picture(outside)
    assert sorted(before[1]) == ["log", "sent"]
    differs = ["result"] if "workspace_mode" in keys else ["result", "changes", "contents"]
    caveats = replay(differs=differs)
    assert (picture(seeded), picture(outside)) == before
    assert f"could write {outside}, which is read-only" in caveats and "tool send" in caveats
    assert "were not recorded" in caveats


def test_values_that_were_not_stored(seeded, replay, monkeypatch):
    tools = {"ask": {"mock": "canned"}}
    jailed("echo $TOKEN; ask", keys=FULL | {"env": ["TOKEN=fake"], "tools": tools})
    monkeypatch.setenv("TOKEN", "fake")  # the caller's own must not stand in
    assert "values of TOKEN were not stored" in replay(differs=["stdout"])
    assert replay("--env", "TOKEN=fake") == ""


def test_requests_are_sent_again_only_when_online(seeded, replay):
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"localhost:{server.server_port}"
        jailed(["curl", "-s", f"http://{host}/"], keys={"allow_hosts": [host]})
        assert "sent again" in replay("--online")
        assert "only its mocks" in replay(differs=["result", "events"])
        server.shutdown()
    assert seen == ["/", "/"]


@pytest.mark.core
def test_a_sandbox_call_starts_where_it_did_even_while_the_sandbox_is_busy(seeded, replay, cli):
    with jail.Sandbox("task", jail.Policy(audit="full", env=["STEP=1"])) as box:
        line = "echo $STEP >> count; cat count"
        runs = [box.run(line, shell=True, capture_output=True, stdin=jail.DEVNULL) for _ in "abc"]
        noisy = box.run(f"{NOISE} > noise", shell=True)
        assert [change.kind for run in runs for change in run.changes][:2] == ["added", "modified"]
        sh(seeded, "echo host > count")
        assert "starts from" not in replay(runs[1].receipt.id)
        replay(noisy.receipt.id, differs=["contents"])
        assert box.read_file("count") == b"1\n1\n1\n" and box.snapshots() == []
    cli("sandbox", "rm", "--force", "task")
    jail.Sandbox("task").close()
    assert "has been removed" in cli("replay", runs[1].receipt.id, status=125)


def test_without_a_full_audit_it_starts_at_the_snapshot_and_says_so(seeded, replay):
    with jail.Sandbox("task") as box:
        first = box.run("test ! -e a && touch a", shell=True).receipt.id
        made = box.snapshot()
        second = box.run("rm a", shell=True).receipt.id
    assert "first state" in replay(first)
    assert f"starts from snapshot {made.id}" in replay(second)


def test_an_unnamed_sandbox_cannot_be_had_again(seeded, replay):
    with jail.Sandbox() as box:
        box.run(["touch", "a"])
    assert "what earlier calls left there is gone" in replay()


def test_a_call_stored_in_format_1_replays(ws, state, cli, replay):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1", state, dirs_exist_ok=True)
    assert "starts from" not in replay()
    assert "-one\n+two\n" in cli("diff", "--sandbox", "example")


def test_a_calls_own_timeout_is_repeated(seeded, replay):
    with pytest.raises(jail.TimeoutExpired):
        jailed("sleep 600", timeout=0.1)
    replay()


def test_what_cannot_be_replayed(seeded, cli):
    with pytest.raises(jail.RefusedError):
        jailed("true", keys={"refuse_at": 0})
    assert "was refused" in cli("replay", status=125)
    jailed("true", cwd=seeded / "empty")
    (seeded / "empty").rmdir()
    assert "is gone" in cli("replay", status=125)
