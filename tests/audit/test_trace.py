import json
import sys

import pytest

import jail
from jail.audit import trace
from tests.support import jailed, pyjail, python

TRACE = {"audit": "trace"}


def calls(receipt):
    return list(trace.TraceReader(receipt.id))


def test_a_trace_has_every_process_with_paths_and_results(ws, state):
    done = pyjail("exec", "--audit", "trace", "--", "sh", "-c", "echo hi; cat 'no\x1bne'; exit 3")
    assert (done.returncode, done.stdout) == (3, "hi\n")
    rows = [json.loads(line) for line in pyjail("show", "--trace", "--json").stdout.splitlines()]
    assert (rows[0]["name"], rows[0]["result"]) == ("execve", 0)
    assert (rows[-1]["name"], rows[-1]["args"][0], rows[-1]["result"]) == ("exit_group", 3, None)
    [missed] = [row for row in rows if row["paths"] == [f"{ws}/no\x1bne"]]
    assert missed["error"] == "ENOENT" and missed["thread"] != rows[0]["thread"]
    shown = pyjail("show", "--trace")
    assert f'openat("{ws}/no\\x1bne") = ENOENT' in shown.stdout and not shown.stderr
    assert pyjail("show", "--stdout").stdout == "hi\n"


def test_signals_interrupt_no_call_and_none_is_missed(ws, state):
    code = """if 1:
        import os, signal, threading
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        def ask(): print({os.getppid() for _ in range(500)})
        thread = threading.Thread(target=ask); thread.start(); thread.join(); ask()
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    done = jailed(python(code), keys=TRACE)
    assert done.stdout == "{1}\n{1}\n"
    assert [call.result for call in calls(done.receipt) if call.name == "getppid"] == [1] * 1000


def test_a_traced_process_can_be_stopped_and_killed(ws, state):
    code = """if 1:
        import os, signal
        if not (pid := os.fork()):
            os.kill(os.getpid(), signal.SIGSTOP); os.kill(os.getpid(), signal.SIGTERM)
        print(os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]))
        os.kill(pid, signal.SIGCONT); print(os.waitpid(pid, 0)[1])
    """
    assert jailed(python(code), keys=TRACE).stdout == "True\n15\n"
    with pytest.raises(jail.TimeoutExpired) as raised:
        jailed("while :; do echo > /dev/null; done", keys=TRACE, timeout=0.3)
    assert raised.value.receipt.reason == "timeout"


def test_the_cap_is_said_and_the_program_goes_on(ws, state, monkeypatch):
    monkeypatch.setattr(trace, "MAX_CALLS", 100)
    done = jailed("dd if=/dev/zero bs=1 count=3000 status=none | wc -c", keys=TRACE)
    assert (done.returncode, done.stdout, len(calls(done.receipt))) == (0, "3000\n", 100)
    assert [e.target for e in done.receipt.events if e.kind == "dropped"] == ["trace"]
    assert "met its cap of 100 calls" in pyjail("show", "--trace").stderr


def test_sandboxes_and_interpreters_are_traced(ws, state):
    policy = jail.Policy(runner="jail", changes="discard", **TRACE)
    with jail.Sandbox(policy=policy) as box:
        box.run("(sleep 0.1; echo later > f) > /dev/null 2>&1 &", shell=True)
        done = box.run("until [ -s f ]; do sleep 0.05; done; mkdir d", shell=True)
        assert any(call.name.startswith("mkdir") for call in calls(done.receipt))
    with jail.Interpreter(policy=policy) as warm:
        done = warm.run("import os; os.path.exists('/sought')")
        assert ("/sought",) in [call.paths for call in calls(done.receipt)]


@pytest.mark.parametrize("runner", ["landlock", "container"])
def test_a_runner_that_cannot_trace_refuses(ws, state, runner):
    with pytest.raises(jail.UnavailableError, match="cannot trace"):
        jailed([sys.executable, "-V"], keys=TRACE | {"runner": runner})


def test_missing_damaged_and_newer_traces(ws, state):
    jailed(["true"])
    assert "run with `--audit trace`" in pyjail("show", "--trace").stderr
    receipt = jailed(["true"], keys=TRACE).receipt
    file = state / "attachments" / receipt.id / "trace.jsonl"
    stored = '{"time":1.5,"thread":2,"name":"close","args":[3,0,0,0,0,0],"paths":[],"result":-9}'
    file.write_text(f'{{"format":1}}\n{stored}\n{stored[:30]}')
    shown = pyjail("show", "--trace")
    assert shown.stdout.endswith("close(3, 0, 0, 0, 0, 0) = EBADF\n") and "no end" in shown.stderr
    file.write_text('{"format":2}\n')
    assert "upgrade pyjail" in pyjail("show", "--trace").stderr
