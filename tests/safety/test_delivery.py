"""What a jail sends through the gateway arrives whole, or its peer and its receipt are told."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jail
from tests.support import PATIENCE, eventually, pyjail, python

SIZE = 2 << 20  # fits the buffers on the way, so the sender ends before anything is read
SEND = """
import socket, sys
port, size, head = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].encode()
with socket.create_connection(("127.0.0.1", port)) as sock:
    sock.sendall(head + bytes(size))
"""
pytestmark = pytest.mark.usefixtures("ws")


def head_for(kind, port, size=SIZE):
    post = f"POST / HTTP/1.1\r\nHost: localhost:{port}\r\nContent-Length: {size}\r\n\r\n"
    return "" if kind == "tunnel" else post


def zeros_from(sock, pause=0.0, expected=None):
    """How much of the payload arrives, and how the stream ends."""
    count = 0
    sock.settimeout(PATIENCE)
    with sock:
        try:
            while count != expected and (data := sock.recv(1 << 16)):
                count += data.count(0)
                time.sleep(pause)
        except ConnectionResetError:
            return count, "reset"
    return count, "end"


@pytest.fixture
def server():
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        sock.bind(("127.0.0.1", 0))
        sock.listen()
        sock.settimeout(PATIENCE)
        yield sock


@contextlib.contextmanager
def slow_reader(server, size, answer=b""):
    def read():
        sock = server.accept()[0]
        sock.recv(1, socket.MSG_PEEK)
        sock.sendall(answer)
        return zeros_from(sock, 0.015, size)

    with ThreadPoolExecutor(1) as threads:
        yield threads.submit(read)


def sender(server, kind, size=SIZE):
    port = server.getsockname()[1]
    return python(SEND, port, size, head_for(kind, port, size))


def policy_for(server, **keys):
    return jail.Policy(runner="jail", allow_hosts=[f"localhost:{server.getsockname()[1]}"], **keys)


def dropped(receipt):
    return [event for event in receipt.events if event.kind == "dropped"]


@pytest.mark.parametrize("kind", ["tunnel", "http"])
def test_a_slow_reader_gets_all_of_it(kind, server):
    with slow_reader(server, 8 << 20) as arrived:
        done = jail.run(sender(server, kind, 8 << 20), policy=policy_for(server))
    assert (done.returncode, dropped(done.receipt)) == (0, [])
    assert arrived.result() == (8 << 20, "end")


def test_a_server_that_answers_first_still_gets_the_whole_body(server):
    answer = b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n"
    command = sender(server, "http", 8 << 20)
    command[2] += "    sock.recv(999)\n"
    with slow_reader(server, 8 << 20, answer) as arrived:
        done = jail.run(command, policy=policy_for(server))
    assert (done.returncode, arrived.result()) == (0, (8 << 20, "end"))


@pytest.mark.parametrize("kind", ["tunnel", "http"])
def test_past_the_timeout_the_peer_gets_a_reset_and_the_receipt_an_event(kind, server):
    done = jail.run(sender(server, kind), policy=policy_for(server, timeout=3))
    count, ending = zeros_from(server.accept()[0])
    assert count < SIZE and ending == "reset"
    assert [event.target for event in dropped(done.receipt)] == [
        f"localhost:{server.getsockname()[1]}"
    ]


def test_terminate_ends_the_wait(server):
    with jail.Popen(sender(server, "tunnel"), policy=policy_for(server)) as process:
        sock = server.accept()[0]
        eventually(lambda: not is_running(process.pid))
        eventually(lambda: process.terminate() or process.poll() is not None)
    assert zeros_from(sock)[1] == "reset" and dropped(process.receipt)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/cmdline") as file:
            return bool(file.read())
    except OSError:
        return False


def test_a_sandbox_delivers_before_it_closes(server):
    with slow_reader(server, 8 << 20) as arrived, jail.Sandbox(policy=policy_for(server)) as box:
        box.run(sender(server, "tunnel", 8 << 20), check=True)
    assert arrived.result() == (8 << 20, "end")


def test_the_command_says_what_a_sandbox_could_not_deliver(server, state):
    flags = (
        "--sandbox",
        "s",
        "--timeout",
        "3",
        "--allow-host",
        f"localhost:{server.getsockname()[1]}",
    )
    done = pyjail("exec", *flags, "--", *sender(server, "tunnel"))
    assert done.stderr.count("the connection was reset") == 1
    assert zeros_from(server.accept()[0])[1] == "reset"


def test_a_slow_visitor_of_a_published_port_gets_all_of_it(server):
    port = server.getsockname()[1]
    server.close()
    code = """if True:
        import socket
        server = socket.create_server(("127.0.0.1", 8000))
        print(flush=True)
        server.accept()[0].sendall(bytes(8 << 20))
    """
    policy = jail.Policy(runner="jail", publish=[f"{port}:8000"])
    with jail.Popen(python(code), stdout=jail.PIPE, policy=policy) as process:
        process.stdout.readline()
        assert zeros_from(socket.create_connection(("127.0.0.1", port)), 0.015) == (8 << 20, "end")
    assert (process.returncode, dropped(process.receipt)) == (0, [])
