import fcntl
import json
import os
import select
import signal
import subprocess
import termios

import pytest

import jail
from tests.lifecycle.conftest import RISKY
from tests.support import PATIENCE, PYJAIL, jailed, pyjail

ASKS = ("exec", "--runner", "jail", "--confirm-at", "40")


def decisions(receipt):
    events = receipt["events"]
    return [(e["target"], e["allowed"], e.get("by")) for e in events if e["kind"] == "approval"]


def on_terminal(line, answer, *, typed_ahead=b"", stdin=b""):
    """Returns what the terminal showed up to the question, the output, and the status."""
    master, slave = os.openpty()
    os.write(master, typed_ahead)

    def take_the_terminal():
        fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a suite in the background ignores it

    with subprocess.Popen(
        [*PYJAIL, *ASKS, "--", "sh", "-c", line],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=take_the_terminal,
    ) as process:
        try:
            process.stdin.write(stdin)
            process.stdin.flush()
            shown = b""
            while not shown.endswith(b"[y/N] "):
                assert select.select([master], [], [], PATIENCE)[0], shown
                shown += os.read(master, 4096)
            os.write(master, answer)
            return shown, process.communicate(timeout=PATIENCE)[0], process.returncode
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


@pytest.mark.core
def test_a_yes_on_the_terminal_runs_it_with_its_input_untouched(seeded, cli):
    shown, output, status = on_terminal(f"{RISKY}; cat # \x1b[2K", b"y\n", stdin=b"n\n")
    assert (output, status) == (b"hi\nn\n", 0)
    assert b"base64 -d" in shown and b"\r\n  - " in shown and b"\x1b[2K" not in shown
    assert decisions(json.loads(cli("show", "--json"))) == [("confirm", True, "terminal")]


@pytest.mark.parametrize(("answer", "status"), [(b"\n", 125), (b"\x04", 125), (b"\x03", 130)])
def test_neither_the_input_nor_typing_ahead_can_say_yes(seeded, cli, answer, status):
    assert on_terminal(RISKY, answer, typed_ahead=b"y\n", stdin=b"y\n")[1:] == (b"", status)
    assert decisions(json.loads(cli("show", "--json"))) == [("confirm", False, "terminal")]


def test_with_nobody_to_ask_it_is_refused_and_yes_approves(seeded, cli):
    command = ("--", "sh", "-c", RISKY)
    refused = pyjail(*ASKS, *command, input="y\n", start_new_session=True)
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "nobody to ask" in refused.stderr and refused.stderr.count("\n") == 1
    receipt = json.loads(cli("show", "--json"))
    assert (receipt["reason"], decisions(receipt)) == ("refused", [("confirm", False, "nobody")])
    assert pyjail(*ASKS, "--yes", *command, start_new_session=True).stdout == "hi\n"
    assert pyjail(*ASKS, "--yes", "--refuse-at", "50", *command).returncode == 125


@pytest.mark.core
def test_approve_is_asked_from_the_threshold_on(seeded):
    asked, heard = [], []
    score = jail.assess(RISKY, shell=True).score

    def approve(request):
        asked.append(request)
        return True

    jailed(RISKY, keys={"confirm_at": score + 1}, approve=approve)
    assert not asked
    done = jailed(RISKY, keys={"confirm_at": score}, approve=approve, on_event=heard.append)
    (request,) = asked
    assert request.kind == "run" and RISKY in request.target
    assert request.reasons == tuple(map(str, done.receipt.risk.reasons))
    assert heard == done.receipt.events and heard[0]["score"] == score
    assert (done.stdout, decisions(done.receipt)) == ("hi\n", [("confirm", True, "callback")])


@pytest.mark.parametrize("answer", [False, None, "no", ZeroDivisionError])
def test_anything_but_true_runs_nothing(seeded, answer):
    def approve(request):
        return 1 / 0 if answer is ZeroDivisionError else answer

    keys = {"confirm_at": 0, "workspace_mode": "direct"}
    with pytest.raises(answer if answer is ZeroDivisionError else jail.RefusedError) as raised:
        jailed("touch marker", keys=keys, approve=approve)
    assert not (seeded / "marker").exists()
    assert decisions(raised.value.receipt) == [("confirm", False, "callback")]


def test_the_question_names_the_program_that_would_run(seeded):
    asked = []
    with pytest.raises(jail.RefusedError):
        jailed(["ls", "x"], executable="rm", keys={"confirm_at": 0}, approve=asked.append)
    assert asked[0].target == "rm x"


def test_an_approved_command_still_escalates_and_so_does_its_replay(seeded, cli):
    keys = {"runner": "auto", "runtime": "runsc", "confirm_at": 40}
    done = jailed(RISKY, keys=keys, approve=lambda request: True)
    assert (done.stdout, done.receipt.runner) == ("hi\n", "container")
    assert decisions(done.receipt) == [("confirm", True, "callback"), ("escalate", True, None)]
    assert json.loads(cli("replay", "--yes", "--json"))["differences"] == []


def test_refuse_at_asks_nobody(seeded):
    with pytest.raises(jail.RefusedError, match="refuse_at is 50") as raised:
        jailed(RISKY, keys={"confirm_at": 40, "refuse_at": 50}, approve=pytest.fail)
    receipt = raised.value.receipt
    assert (receipt.reason, receipt.returncode) == ("refused", None) and receipt.risk.reasons
    assert decisions(receipt) == [("refuse", False, None)]


def test_a_sandbox_scores_its_own_files_and_forgets_an_approver(seeded):
    tools = {"send": {"mock": "sent", "confirm": True}}
    with jail.Sandbox(policy=jail.Policy(runner="jail", confirm_at=40, tools=tools)) as box:
        box.write_file("/tmp/job.sh", RISKY)
        with pytest.raises(jail.RefusedError, match=r"job\.sh"):
            box.run(["sh", "/tmp/job.sh"], approve=lambda request: False)
        assert box.run(["send"], approve=lambda request: True, capture_output=True).returncode == 0
        assert box._context._approve is None


def test_the_supervised_preset(seeded):
    policy = jail.Policy(preset="supervised")
    jail.run("echo x > a", shell=True, policy=policy, approve=pytest.fail)
    assert (seeded / "a").exists()
    with pytest.raises(jail.RefusedError, match="not approved"):
        jail.run(RISKY, shell=True, policy=policy, approve=lambda request: False)


def test_the_unattended_preset(seeded, cli):
    policy = jail.Policy(preset="unattended")
    done = jail.run("echo x | tee a", shell=True, policy=policy, capture_output=True)
    assert (done.receipt.runner, done.receipt.policy["seccomp"]) == ("jail", "strict")
    assert cli("show", "--stdout") == "x\n" and not (seeded / "a").exists()
    assert "would be refused" in cli(
        "explain",
        "--preset",
        "unattended",
        "--",
        "sh",
        "-c",
        f"{RISKY}; cat ~/.ssh/id_rsa; unshare -r",
    )


def test_assess_reads_only_what_the_jail_could_see(seeded, outside):
    for folder in (seeded, outside):
        (folder / "job.sh").write_text(RISKY)
    (seeded / "door.sh").symlink_to(outside / "job.sh")

    def is_read(script, **keys):
        reasons = jail.assess(["sh", script], policy=jail.Policy(**keys)).reasons
        return any(".sh:1" in reason.place for reason in reasons)

    assert is_read("job.sh") and is_read("door.sh", read=[outside])
    assert is_read("run.sh", substitute={"run.sh": outside / "job.sh"})
    assert not is_read("door.sh") and not is_read("job.sh", hide=["job.sh"])
    assert not is_read("job.sh", workspace_mode="empty")
    assert jail.assess(["sh", "job.sh"]) == jailed(["sh", "job.sh"]).receipt.risk
    (seeded / "job.sh").write_text("echo hi")
    assert jail.assess(["sh", "job.sh"]).score == 0
