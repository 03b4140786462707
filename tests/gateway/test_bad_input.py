"""Whatever the jail sends is refused within bounds, and the gateway goes on serving."""

import contextlib
import os
import resource
import socket
import threading

import psutil
import pytest

from jail.gateway import http, listeners, outbound
from tests.gateway.conftest import read_all
from tests.gateway.test_parsers import hello_for, mutations
from tests.support import eventually

HOST = b"Host: api.test\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
REFUSED = {
    "length and chunks": (400, b"POST / HTTP/1.1\r\nContent-Length: 5\r\n" + CHUNKED + HOST),
    "two lengths": (400, b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n" + HOST),
    "signed length": (400, b"POST / HTTP/1.1\r\nContent-Length: +1\r\n" + HOST),
    "chunks in 1.0": (400, b"POST / HTTP/1.0\r\n" + CHUNKED),
    "odd coding": (501, b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n" + HOST),
    "space before colon": (400, b"GET / HTTP/1.1\r\nContent-Length : 1\r\n" + HOST),
    "two hosts": (400, b"GET / HTTP/1.1\r\n" + HOST + b"Host: other.test\r\n"),
    "no host": (400, b"GET / HTTP/1.1\r\n"),
    "other host in target": (403, b"GET http://other.test/ HTTP/1.1\r\n" + HOST),
    "user in target": (403, b"GET http://api.test@other.test/ HTTP/1.1\r\n" + HOST),
    "fragment": (400, b"GET /a#/../b HTTP/1.1\r\n" + HOST),
    "connect": (405, b"CONNECT other.test:443 HTTP/1.1\r\n" + HOST),
    "http/2": (505, b"PRI * HTTP/2.0\r\n"),
    "not http": (400, b"\0\1\2"),
    "large header": (431, b"GET / HTTP/1.1\r\n" + HOST + b"X: " + b"x" * 70_000 + b"\r\n"),
    "huge header": (431, b"GET / HTTP/1.1\r\n" + HOST + b"X: " + b"x" * 5_000_000 + b"\r\n"),
    "many headers": (431, b"GET / HTTP/1.1\r\n" + HOST + b"X: x\r\n" * 300),
}


@pytest.fixture
def inside(attach, web):
    inside = attach(http=[f"api.test:{web.port}"])
    yield inside
    assert inside.request(web).status == 200


def test_ambiguous_http_never_reaches_the_server(inside, web):
    statuses = {
        name: int(inside.raw(web.port, head + b"\r\n")[9:12]) for name, (_, head) in REFUSED.items()
    }
    assert statuses == {name: status for name, (status, _) in REFUSED.items()}
    assert (web.connections, len(inside.found("http", False))) == (0, len(REFUSED))


def test_mutated_requests_handshakes_and_queries(attach):
    inside = attach(http=[{"host": "api.test", "path": "/v1/*", "mock": {"body": "ok"}}])
    request = b"POST /v1/%61?b HTTP/1.1\r\n" + HOST + CHUNKED + b"\r\n2\r\nhi\r\n0\r\n\r\n"
    for data in [*mutations(request, 400), *mutations(hello_for("api.test"), 150)]:
        with contextlib.suppress(ConnectionError, OSError):
            inside.raw(80, data)
    for packet in [b"", bytes(5000), *mutations(bytes(30), 50)]:
        assert inside.ask(packet)[3] & 15
    assert inside.raw(80, request).endswith(b"ok")


def test_slow_senders_are_cut_off(inside, web, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(http, "HEAD_TIME", 0.05)
        patch.setattr(outbound, "HANDSHAKE_TIME", 0.05)
        slow_http, slow_tls = (inside.connect("api.test", web.port) for _ in range(2))
        slow_http.sendall(b"GET / HTTP/1.1\r\nX: ")
        slow_tls.sendall(hello_for("api.test")[:50])
        assert read_all(slow_http).startswith(b"HTTP/1.1 408")
        with pytest.raises(ConnectionResetError):
            slow_tls.recv(1)
    assert inside.causes() == ["slow", "slow"]


def flood(inside, port, count):
    address, socks = inside.lookup("api.test"), []
    for _ in range(count):
        socks.append(inside.socket())
        socks[-1].connect_ex((address, port))
    return socks


def test_a_flood_of_connections_is_capped_and_spares_other_jails(inside, attach, web):
    threads = threading.active_count()
    socks = flood(inside, web.port, listeners.MAX_CONNECTIONS + 20)
    eventually(lambda: len(inside.found("limit", False)) == 20)
    assert threading.active_count() <= threads
    assert attach(inside.gateway).request(web).status == 200
    held = len(os.listdir("/proc/self/fd"))
    for sock in socks:
        sock.close()
    eventually(lambda: len(os.listdir("/proc/self/fd")) < held - len(socks) - 200)


def test_a_flood_leaves_the_caller_descriptors(inside, web):
    address = inside.lookup("api.test")
    socks = [inside.socket() for _ in range(100)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 80, limits[1]))
    try:
        for sock in socks:
            sock.connect_ex((address, web.port))
        eventually(lambda: len(inside.found("limit", False)) > 20)
        with contextlib.ExitStack() as stack:
            assert [stack.enter_context(socket.socket()) for _ in range(20)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("key", ["allow_hosts", "http"])
def test_a_reader_that_stalls_does_not_fill_the_callers_memory(attach, serve, key):
    stalled = threading.Event()

    def pour(sock):
        sock.recv(1000)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        sock.settimeout(0.2)
        with contextlib.suppress(TimeoutError):
            for _ in range(300):
                sock.sendall(bytes(1 << 20))
        stalled.set()

    server = serve(pour)
    sock = attach(**{key: [f"api.test:{server.port}"]}).connect("api.test", server.port)
    before = psutil.Process().memory_info().rss
    sock.sendall(b"GET / HTTP/1.0\r\n\r\n" if key == "http" else b"go")
    assert stalled.wait(20)
    assert psutil.Process().memory_info().rss - before < 20 << 20


def test_port_80_carries_nothing_but_http(attach):
    inside = attach(allow_hosts=["api.test"], resolve={})
    assert inside.raw(80, b"G").startswith(b"HTTP/1.1 400")
