"""With no network, a lookup fails at once and is recorded."""

import socket
import threading

import pytest

import jail
from tests.support import eventually, jailed, pyjail, python

pytestmark = pytest.mark.core
LOOK_UP = """
import socket
try:
    socket.getaddrinfo("Files.Example.test", 443)
except socket.gaierror as error:
    print(error.errno)
"""
NO_SUCH_HOST = f"{socket.EAI_NONAME}\n"  # a lookup that timed out would give EAI_AGAIN
BLOCKED = [("files.example.test", False, "unlisted")]


def lookups(done):
    events = done.receipt.events
    return [(e.target, e.allowed, e.details["cause"]) for e in events if e.kind == "dns"]


@pytest.mark.parametrize("keys", [{}, {"audit": "full"}, {"allow_hosts": ["other.test"]}])
def test_a_lookup_is_an_event(ws, keys):
    done = jailed(python(LOOK_UP), keys=keys)
    assert (done.stdout, lookups(done)) == (NO_SUCH_HOST, BLOCKED)


def test_exec_names_the_host_and_the_flag_in_one_line(ws):
    assert pyjail("exec", "--", *python(LOOK_UP)).stderr == ""  # it did without
    [line] = pyjail("exec", "--", *python(f"{LOOK_UP}\nexit(1)")).stderr.splitlines()
    assert "no network" in line and line.endswith("add --allow-host files.example.test")


def test_local_names_are_no_event(ws):
    done = jailed("getent ahosts localhost && getent ahosts $(hostname)")
    assert (done.returncode, lookups(done)) == (0, [])


def test_odd_queries_are_answered_and_stay_text(ws):
    code = r"""
import socket
with socket.socket(type=socket.SOCK_DGRAM) as sock:
    sock.connect((open("/etc/resolv.conf").read().split()[1], 53))
    for packet in b"", b"\xff" * 2000, b"id\0\0\0\1\0\0\0\0\0\0\3\x1b[m\0\0\1\0\1":
        sock.send(packet)
        print(sock.recv(512)[3] & 15)
"""
    done = jailed(python(code))
    assert done.stdout.split() == ["1", "1", "3"]
    assert lookups(done) == [("\\027\\091m", False, "unlisted")]


def test_each_call_of_a_sandbox_gets_its_lookups(ws):
    with jail.Sandbox() as box:
        box.run("sleep 60 >/dev/null 2>&1 &", shell=True)
        for _ in range(2):
            done = box.run(python(LOOK_UP), capture_output=True, text=True)
            assert (done.stdout, lookups(done)) == (NO_SUCH_HOST, BLOCKED)
    eventually(lambda: "pyjail-lookups" not in [thread.name for thread in threading.enumerate()])
