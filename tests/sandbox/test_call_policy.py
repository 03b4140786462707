"""`policy=` on a sandbox's call holds for that call, or is refused."""

import pytest

import jail
from jail import Policy
from tests.sandbox.conftest import output, shell
from tests.support import eventually, sleepers, unique_seconds


def test_a_policy_limits_only_its_call(sandboxes):
    box = sandboxes(env=["A=1", "B=1"], rlimits={"nofile": 200}, timeout=None)
    show = "echo $A $B $(ulimit -Hn)"
    policy = Policy(env=["B=2"], rlimits={"nofile": 100}, labels={"step": "lint"}, timeout=60)
    done = shell(box, show, policy=policy, env={"B": "3"})
    assert done.stdout == "1 2 100\n"
    assert (done.receipt.labels, done.receipt.policy["timeout"]) == ({"step": "lint"}, 60)
    assert done.receipt.enforced["timeout"] == "watchdog"
    assert output(box, show) == "1 1 200\n"

    mine, other = unique_seconds(), unique_seconds()
    with box.Popen(["sleep", other]) as bystander:
        late = box.Popen(f"sleep {mine} & wait", shell=True, policy=Policy(timeout=0.2))
        assert (late.wait(), late.receipt.reason) == (-9, "timeout")
        eventually(lambda: not sleepers(mine))
        assert shell(box, "yes", policy=Policy(max_output="4K")).receipt.reason == "output"
        assert bystander.poll() is None
        bystander.kill()

    with pytest.raises(jail.RefusedError, match="refuse_at"):
        shell(box, "rm -rf ~/.ssh /etc/none", policy=Policy(refuse_at=1))


def test_what_cannot_hold_for_one_call_is_refused_by_name(sandboxes):
    box = sandboxes(allow_hosts=["example.com"], http=["GET api.example.com/*"], timeout=60)
    for keys, said in [
        ({"timeout": 61}, "timeout: would loosen"),
        ({"env": ["HOME"]}, "env: would loosen"),
        ({"memory": "64M", "seccomp": "strict"}, "memory, seccomp: cannot be set for one call"),
        ({"allow_hosts": []}, "allow_hosts: cannot"),
        ({"hide": ["src"]}, "hide: cannot"),
        ({"workspace_mode": "read-only"}, "workspace_mode: cannot"),
        ({"changes": "discard", "audit": "full"}, "changes, audit: cannot"),
        ({"preset": "unattended"}, "audit, preset"),
        ({"rlimits": {"nproc": 5}}, "rlimits.nproc: cannot"),
        ({"env": ["SSL_CERT_FILE=x"]}, "env.SSL_CERT_FILE: cannot"),
        ({"escalate_at": 1}, "escalate_at"),
    ]:
        with pytest.raises(jail.PolicyError, match=said):
            box.run(["touch", "ran"], policy=Policy(**keys))
    with pytest.raises(jail.PolicyError, match=r"must be a jail\.Policy"):
        box.run(["touch", "ran"], policy={"timeout": 1})
    assert not box.changes()


def test_the_sandboxes_budget_and_applying_still_hold(ws, state):
    base = Policy(
        runner="jail", workspace=ws, workspace_mode="auto", changes="apply", budget={"runs": 2}
    )
    with jail.Sandbox(policy=base) as box:
        box.check_call(["touch", "made"], policy=base.replace(timeout=60))
        with pytest.warns(UserWarning, match="fsize"):
            shell(box, "head -c 9000 /dev/zero > cut; true", policy=Policy(rlimits={"fsize": "4K"}))
        assert (ws / "made").exists() and not (ws / "cut").exists()
        with pytest.raises(jail.RefusedError, match="runs"):
            box.run(["true"], policy=Policy(timeout=60))
