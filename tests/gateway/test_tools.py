import os
import shlex
import socket
import struct
import threading

import psutil
import pytest

from jail.gateway import names, session, tools
from jail.gateway.tool_client import REPLY, REQUEST
from tests.gateway.conftest import found, read_all
from tests.gateway.test_parsers import mutations
from tests.support import eventually


@pytest.mark.parametrize("network", ["none", "host"])
def test_a_command_runs_outside_with_its_arguments_intact(run, tmp_path_factory, network):
    outside = tmp_path_factory.mktemp("outside") / "written"
    script = f'cat > {outside}; printf "[%s]" "$@"; echo oops >&2; exit 3'
    args = ["a b", "", "$(id); 'x'\n", os.fsdecode(b"\xff"), "-h"]
    tool = {"command": ["sh", "-c", script, "send"]}
    done = run(["send", *args], input="body", tools={"send": tool}, network=network)
    assert (done.returncode, done.stderr) == (3, "oops\n")
    assert done.stdout == "".join(f"[{arg}]" for arg in args)
    assert outside.read_text() == "body"
    (event,) = found(done, "tool")
    assert (event.target, event.details["status"], event.details["stdin"]) == ("send", 3, "body")


def test_a_function_and_a_mock(run):
    given = {
        "up": lambda args, stdin: f"{args} {stdin.upper()}",
        "pay": {"mock": "paid", "cost": 2},
    }
    done = run("echo hi | up a b; echo 5 | pay me", tools=given)
    assert done.stdout == "['a', 'b'] HI\npaid"
    assert found(done, "tool")[1].details == {
        "mock": True,
        "status": 0,
        "args": ["me"],
        "stdin": "5\n",
    }
    assert done.receipt.usage.spend == 2


@pytest.mark.parametrize("answer", [True, False, None])
def test_confirm(run, answer):
    asked, calls = [], []
    approve = None if answer is None else lambda request: asked.append(request) or answer
    tool = {"function": lambda args, _: calls.append(args), "confirm": True, "cost": 1}
    done = run(["send", "to\x1b[2J me"], input="text", approve=approve, tools={"send": tool})
    assert done.returncode == (0 if answer else 125)
    assert len(calls) == done.receipt.usage.spend == bool(answer)
    assert [event.allowed for event in found(done, "approval")] == [bool(answer)]
    if approve:
        assert (asked[0].kind, asked[0].target) == ("tool", "send 'to\\x1b[2J me'")
        assert "text" in asked[0].reasons[1]


@pytest.mark.parametrize(
    ("tool", "budget"), [({"rate": "3/m"}, {}), ({"cost": 0.1}, {"spend": 0.3})]
)
def test_rate_and_cost_are_exact_under_concurrency(run, tool, budget):
    script = "for n in 1 2 3 4 5 6 7 8; do send & done; wait"
    done = run(script, tools={"send": {"mock": "x", **tool}}, budget=budget)
    assert (done.stdout, done.stderr.count("pyjail: send: ")) == ("xxx", 5)


def test_too_much_input_is_refused(run):
    done = run("head -c 9000000 /dev/zero | send", tools={"send": {"mock": "sent"}})
    assert (done.returncode, done.stdout) == (125, "")
    assert "4M of input" in done.stderr


def start_call(inside, words, data=b""):
    sock = inside.connect(names.ADDRESS, session.TOOLS_PORT)
    sock.sendall(REQUEST.pack(len(words), len(data)) + words + data)
    return sock


def call(inside, words):
    reply = read_all(start_call(inside, words))
    return reply[0], reply[REPLY.size :].decode()


def test_failures_are_one_line_and_secrets_are_scrubbed(attach, monkeypatch):
    def fail(args, stdin):
        raise ValueError("host detail: a-real-value")

    monkeypatch.setenv("KEY", "a-real-value")
    inside = attach(
        allow_hosts=["api.test"],
        secrets={"KEY": {"from_env": "KEY", "hosts": ["api.test"]}},
        tools={
            "fail": fail,
            "gone": {"command": ["/nonexistent/program"]},
            "loud": {"command": ["head", "-c", "50000000", "/dev/zero"]},
            "tell": {"command": ["printenv", "KEY"]},
        },
    )
    assert call(inside, b"fail") == (1, "pyjail: fail: its function raised ValueError\n")
    assert "host detail" in inside.events[-1].details["error"]
    assert call(inside, b"gone")[0] == 126
    assert call(inside, b"loud") == (125, "pyjail: loud: its output is over 4M\n")
    assert call(inside, b"other") == (125, "pyjail: other: the policy has no such tool\n")
    assert call(inside, b"tell") == (0, inside.gateway.env["KEY"] + "\n")
    assert "a-real-value" not in repr(inside.events)


@pytest.mark.parametrize("end", ["close", "time"])
def test_a_command_does_not_outlive_its_jail_or_its_time(attach, tmp_path, monkeypatch, end):
    marker = tmp_path / "pid"
    script = f"sleep 60 & echo $! > {shlex.quote(str(marker))}; wait"
    monkeypatch.setattr(tools, "RUN_TIME", 0.5 if end == "time" else 60)
    inside = attach(tools={"hang": {"command": ["sh", "-c", script]}})
    sock = start_call(inside, b"hang")
    eventually(lambda: marker.exists() and marker.read_text())
    if end == "close":
        inside.session.close()
    else:
        assert read_all(sock)[0] == 124

    def ended():
        try:
            return psutil.Process(int(marker.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(ended)
    assert len(inside.found("tool")) == 1


def test_a_waiting_approval_blocks_nothing_and_lapses_with_its_caller(attach):
    asked, answer, calls = threading.Event(), threading.Event(), []
    given = {
        "ask": {"function": lambda *a: calls.append(a), "confirm": True},
        "other": {"mock": "ok"},
    }
    inside = attach(tools=given, approve=lambda *_: asked.set() or answer.wait(20))
    sock = start_call(inside, b"ask")
    assert asked.wait(20)
    assert call(inside, b"other") == (0, "ok")
    sock.close()
    answer.set()
    eventually(lambda: inside.causes() == ["approval"])
    assert calls == []


def test_mutated_calls(attach):
    inside = attach(tools={"send": {"mock": "sent"}})
    for data in mutations(struct.pack("!II", 6, 2) + b"send\0ahi", 200):
        with inside.connect(names.ADDRESS, session.TOOLS_PORT) as sock:
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            assert sock.recv(1000)[0] in (0, 125)
    assert call(inside, b"send") == (0, "sent")
