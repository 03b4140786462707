"""A bare command takes only the run that the user means, and kept work never goes in silence."""

import json
import os
import subprocess

import pytest

import jail
from tests.safety.test_sandbox_work_is_kept import Server
from tests.support import PYJAIL, eventually, jailed, pyjail, with_own_mounts

pytestmark = pytest.mark.usefixtures("state")


@pytest.fixture
def removal(ws):
    """The short id of a run that deleted `f`."""
    (ws / "f").write_text("precious")
    (ws / "sub").mkdir()
    return jailed("rm f").receipt.id[:8]


def in_a_sandbox():
    with jail.Sandbox(name="box") as box:
        box.run(["touch", "g"])


LATER = {
    "no changes": lambda: jailed("true"),
    "no receipt": lambda: jailed("true", keys={"audit": "off"}),
    "no receipt, in a subfolder": lambda: jailed("touch g", keys={"audit": "off"}, cwd="sub"),
    "discarded changes": lambda: jailed("touch g", keys={"changes": "discard"}),
    "a subfolder": lambda: jailed("touch g", cwd="sub"),
    "a sandbox": in_a_sandbox,
    "no such program": lambda: pyjail("exec", "--", "no-such-program"),
}


@pytest.mark.parametrize("later", LATER)
def test_a_bare_apply_never_reaches_back_past_a_later_run(ws, removal, later):
    LATER[later]()
    done = pyjail("apply")
    assert done.returncode == 125 and removal in done.stderr and "`pyjail apply " in done.stderr
    assert (ws / "f").exists()
    assert pyjail("apply", removal).returncode == 0
    assert not (ws / "f").exists()


def test_replays_and_runs_elsewhere_do_not_count(ws, outside, removal):
    pyjail("replay")
    jailed("touch g", cwd=outside)
    jailed("true", keys={"audit": "off"}, cwd=outside)
    assert json.loads(pyjail("diff", "--json").stdout)["run"].startswith(removal)
    assert json.loads(pyjail("apply", "--json").stdout)["notes"] == []
    assert not (ws / "f").exists()


def test_a_run_that_started_below_the_top_of_its_workspace(ws):
    (ws / "sub").mkdir()
    run = jailed("touch g", keys={"workspace": str(ws)}, cwd=ws / "sub").receipt.id
    for folder in (ws, ws / "sub"):
        assert json.loads(pyjail("diff", "--json", cwd=folder).stdout)["run"] == run


def test_runs_at_the_same_time_must_be_named(ws, removal):
    command = [*PYJAIL, "exec", "--", "sh", "-c", "touch slow; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        eventually(lambda: "slow" in pyjail("ps").stdout)
        assert "still running" in pyjail("apply").stderr
        jailed("touch quick")
    assert "at the same time" in pyjail("apply").stderr
    assert sorted(os.listdir(ws)) == ["f", "sub"]


@pytest.mark.parametrize(
    ("keys", "rest"),
    [
        ({"max_output": "1K"}, "yes"),
        ({"disk": "4M"}, "head -c 8M /dev/zero > big; true"),
        ({}, "kill -KILL $$"),
        ({}, "sh -c 'kill -TERM $$'; exit $?"),
    ],
)
def test_a_run_that_was_cut_short_is_applied_only_by_its_id(ws, keys, rest):
    run = jailed(f"echo half > out; {rest}", keys=keys).receipt.id[:8]
    done = pyjail("apply")
    assert done.returncode == 125 and f"`pyjail apply {run}`" in done.stderr
    assert os.listdir(ws) == []
    assert "+half" in pyjail("diff").stdout
    assert "half-written" in pyjail("apply", run).stderr
    assert (ws / "out").read_text() == "half\n"


def test_discard(ws, removal):
    last = jailed("touch g").receipt.id
    told = json.loads(pyjail("discard", "--json").stdout)
    assert (told["run"], told["discarded"]) == (last, [{"path": "g", "kind": "added"}])
    for command in (["apply", last], ["discard", last], ["apply"], ["discard"]):
        assert pyjail(*command).returncode == 125
    assert pyjail("show", last).returncode == 0
    assert f"discarded 1 change from run {removal}" in pyjail("discard", removal).stderr
    assert sorted(os.listdir(ws)) == ["f", "sub"]


def test_changes_that_outlive_their_receipt_can_be_named(ws, removal):
    pyjail("gc", "--older-than", "0", "--changes-older-than", "1d")
    assert removal in pyjail("apply").stderr and (ws / "f").exists()
    assert pyjail("apply", removal).returncode == 0 and not (ws / "f").exists()


def test_gc_names_the_unapplied_work_that_it_drops(ws, removal):
    taken = jailed("touch g")
    taken.changes.apply()
    said = pyjail("gc", "--changes-older-than", "0").stderr
    assert f"dropped the unapplied changes of run {removal} in {ws}" in said
    assert taken.receipt.id[:8] not in said


def test_eviction_takes_applied_work_first_then_the_largest_and_says_so(ws, state, removal):
    applied, large, medium = (jailed(f"touch {name}") for name in "abc")
    applied.changes.apply()
    jailed("touch newest")

    def sweep_with(*sizes):
        for done, megabytes in sizes:  # holes stand in for gigabytes of changes
            for path in state.rglob(f"{done.receipt.id}.pack"):
                written = path.stat().st_mtime_ns
                os.truncate(path, megabytes << 20)
                os.utime(path, ns=(written, written))
        return pyjail("gc")

    done = sweep_with((applied, 700), (large, 1000), (medium, 700))
    assert "removed 1 kept change set" in done.stdout and done.stderr == ""
    done = sweep_with((large, 1500))
    assert "removed 1 kept change set" in done.stdout and large.receipt.id[:8] in done.stderr
    assert pyjail("apply", removal).returncode == 0


def test_changes_that_a_full_state_folder_cannot_take_are_not_lost_in_silence(ws, outside):
    done = with_own_mounts(
        f"mount -t tmpfs -o size=1m,mode=700 none {outside}; export PYJAIL_HOME={outside};"
        " $J --quiet -- sh -c 'seq 500000 > big'"
    )
    assert "could not be stored" in done.stderr and "No space left" in done.stderr


def test_discarding_a_sandboxs_work_can_be_undone(ws):
    in_a_sandbox()
    told = json.loads(pyjail("discard", "--sandbox", "box", "--json").stdout)
    assert told["discarded"] == [{"path": "g", "kind": "added"}]
    assert json.loads(pyjail("diff", "--sandbox", "box", "--json").stdout)["changes"] == []
    assert pyjail("sandbox", "rollback", "box", told["snapshot"]).returncode == 0
    assert pyjail("apply", "--sandbox", "box").returncode == 0 and os.listdir(ws) == ["g"]


def test_an_mcp_session_whose_last_call_was_killed_is_not_applied_unasked(ws):
    server = Server()
    server.tool("run_shell", command="echo half > out; kill -KILL $$")
    server.end()
    assert "half-written" in pyjail("apply").stderr and os.listdir(ws) == []
    assert "discarded 1 change" in pyjail("discard").stderr
    assert pyjail("diff").returncode == 125
