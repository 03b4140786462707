"""Names, ports, tunnels and published ports."""

import json
import os
import socket
import ssl
import subprocess
import sys
import threading

import pytest

from jail import errors
from jail.gateway import addresses, names
from jail.gateway.gateway import Gateway
from jail.gateway.hint import hint
from jail.policy import Policy
from tests.gateway import servers
from tests.gateway.conftest import query, read_all
from tests.support import eventually

pytestmark = pytest.mark.core


def test_any_protocol_is_carried_with_half_close(attach, serve):
    server = serve(lambda sock: sock.sendall(read_all(sock)[::-1]))
    inside = attach(allow_hosts=[f"api.test:{server.port}"])
    data = b"\0" + os.urandom(3_000_000)
    assert inside.raw(server.port, data) == data[::-1]
    assert [e.target for e in inside.found("connect")] == [f"api.test:{server.port}"]
    assert inside.session.usage() == (1, len(data), 0)


def test_the_server_may_speak_first(attach, serve):
    server = serve(lambda sock: (sock.sendall(b"220 hello\r\n"), servers.echo(sock)))
    sock = attach(allow_hosts=[f"api.test:{server.port}"]).connect("api.test", server.port)
    assert sock.recv(100) == b"220 hello\r\n"
    sock.sendall(b"PING")
    assert sock.recv(100) == b"PING"


def test_a_client_that_is_slow_to_start_is_still_checked_and_counted_once(attach, web):
    inside = attach(allow_hosts=[f"api.test:{web.port}"])
    for count, (host, status) in enumerate([("api.test", b"200"), ("other.test", b"403")], 1):
        sock = inside.connect("api.test", web.port)
        eventually(lambda count=count: web.connections == count)
        sock.sendall(f"GET / HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
        assert read_all(sock)[9:12] == status
    # The refused request is paid for too: the server had been dialled for it.
    assert (web.connections, inside.session.usage()[0]) == (2, 2)


def test_what_was_sent_just_before_the_end_is_delivered(attach, serve):
    received = []
    server = serve(lambda sock: received.append(read_all(sock)))
    inside = attach(allow_hosts=[f"localhost:{server.port}"])
    with inside.connect("127.0.0.1", server.port) as sock:
        sock.sendall(b"last words")
    inside.session.close()
    eventually(lambda: received == [b"last words"])


def test_an_unlisted_name_is_refused_without_asking_anyone(attach, resolver):
    inside = attach(allow_hosts=["*.files.test"])
    for name in ("other.test", "files.test", "xfiles.test", "a.files.test.other.test"):
        assert inside.ask(query(name))[3] & 15 == 3
        assert inside.found("dns", False)[-1].target == name
    assert inside.lookup("A.b.Files.test") == inside.lookup("a.b.files.test") is not None
    assert inside.lookup("c.files.test") != inside.lookup("a.b.files.test")
    assert inside.lookup("a b.files.test") is None
    assert inside.ask(query("c.files.test", 28))[3:8] == b"\x80\0\1\0\0"  # exists, no AAAA
    assert resolver.asked == []


def test_a_wrong_port_and_a_bare_address_fail_and_are_events(attach, web):
    inside = attach(allow_hosts=["api.test"])
    for host in ("api.test", "192.0.2.7", "127.0.0.1"):  # all within the namespace
        with pytest.raises(ConnectionRefusedError):
            inside.connect(host, web.port)
    inside.session.close()
    flags = f"--allow-host api.test:{web.port} --allow-host 192.0.2.7:{web.port}"
    assert hint(inside.events) == flags
    assert web.connections == 0


def test_a_name_that_resolves_to_loopback_needs_a_pin(attach, web, resolver):
    resolver.known["api.test"] = "127.0.0.1"
    inside = attach(allow_hosts=[f"api.test:{web.port}"], resolve={})
    assert inside.request(web).status == 403
    with pytest.raises(ConnectionResetError):
        inside.connect("api.test", web.port).recv(1)
    assert (web.connections, set(inside.causes())) == (0, {"private"})
    assert hint(inside.events) == "--resolve api.test=ADDRESS"


def test_a_name_is_resolved_once_and_that_address_dialled(attach, web, resolver, monkeypatch):
    resolver.known["api.test"] = "127.0.0.1"
    monkeypatch.setattr(addresses, "is_public", lambda address: address == "127.0.0.1")
    assert attach(allow_hosts=[f"api.test:{web.port}"], resolve={}).request(web).status == 200
    assert resolver.asked == ["api.test"]


def test_an_allowed_host_that_is_down_says_so(attach):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        inside = attach(allow_hosts=[f"api.test:{port}"])
        assert b"502" in inside.raw(port, b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            inside.connect("api.test", port).recv(1)
    assert "Connection refused" in inside.found("connect")[0].details["error"]


@pytest.mark.parametrize("allowed", ["localhost", "127.0.0.1"])
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_localhost_leads_to_the_hosts_port(attach, web, allowed, address):
    inside = attach(allow_hosts=[f"{allowed}:{web.port}"])
    assert inside.request(web, host=address).status == 200


def test_an_allowed_ip_address_is_dialled_as_it_is(attach, cleanup):
    server = cleanup.enter_context(socket.socket())
    server.bind(("127.0.0.9", 0))
    server.listen()
    port = server.getsockname()[1]
    attach(allow_hosts=[f"127.0.0.9:{port}"]).connect("127.0.0.9", port).sendall(b"hi")
    assert cleanup.enter_context(server.accept()[0]).recv(2) == b"hi"


@pytest.mark.parametrize("address", ["192.0.2.7", "[2001:db8::7]"])
def test_the_gateway_listens_on_an_allowed_address(attach, address):
    inside = attach(http=[{"host": address, "mock": {"body": "mocked"}}])  # so nothing is dialled
    request = f"GET / HTTP/1.1\r\nHost: {address}\r\n\r\n".encode()
    assert inside.raw(80, request, address.strip("[]")).endswith(b"mocked")


def test_tls_to_a_plain_allowed_host_is_not_ended(attach, secure):
    inside = attach(allow_hosts=[f"api.test:{secure.port}"])
    assert inside.gateway.authority is None
    assert json.loads(inside.request(secure, path="/x").body)["path"] == "/x"
    assert inside.found("connect") and not inside.found("http")


@pytest.mark.parametrize("inspected", [False, True])
def test_the_tls_name_must_be_the_name_dialled(attach, secure, inspected):
    inside = attach(**{"http" if inspected else "allow_hosts": [f"api.test:{secure.port}"]})
    with pytest.raises((ConnectionError, ssl.SSLEOFError)):
        inside.tls(secure.port, name="other.test")
    assert inside.causes() == ["mismatch"]


def test_the_jails_own_servers_keep_their_ports(attach):
    inside = attach(allow_hosts=["api.test", "api.test:5432"])
    with inside.socket() as wildcard:
        wildcard.bind(("0.0.0.0", 5432))
        wildcard.listen()
        assert inside.lookup("api.test")
    assert "5432" in inside.found("limit", False)[0].details["reason"]
    for port in (80, 443, 5432, 53):
        inside.socket().bind(("127.0.0.1", port))


def test_old_listeners_make_room_and_come_back(attach, web, monkeypatch):
    monkeypatch.setattr(names, "MAX_LISTENERS", 4)
    monkeypatch.setattr(names, "MAX_NAMES", 20)
    inside = attach(allow_hosts=[f"*.test:{web.port}"])
    inside.lookup("api.test")
    before = len(os.listdir("/proc/self/fd"))
    answers = [inside.lookup(f"n{number}.test") for number in range(25)]
    assert answers.count(None) == 6
    assert len(os.listdir("/proc/self/fd")) <= before + 3
    assert inside.request(web).status == 200


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_publish(attach, address):
    inside = attach(publish=["0:8000"])
    server = inside.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    server.bind((address, 8000))
    server.listen()
    with socket.create_connection(("127.0.0.1", inside.session.ports[8000])) as visitor:
        with server.accept()[0] as served:
            visitor.sendall(b"question")
            assert served.recv(100) == b"question"
            served.sendall(b"answer")
        inside.session.close()
        assert read_all(visitor) == b"answer"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", inside.session.ports[8000]))


def test_a_busy_host_port_is_one_line(attach, web):
    with pytest.raises(errors.UnavailableError, match=r"already in use; .*--publish 0:80$"):
        attach(publish=[f"{web.port}:80"])


def test_close_ends_everything_and_frees_every_descriptor(attach, web):
    gateway = attach(http=[f"api.test:{web.port}"], publish=["0:80"]).gateway
    before = set(os.listdir("/proc/self/fd"))
    inside = attach(gateway)
    connection = inside.http(web)
    connection.request("GET", "/events")
    response = connection.getresponse()
    assert response.read1() == b"data: one\n\n"
    inside.session.close()
    inside.session.close()
    count = len(inside.events)
    web.proceed.set()
    assert response.fp.read().strip() == b""
    response.close()
    connection.close()
    eventually(lambda: len(set(os.listdir("/proc/self/fd")) - before) <= 1)  # the namespace's
    assert len(inside.events) == count


def test_a_callback_may_close_its_own_session(attach):
    inside = attach(allow_hosts=["api.test"])
    inside.session.close()
    closed = threading.Event()
    session = inside.gateway.attach(
        inside.namespace.socket, lambda _: (session.close(), closed.set())
    )
    inside.lookup("other.test")
    assert closed.wait(3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_disturbs_the_parent_nor_depends_on_it(attach, web):
    inside = attach(allow_hosts=[f"api.test:{web.port}"])
    connection = inside.http(web)
    if (child := os.fork()) == 0:
        status = 1
        try:
            inside.session.close()
            status = int(attach(allow_hosts=[f"api.test:{web.port}"]).request(web).status != 200)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    connection.request("GET", "/")
    assert connection.getresponse().status == inside.request(web).status == 200


def test_equal_policies_furnish_equal_jails():
    keys = {
        "http": ["api.test"],
        "secrets": {"KEY": {"value": "a-real-value", "hosts": ["api.test"]}},
        "tools": {"send": {"mock": "sent"}},
    }
    one, other = (Gateway(Policy(**keys), print) for _ in range(2))
    assert (one.env, one.files) == (other.env, other.files)
    assert not any(b"PRIVATE KEY" in content for content, _ in one.files.values())


def test_only_certificates_are_taken_from_ssl_cert_file(world, tmp_path, monkeypatch):
    (tmp_path / "both.pem").write_bytes(pem := world.issue("api.test"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "both.pem"))
    gateway = Gateway(Policy(allow_hosts=["api.test"]), print)
    bundle = gateway.files[gateway.env["SSL_CERT_FILE"]][0]
    assert pem[pem.index(b"-----BEGIN CERT") :] in bundle
    assert b"PRIVATE" not in bundle
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(errors.PolicyError, match=r"missing\.pem"):
        Gateway(Policy(allow_hosts=["api.test"]), print)


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import jail.gateway.budget", {"asyncio", "typing", "re", "threading"}),
        (
            "from jail.gateway.gateway import *; Gateway(Policy(allow_hosts=['api.test']), print)",
            {"h11", "cryptography"},
        ),
    ],
)
def test_nothing_heavy_is_loaded_before_it_is_needed(code, unwanted):
    root = os.path.dirname(os.path.dirname(sys.modules["jail"].__file__))
    code = f"import sys; sys.path.insert(0, {root!r}); {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-BIS", "-c", code], text=True).split()
    assert unwanted.isdisjoint(loaded)
