"""`pyjail exec`: statuses, signals, bad input and the receipt."""

import json
import os
import signal
import subprocess
import sys

import pytest

import jail
from tests.support import PYJAIL, bare, pyjail

FIELDS = (
    "format id argv cwd started duration labels policy mounts runner runtime returncode reason"
    " usage enforced risk changes events sandbox snapshot"
).split()


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "sh", "-c", "exit 3"], 3, ""),
        (["sh", "-c", "exit 3"], 3, ""),
        (["--", "sh", "-c", "kill -TERM $$; echo alive"], 143, ""),
        (["--timeout", "100ms", "--", "sleep", "60"], 124, "timeout limit of 100ms"),
        (
            ["--memory", "20M", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=99M"],
            137,
            "--memory",
        ),
        (["--", "no-such-program"], 127, "command not found"),
        (["--", "./data"], 126, "Permission denied"),
    ],
)
def test_statuses(ws, arguments, status, said):
    (ws / "data").touch()
    done = pyjail("exec", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr
    assert done.stderr.count("\n") == bool(said)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--memroy", "1G"], "--memroy"),
        (["--memory", "lots"], "lots"),
        (["--read", "/no/such/path"], "/no/such/path"),
        (["--workspace", "bad.toml"], "not a folder"),
        (["--cwd", "absent"], "absent"),
        (["--seccomp", "bad.json"], "bad.json"),
        (["--policy", "bad.toml"], "memroy"),
        (["--receipt", "/no/such/receipt"], "--receipt"),
        (["--write", "/"], "root"),
        (["--read", "/proc"], "/proc"),
        (["--read", "/no\x1b[2Jsuch"], "\\x1b"),
    ],
)
def test_bad_input_gives_one_line_and_runs_nothing(ws, arguments, named):
    (ws / "bad.json").write_text("{")
    (ws / "bad.toml").write_text("memroy = '1G'")
    done = pyjail("exec", "--workspace-mode", "direct", *arguments, "--", "touch", "marker")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert done.stderr.startswith("pyjail: ")
    assert named in done.stderr
    assert not (ws / "marker").exists()


@pytest.mark.parametrize("arguments", [["exec"], ["exec", "--"], ["frobnicate"]])
def test_misuse(arguments):
    done = pyjail(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)


def test_the_same_errors_in_python(ws):
    with pytest.raises(FileNotFoundError) as missing:
        jail.run(["no-such-program"])
    assert missing.value.filename == "no-such-program"
    with pytest.raises(jail.PolicyError, match="/no/such/path"):
        jail.run(["true"], policy=jail.Policy(read=["/no/such/path"]))
    with pytest.raises(jail.PolicyError, match="must be a jail"):
        jail.run(["true"], policy={"memory": "1G"})


def test_streams_are_the_programs_alone(ws):
    done = pyjail("exec", "--", "sh", "-c", "cat; echo err >&2; touch new", input="in")
    assert done.stdout == "in"
    assert done.stderr.startswith("err\npyjail: 1 file changed")
    assert pyjail("exec", "--quiet", "--", "touch", "new").stderr == ""


def test_pipelines_and_redirections(ws):
    command = " ".join(PYJAIL) + " exec --"
    done = bare(
        f"{command} yes | {command} head -n2; {command} sh -c 'echo a; echo b >&2; echo c'"
        f" >log 2>&1; cat log; {command} echo closed <&-; {command} echo lost >/dev/full; echo $?"
    )
    assert done.stdout.split() == ["y", "y", "a", "b", "c", "closed", "125"]


@pytest.mark.core
def test_receipt_file(ws, outside):
    path = outside / "receipt.json"
    path.write_text("x" * 100_000)
    pyjail(
        "exec", "--receipt", path, "--env", "TOKEN=canary", "--label", "task=t", "--", "touch", "a"
    )
    receipt = json.loads(path.read_text())
    assert list(receipt) == FIELDS == list(jail.run(["true"]).receipt.to_dict())
    assert (receipt["argv"], receipt["cwd"], receipt["reason"]) == (
        ["touch", "a"],
        str(ws),
        "exited",
    )
    assert receipt["changes"] == [{"path": "a", "kind": "added"}]
    assert receipt["labels"] == {"task": "t"}
    assert "canary" not in path.read_text()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_reach_the_program(ws, name):
    script = f"trap 'echo caught; exit 5' {name}; echo ready; sleep 60 & wait"
    command = ["env", "--default-signal", *PYJAIL, "exec", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 5)


@pytest.mark.parametrize("options", ["", "--timeout 30s --memory 512M --read /opt --env A=1 -q"])
def test_exec_stays_within_its_import_budget(ws, options):
    pyjail("exec", "--", "true")  # compiles the filter, if no test has yet
    env = os.environ | {"PYTHONPATH": os.path.dirname(jail.__path__[0])}
    code = "from jail.cli import main; main()"
    words = ["exec", *options.split(), "--", "/bin/true"]
    done = bare([sys.executable, "-S", "-X", "importtime", "-c", code, *words], env=env)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "jail.lifecycle.run" in loaded) == (0, True)
    assert not loaded & {"click", "typing", "re", "json", "subprocess", "threading", "enum"}
