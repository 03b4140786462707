"""`ask_hosts`: a host that is not allowed is put to the caller while its connection waits."""

import threading

import pytest

import jail
from jail.gateway import asking
from jail.policy.tightening import tighten
from tests.gateway import servers
from tests.gateway.conftest import found
from tests.support import eventually, pyjail, python

pytestmark = pytest.mark.core
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).status)"


def fetch(web):
    return python(FETCH, f"http://api.test:{web.port}/")


def is_reset(inside, host, port):
    with pytest.raises(ConnectionResetError):
        inside.connect(host, port).recv(1)
    return True


@pytest.mark.parametrize("answer", [True, False])
def test_the_answer_decides_and_is_recorded(run, web, answer):
    asked = []
    done = run(fetch(web), ask_hosts=True, approve=lambda request: asked.append(request) or answer)
    host = f"api.test:{web.port}"
    assert [(request.kind, request.target) for request in asked] == [("host", host)]
    assert (done.stdout, web.connections) == (("200\n", 1) if answer else ("", 0))
    assert [(event.target, event.allowed) for event in found(done, "approval")] == [(host, answer)]


def test_waiting_connections_share_one_question(attach, serve):
    server, asked, answer = serve(servers.echo), [], threading.Event()
    inside = attach(ask_hosts=True, approve=lambda *what: asked.append(what) or answer.wait(20))
    clients = [inside.connect("api.test", server.port) for _ in range(5)]
    eventually(lambda: asked)
    assert server.connections == 0
    answer.set()
    for client in clients:
        client.sendall(b"x")
        assert client.recv(1) == b"x"
    assert len(asked) == 1


def test_nothing_is_looked_up_without_a_yes_and_questions_are_capped(attach, resolver):
    asked = []
    inside = attach(ask_hosts=True, approve=lambda kind, host, why: bool(asked.append(host)))
    for number in range(asking.MAX_QUESTIONS + 2):
        assert is_reset(inside, f"h{number}.test", 443) and is_reset(inside, f"h{number}.test", 80)
    assert asked == [f"h{number}.test" for number in range(asking.MAX_QUESTIONS)]
    assert inside.found("limit", False)[0].target == "questions"
    assert resolver.asked == []


def test_a_yes_opens_no_private_address(attach, resolver, web):
    resolver.known["inner.test"] = "127.0.0.1"
    inside = attach(ask_hosts=True, approve=lambda *_: True)
    assert inside.request(web, host="inner.test").status == 403
    assert (inside.causes(), web.connections) == (["private"], 0)


@pytest.mark.parametrize(
    "name", ["localhost", "a.localhost", "10.0.0.7", "0x7f.1", "2130706433", "a\\027b.test", "."]
)
def test_only_plain_names_are_asked_about(name):
    assert not asking.can_ask_about(name)


def test_a_run_does_not_wait_for_an_answer_that_it_no_longer_needs(run):
    asked, answer = threading.Event(), threading.Event()
    code = "import socket; s = socket.create_connection(('new.test', 443), 0.3); s.recv(1)"
    done = run(python(code), ask_hosts=True, approve=lambda _: asked.set() or not answer.wait(60))
    answer.set()
    assert asked.is_set() and found(done, "approval")[0].details == {"answered": False}


def test_the_flag_with_nobody_to_ask_and_with_yes(ws, web):
    flags = ["exec", "--ask-hosts", "--resolve", "api.test=127.0.0.1"]
    done = pyjail(*flags, "--", *fetch(web), start_new_session=True)
    assert done.stderr.endswith(f"add --allow-host api.test:{web.port}\n")
    assert web.connections == 0
    assert pyjail(*flags, "--yes", "--", *fetch(web)).stdout == "200\n"


def test_a_sandbox_remembers_a_yes_until_it_closes(ws, web):
    policy = jail.Policy(ask_hosts=True, resolve={"api.test": "127.0.0.1"})
    for first in (True, False):
        with jail.Sandbox(policy=policy) as box:
            for answer in (first, not first):
                done = box.run(fetch(web), approve=lambda _, a=answer: a, capture_output=True)
                assert (done.returncode == 0) == first


def test_tightening():
    base = jail.Policy(ask_hosts=True, http=["GET api.test/v1/*"])
    assert not tighten(base, {"ask_hosts": False, "http": []}).ask_hosts
    for policy, keys in [(jail.Policy(), {"ask_hosts": True}), (base, {"http": []})]:
        with pytest.raises(jail.PolicyError, match="would loosen"):
            tighten(policy, keys)


@pytest.mark.parametrize("keys", [{"ask_hosts": "no"}, {"ask_hosts": True, "network": "host"}])
def test_bad_policies(keys):
    with pytest.raises(jail.PolicyError, match="ask_hosts"):
        jail.Policy(**keys)
