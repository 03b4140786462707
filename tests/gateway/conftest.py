import contextlib
import http.client
import os
import socket
import ssl
import struct

import pytest

import jail
from jail.gateway import names
from jail.gateway.authority import Authority
from jail.gateway.gateway import Gateway
from jail.policy import Policy
from tests.gateway import servers
from tests.gateway.namespace import Namespace


@pytest.fixture(scope="session")
def world():
    """The authority behind the test servers' certificates: the outside world's, not a gateway's."""
    return Authority()


@pytest.fixture(scope="session")
def world_file(world, tmp_path_factory):
    path = tmp_path_factory.mktemp("world") / "authority.pem"
    path.write_bytes(world.pem)
    return path


class Resolver:
    """Takes the place of the host's, so that no test can ask a real one."""

    def __init__(self):
        self.known = {}
        self.asked = []

    def __call__(self, name, port, *_):
        if name != "127.0.0.1":
            self.asked.append(name)
            if name not in self.known:
                raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (self.known.get(name, name), port))]


@pytest.fixture(autouse=True)
def resolver(monkeypatch, world_file):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name == "SSL_CERT_DIR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(world_file))
    monkeypatch.setattr(socket, "getaddrinfo", fake := Resolver())
    return fake


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    return lambda handler: cleanup.enter_context(servers.Server(handler))


@pytest.fixture
def web(cleanup):
    return cleanup.enter_context(servers.Web())


@pytest.fixture
def secure(cleanup, world):
    return cleanup.enter_context(servers.Web(world.context_for("api.test")))


def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))


class Inside:
    """A gateway attached to a bare namespace, and a client's view from within it."""

    def __init__(self, gateway, namespace, cleanup):
        self.gateway, self.namespace, self.cleanup = gateway, namespace, cleanup
        self.events = []
        self.session = gateway.attach(namespace.socket, self.events.append)
        cleanup.callback(self.close)

    def close(self):
        self.session.close()
        assert not [e for e in self.events if (e.details or {}).get("cause") == "fault"]

    def socket(self, *args):
        sock = self.cleanup.enter_context(self.namespace.socket(*args))
        sock.settimeout(20)
        return sock

    def ask(self, packet):
        with self.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.sendto(packet, (names.ADDRESS, 53))
            return sock.recv(512)

    def lookup(self, name):
        reply = self.ask(query(name))
        return socket.inet_ntoa(reply[-4:]) if reply[7] else None

    def connect(self, host, port):
        sock = self.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        sock.connect((self.lookup(host) if host.endswith(".test") else host, port))
        return sock

    def tls(self, port, host="api.test", name=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(os.environ["SSL_CERT_FILE"])
        if self.gateway.authority:
            context.load_verify_locations(cadata=self.gateway.authority.pem.decode())
        sock = context.wrap_socket(self.connect(host, port), server_hostname=name or host)
        return self.cleanup.enter_context(sock)

    def http(self, server, host="api.test"):
        connection = http.client.HTTPConnection(host, server.port)
        connection.auto_open = False
        tls = server.context is not None
        connection.sock = self.tls(server.port, host) if tls else self.connect(host, server.port)
        return connection

    def request(self, server, method="GET", path="/", body=None, headers=(), host="api.test"):
        with contextlib.closing(self.http(server, host)) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            response.body = response.read()
        return response

    def raw(self, port, data, host="api.test"):
        with self.connect(host, port) as sock:
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            return read_all(sock)

    def found(self, kind, allowed=True):
        return [e for e in self.events if e.kind == kind and e.allowed == allowed]

    def causes(self):
        return [e.details.get("cause") for e in self.events if not e.allowed and e.details]


@pytest.fixture
def attach(cleanup):
    """`attach(**keys)` or `attach(gateway)`. The name api.test is pinned to loopback."""

    def attach(gateway=None, approve=lambda *_: False, **keys):
        keys.setdefault("resolve", {"api.test": "127.0.0.1"})
        namespace = cleanup.enter_context(contextlib.closing(Namespace()))
        return Inside(gateway or Gateway(Policy(**keys), approve), namespace, cleanup)

    return attach


@pytest.fixture
def run(tmp_path):
    """`run(argv or shell text, **policy keys)` in a real jail, with api.test pinned to loopback."""

    def run(command, input="", approve=None, **keys):
        if keys.get("network") != "host":
            keys.setdefault("resolve", {"api.test": "127.0.0.1"})
        return jail.run(
            ["sh", "-c", command] if isinstance(command, str) else command,
            policy=Policy(runner="jail", changes="discard", **keys),
            cwd=tmp_path,
            input=input,
            approve=approve,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=60,
        )

    return run


def found(done, kind):
    return [event for event in done.receipt.events if event.kind == kind]
