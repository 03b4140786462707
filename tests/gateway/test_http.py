"""Rules, mocks, rates and budgets, and the HTTP features that must survive them."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import ssl

import pytest

from jail import errors
from jail.gateway import exchange, rates
from jail.gateway.authority import Authority
from jail.gateway.gateway import Gateway
from jail.gateway.hint import hint
from jail.policy import Policy
from tests.gateway import servers
from tests.gateway.conftest import read_all
from tests.support import eventually

pytestmark = pytest.mark.core


@pytest.fixture(params=["web", "secure"])
def server(request):
    return request.getfixturevalue(request.param)


def rule(server, **keys):
    return {"host": f"api.test:{server.port}", **keys}


def test_only_matching_requests_pass(attach, server):
    inside = attach(http=[rule(server, methods=["GET"], path="/v1/*")])
    assert inside.request(server, path="/v1/a?b=c").status == 200
    for method, path in [("POST", "/v1/a"), ("GET", "/v2/a"), ("GET", "/v1/../admin")]:
        response = inside.request(server, method, path)
        assert response.status == 403
        assert f"'GET api.test:{server.port}/v1/*'".encode() in response.body
    assert [seen.path for seen in server.seen] == ["/v1/a?b=c"]
    assert inside.found("http")[0].details == {"status": 200}
    assert hint(inside.events[:4]) == f"--http 'POST api.test:{server.port}/v1/a'"


def test_rules_restrict_a_host_that_is_also_allowed(attach, web):
    inside = attach(allow_hosts=[f"*.test:{web.port}"], http=[rule(web, path="/v1/*")])
    assert inside.request(web, path="/admin").status == 403


def test_a_rule_for_localhost_holds_under_every_spelling(attach, web):
    inside = attach(allow_hosts=[f"127.0.0.1:{web.port}"], http=[f"GET localhost:{web.port}"])
    for host in ("127.0.0.1", "::1"):
        assert [inside.request(web, m, host=host).status for m in ("GET", "PUT")] == [200, 403]


def test_the_path_that_matched_is_the_path_sent(attach, web):
    inside = attach(http=[rule(web, path="/v1/*")])
    assert inside.request(web, path="/x/%2e%2e/%761/./a%2fb").status == 200
    assert web.seen[0].path == "/v1/a%2Fb"


@pytest.mark.parametrize(
    "headers",
    [{"Host": "other.test"}, {"Host": "api.test:1"}, {"X-HTTP-Method-Override": "DELETE"}],
)
def test_headers_cannot_redirect_a_request(attach, server, headers):
    assert attach(http=[rule(server)]).request(server, headers=headers).status == 403
    assert server.seen == []


def test_keep_alive_with_every_kind_of_body(attach, server):
    connection = attach(http=[rule(server)]).http(server)
    data = os.urandom(300_000)
    for body in (None, b"short", data, iter([data[:7], data[7:]])):
        connection.request("POST", "/", body)
        assert json.loads(connection.getresponse().read())["method"] == "POST"
    connection.request("HEAD", "/")
    assert connection.getresponse().read() == b""
    assert [seen.body for seen in server.seen] == [b"", b"short", data, data, b""]
    assert server.connections == 1


def test_every_request_on_a_connection_is_checked(attach, web):
    inside = attach(http=[rule(web, path="/ok")])
    requests = (f"GET {path} HTTP/1.1\r\nHost: api.test\r\n\r\n" for path in ("/ok", "/ok", "/no"))
    reply = inside.raw(web.port, "".join(requests).encode())
    assert (reply.count(b"HTTP/1.1 200"), reply.count(b"HTTP/1.1 403")) == (2, 1)


def test_a_server_that_hung_up_is_dialled_again(attach, server):
    connection = attach(http=[rule(server)]).http(server)
    for path in ("/bye", "/"):
        connection.request("GET", path)
        assert json.loads(connection.getresponse().read())["path"] == path
        assert server.proceed.wait(10)
    assert server.connections == 2


def test_a_cut_response_does_not_look_whole(attach, server):
    with pytest.raises((http.client.IncompleteRead, OSError)):
        attach(http=[rule(server)]).request(server, path="/cut")


def test_expect_continue(attach, web):
    sock = attach(http=[rule(web)]).connect("api.test", web.port)
    head = "PUT / HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 2\r\n"
    sock.sendall(head.encode() + b"Connection: close\r\n\r\n")
    assert sock.recv(1000).startswith(b"HTTP/1.1 100")
    sock.sendall(b"hi")
    assert b'"body": "hi"' in read_all(sock)


def test_an_answer_before_the_whole_upload_arrives(attach, serve):
    def refuse(sock):
        sock.recv(1000)
        sock.sendall(b"HTTP/1.1 413 Big\r\nContent-Length: 0\r\n\r\n")
        read_all(sock)

    server = serve(refuse)
    assert attach(http=[rule(server)]).request(server, "PUT", body=bytes(20 << 20)).status == 413


def test_a_denial_reaches_a_client_that_is_still_sending(attach, server):
    inside = attach(http=[rule(server, methods=["GET"])])
    assert inside.request(server, "PUT", body=bytes(20 << 20)).status == 403


@pytest.mark.parametrize("scrubbed", [False, True])
def test_server_sent_events_are_not_buffered(attach, server, scrubbed):
    secrets = {"KEY": {"value": "data-is-real", "hosts": ["api.test"]}} if scrubbed else {}
    connection = attach(http=[rule(server)], secrets=secrets).http(server)
    connection.request("GET", "/events")
    response = connection.getresponse()
    assert response.read1() == b"data: one\n\n"
    server.proceed.set()
    assert response.read() == b"data: two\n\n"


@pytest.mark.parametrize("scrubbed", [False, True])
def test_websocket(attach, secure, scrubbed):
    secrets = {"KEY": {"value": "a-real-value", "hosts": ["api.test"]}} if scrubbed else {}
    inside = attach(http=[rule(secure)], secrets=secrets)
    token = inside.gateway.env.get("KEY", "no-secret-here")
    sock = inside.tls(secure.port)
    sock.sendall(
        "GET /socket HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        f"Sec-WebSocket-Key: abc\r\nAuthorization: {token}\r\n\r\n".encode()
    )
    with sock.makefile("rb") as file:
        assert file.readline().startswith(b"HTTP/1.1 101")
        assert http.client.parse_headers(file)["Upgrade"] == "websocket"
        assert servers.read_frame(file)[1] + servers.read_frame(file)[1] == token.encode()
        sock.sendall(servers.frame(0x81, b"hello", masked=True))
        assert servers.read_frame(file) == (0x81, b"hello")
    assert (secure.seen[0].headers["authorization"] == "a-real-value") == scrubbed


def test_no_other_upgrade_gets_past_the_rules(attach, web):
    attach(http=[rule(web)]).request(web, headers={"Connection": "Upgrade", "Upgrade": "h2c"})
    assert "upgrade" not in web.seen[0].headers


@pytest.mark.parametrize("fault", ["unknown authority", "other name"])
def test_the_servers_certificate_is_verified(attach, cleanup, world, fault):
    issuer, name = (world, "other.test") if fault == "other name" else (Authority(), "api.test")
    server = cleanup.enter_context(servers.Web(issuer.context_for(name)))
    response = attach(http=[rule(server)]).request(server)
    assert (response.status, server.seen) == (502, [])
    assert b"certificate is not trusted" in response.body


def test_a_client_that_does_not_trust_the_gateway_is_an_event(attach, secure):
    inside = attach(http=[rule(secure)])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLCertVerificationError):
        context.wrap_socket(inside.connect("api.test", secure.port), server_hostname="api.test")
    eventually(lambda: inside.causes() == ["tls"])


def test_a_mock_answers_logs_and_sends_nothing(attach, server, resolver):
    mock = {"status": 201, "json": {"ok": True}}
    inside = attach(http=[rule(server, mock=mock, cost=2)], resolve={})
    response = inside.request(server, "POST", "/charge?to=me", b"amount=5")
    assert (response.status, json.loads(response.body)) == (201, {"ok": True})
    (event,) = inside.found("http")
    assert event.target.endswith(f"://api.test:{server.port}/charge")
    assert event.details == {
        "mock": True,
        "status": 201,
        "query": "to=me",
        "body": "amount=5",
        "size": 8,
    }
    inside.request(server, "POST", body=bytes(1 << 20))
    assert len(inside.found("http")[1].details["body"]) == 16 * 1024
    assert (server.connections, resolver.asked, inside.session.usage()) == (0, [], (2, 0, 4))


def test_rate(attach, web, monkeypatch):
    inside = attach(http=[rule(web, rate="2/m", cost=1)])
    responses = [inside.request(web) for _ in range(3)]
    assert [response.status for response in responses] == [200, 200, 429]
    assert f"'api.test:{web.port}/*' is limited to 2/m".encode() in responses[2].body
    assert 0 < int(responses[2].headers["Retry-After"]) <= 60
    assert inside.session.usage()[::2] == (2, 2)
    now = rates.time.monotonic()
    monkeypatch.setattr(rates, "time", type("Later", (), {"monotonic": lambda: now + 61}))
    assert inside.request(web).status == 200


@pytest.mark.parametrize("budget", [{"requests": 7}, {"spend": 0.7}])
def test_a_budget_is_exact_across_threads_and_jails(attach, web, budget):
    first = attach(http=[rule(web, cost=0.1)], budget=budget)
    jails = [first, attach(first.gateway)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(lambda n: jails[n % 2].request(web).status, range(40)))
    assert (statuses.count(200), statuses.count(429), len(web.seen)) == (7, 33, 7)
    assert sum(inside.session.usage()[0] for inside in jails) == 7
    assert hint(first.events) == f"--budget {next(iter(budget))}=AMOUNT"


def test_the_upload_budget_counts_headers_and_every_kind_of_body(attach, web):
    inside = attach(http=[rule(web)], budget={"upload": 1000})
    assert inside.request(web, "PUT", body=bytes(2000)).status == 429
    assert inside.request(web, headers={"X-Data": "x" * 2000}).status == 429
    assert web.connections == 0
    assert inside.request(web, "PUT", body=iter([bytes(300)] * 9)).status == 429
    assert 700 < inside.session.usage()[1] <= 1000


def test_the_upload_budget_cuts_a_tunnel(attach, serve):
    received = []
    server = serve(lambda sock: [received.append(d) for d in iter(lambda: sock.recv(9999), b"")])
    inside = attach(allow_hosts=[f"api.test:{server.port}"], budget={"upload": 1000})
    sock = inside.connect("api.test", server.port)
    sock.sendall(bytes(1000))
    eventually(lambda: sum(map(len, received)) == 1000)
    sock.sendall(b"x")
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    assert (sum(map(len, received)), inside.causes()) == (1000, ["budget.upload"])


@pytest.mark.parametrize(("rate", "budget"), [("2/m", {}), (None, {"requests": 2})])
def test_a_tightened_policy_gets_no_fresh_budget_or_rate(attach, web, rate, budget):
    keys = {"http": [rule(web, rate=rate)], "budget": budget, "resolve": {"api.test": "127.0.0.1"}}
    parent = Gateway(Policy(**keys), print)
    jails = [attach(Gateway(Policy(**keys), print, parent)) for _ in range(3)]
    assert [inside.request(web).status for inside in jails] == [200, 200, 429]


def test_the_runs_budget():
    gateway = Gateway(Policy(budget={"runs": 50}), print)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outcomes = [pool.submit(gateway.count_run) for _ in range(80)]
    assert sum(isinstance(done.exception(), errors.RefusedError) for done in outcomes) == 30


def test_large_downloads_keep_the_connection_and_their_framing(attach, server, tmp_path):
    (tmp_path / "large").write_bytes(data := os.urandom(3_000_001))
    server.folder = tmp_path
    connection = attach(http=[rule(server)]).http(server)
    for _ in range(2):
        connection.request("GET", "/large")
        assert connection.getresponse().read() == data
    assert server.connections == 1


@pytest.mark.parametrize("excess", [-1, 40])
def test_a_large_body_of_the_wrong_length(attach, serve, excess):
    def answer(sock):
        sock.recv(1000)
        head = b"HTTP/1.1 200 OK\r\nContent-Length: 2000000\r\n\r\n"
        sock.sendall(head + bytes(2_000_000 + excess))

    server = serve(answer)
    connection = attach(http=[rule(server)]).http(server)
    with pytest.raises(OSError) if excess < 0 else contextlib.nullcontext():
        for _ in range(2):
            connection.request("GET", "/")
            assert connection.getresponse().read() == bytes(2_000_000)


def test_a_silent_server_learns_that_the_client_left(attach, serve, monkeypatch):
    monkeypatch.setattr(exchange, "WATCH_EVERY", 0.01)
    received = []
    server = serve(lambda sock: received.append(read_all(sock)))
    with attach(http=[rule(server)]).connect("api.test", server.port) as sock:
        sock.sendall(b"GET /wait HTTP/1.1\r\nHost: api.test\r\n\r\n")
    eventually(lambda: received)
    assert received[0].startswith(b"GET /wait")
