"""Ways round a rule, a budget or a secret that need no fault in the jail, only a plain server."""

import asyncio
import http.server
import threading

import pytest

from jail.gateway import dial
from jail.gateway.refusal import Refusal
from tests.support import jailed, python

CLIENT = r"""
import contextlib, socket, sys, time
def ask(request, wait=0):
    with contextlib.suppress(OSError):
        s = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        time.sleep(wait); s.sendall(request); s.shutdown(1)
        print(s.makefile("rb").read())
def get(path, more=b"", body=b""):
    ask(b"GET " + path + b" HTTP/1.1\r\nHost: localhost\r\n" + more + b"\r\n" + body)
"""


class Lenient(http.server.BaseHTTPRequestHandler):
    """Keeps connections alive, reads no body, and ends its answer with the path."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        self.server.connections += 1
        super().setup()

    def do_GET(self):
        self.server.seen.append(self.command)
        body = b"no such page: " + self.path.encode()
        self.wfile.write(b"HTTP/1.1 404 X\r\nContent-Length: %d\r\n\r\n" % len(body) + body)

    do_DELETE = do_GET


@pytest.fixture
def web(ws):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Lenient) as server:
        server.seen, server.connections = [], 0
        server.host = f"localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run(web, code, **keys):
    return jailed(python(CLIENT + code, web.server_port), keys=keys, check=True).stdout


def test_chunk_borders_do_not_confirm_a_guess_at_a_secret(web):
    secrets = {"K": {"value": "canary-7f3a9", "hosts": [web.host]}}
    assert "/cana" in run(web, 'get(b"/cana")', allow_hosts=[web.host], secrets=secrets)


def test_the_upgrade_header_counts_as_upload(web):
    code = r'get(b"/", b"Upgrade: " + b"a" * 60000 + b"\r\n")'
    assert " 429 " in run(web, code, allow_hosts=[web.host], budget={"upload": 1000})


def test_a_connection_that_was_dialled_stays_paid_for(web):
    code = r'for _ in range(3): ask(b"GET / HTTP/1.1\r\n\r\n", 0.2)'
    run(web, code, allow_hosts=[web.host], budget={"requests": 1})
    assert web.connections <= 1


def test_a_body_that_the_server_leaves_unread_is_no_request(web):
    code = (
        r'body = b"DELETE /admin HTTP/1.1\r\n\r\n"' + "\n"
        r'get(b"/v1/x", b"Content-Length: %d\r\n" % len(body), body); time.sleep(0.2)'
    )
    run(web, code, http=[{"host": web.host, "methods": ["GET"], "path": "/v1/*"}])
    assert web.seen == ["GET"]


def test_one_slow_name_leaves_the_others_checked(monkeypatch):
    async def look_up(name):
        if name == "slow.test":
            await asyncio.sleep(60)
        return ["10.0.0.7"]

    monkeypatch.setattr(dial, "_look_up", look_up)
    monkeypatch.setattr(dial, "_LOOKUP_TIME_BEHIND_PROXY", 0.05)
    dialer = dial.Dialer({}, ())
    asyncio.run(dialer._check_behind_proxy("slow.test"))
    with pytest.raises(Refusal):
        asyncio.run(dialer._check_behind_proxy("inner.test"))
