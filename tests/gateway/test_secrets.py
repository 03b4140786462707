import base64
import gzip
import http.client
import io
import json
import random
import zlib

import pytest

from jail import errors
from jail.gateway import scrub, websocket
from jail.gateway.gateway import Gateway
from jail.gateway.refusal import Unreachable
from jail.policy import Policy
from tests.gateway import servers

pytestmark = pytest.mark.core

REAL = "sk-real/Value+0123456789"


@pytest.fixture
def inside(attach, secure, web):
    hosts = [f"api.test:{secure.port}"]
    secrets = {"KEY": {"value": REAL, "hosts": hosts}}
    inside = attach(allow_hosts=[*hosts, f"api.test:{web.port}"], secrets=secrets)
    inside.bearer = {"Authorization": "Bearer " + inside.gateway.env["KEY"]}
    yield inside
    assert REAL not in repr([inside.events, inside.gateway.env, inside.gateway.files])


@pytest.mark.parametrize("path", ["/", "/gzip", "/drip"])
def test_the_value_goes_out_and_never_comes_back(inside, secure, path):
    response = inside.request(secure, path=path, headers=inside.bearer)
    assert secure.seen[0].headers["authorization"] == "Bearer " + REAL
    assert json.loads(response.body)["headers"]["authorization"] == inside.bearer["Authorization"]
    assert REAL not in str(response.headers)
    assert [(e.target, e.details["host"]) for e in inside.found("secret")] == [
        ("KEY", f"api.test:{secure.port}")
    ]


def test_trailers_are_scrubbed(inside, secure):
    sock, stand_in = inside.tls(secure.port), inside.gateway.env["KEY"]
    head = f"GET /drip HTTP/1.1\r\nHost: api.test\r\nAuthorization: {stand_in}\r\n"
    sock.sendall(head.encode() + b"Connection: close\r\n\r\n")
    with sock.makefile("rb") as file:
        assert file.read().endswith(f"X-Trailer: {stand_in}\r\n\r\n".encode())


def test_basic_authentication(inside, secure):
    sent = "Basic " + base64.b64encode(f"me:{inside.gateway.env['KEY']}".encode()).decode()
    response = inside.request(secure, headers={"Authorization": sent})
    assert base64.b64decode(secure.seen[0].headers["authorization"][6:]) == f"me:{REAL}".encode()
    assert (
        response.headers["X-Echo"] == json.loads(response.body)["headers"]["authorization"] == sent
    )


def test_only_headers_are_swapped(inside, secure):
    stand_in = inside.gateway.env["KEY"]
    inside.request(secure, "POST", f"/?key={stand_in}", stand_in)
    assert REAL not in repr(secure.seen)


def test_another_host_gets_only_the_placeholder(inside, web):
    inside.request(web, headers=inside.bearer)
    assert web.seen[0].headers["authorization"] == inside.bearer["Authorization"]
    assert [event.target for event in inside.found("secret", False)] == ["KEY"]


@pytest.mark.parametrize("on_loopback", [True, False])
def test_plain_http_carries_a_secret_only_to_loopback(
    attach, web, cleanup, monkeypatch, on_loopback
):
    monkeypatch.setenv(
        "HTTP_PROXY", f"127.0.0.1:{cleanup.enter_context(servers.CompanyProxy()).port}"
    )
    inside = attach(
        allow_hosts=[f"api.test:{web.port}"],
        secrets={"KEY": {"value": REAL, "hosts": ["api.test"]}},
        resolve={"api.test": "127.0.0.1"} if on_loopback else {},
    )
    inside.request(web, headers={"X-Key": inside.gateway.env["KEY"]})
    assert (web.seen[0].headers["x-key"] == REAL) == on_loopback


@pytest.mark.parametrize("path", ["/brotli", "/broken"])
def test_a_response_that_cannot_be_scrubbed_is_withheld(inside, secure, path):
    response = inside.request(secure, path=path, headers=inside.bearer)
    assert response.status == 502
    assert REAL.encode() not in response.body


def test_a_cut_response_does_not_look_whole_once_rechunked(inside, secure):
    with pytest.raises((http.client.IncompleteRead, OSError)):
        inside.request(secure, path="/cut")


def test_sources(attach, secure, tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_ENV", "first-value")
    (tmp_path / "key").write_text("second-value\n")
    hosts = [f"api.test:{secure.port}"]
    secrets = {
        "A": {"from_env": "FROM_ENV", "hosts": hosts},
        "B": {"from_file": str(tmp_path / "key"), "hosts": hosts},
    }
    inside = attach(allow_hosts=hosts, secrets=secrets)
    inside.request(secure, headers={"X-Both": "{A},{B}".format_map(inside.gateway.env)})
    assert secure.seen[0].headers["x-both"] == "first-value,second-value"


@pytest.mark.parametrize("content", [None, "", f"{REAL}\r\nX-Injected: 1", REAL * 1000])
@pytest.mark.parametrize("source", ["from_env", "from_file"])
def test_a_bad_source_is_one_line_without_the_value(tmp_path, monkeypatch, source, content):
    where = "BAD_SOURCE" if source == "from_env" else str(tmp_path / "key")
    if content is not None:
        monkeypatch.setenv("BAD_SOURCE", content)
        (tmp_path / "key").write_text(content)
    policy = Policy(allow_hosts=["api.test"], secrets={"K": {source: where, "hosts": ["api.test"]}})
    with pytest.raises(errors.PolicyError, match=r"^secret K: [^\n]+$") as raised:
        Gateway(policy, print)
    assert REAL not in str(raised.value)


def pieces(data, chance):
    cuts = sorted(chance.choices(range(len(data) + 1), k=chance.randrange(8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_where_a_stream_is_cut_changes_nothing():
    chance = random.Random(1)
    for _ in range(3000):
        words = [bytes(chance.choices(b"ab", k=chance.randint(1, 5))) for _ in range(3)]
        scrubber = scrub.Scrubber({word: b"<%d>" % number for number, word in enumerate(words)})
        data = bytes(chance.choices(b"abc", k=30))
        clean = b"".join(map(scrubber.feed, pieces(data, chance))) + scrubber.feed(b"", last=True)
        assert clean == scrubber.whole(data)
        assert not any(word in clean for word in words)


def test_common_encodings_are_scrubbed():
    value = REAL.encode()
    scrubber = scrub.Scrubber(dict.fromkeys(scrub.spellings(value), b"#"))
    for echoed in (b"sk-real%2FValue%2B0123456789", b"sk-real\\/Value+0123456789"):
        assert scrubber.whole(echoed) == b"#"
    for lead in range(6):
        clean = scrubber.whole(base64.b64encode(b"x" * lead + value + b"tail"))
        assert b"#" in clean and len(clean) < 20


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, zlib.compress, lambda d: zlib.compress(d, wbits=-15)],
    ids=["gzip", "zlib", "bare"],
)
def test_inflation_is_complete_and_in_small_steps(compress):
    chance = random.Random(2)
    for size in (0, 1, 65536, 65537, 3_000_000):
        data = chance.randbytes(min(size, 500)).ljust(size, b"\0")
        inflater = scrub.Inflater()
        steps = [out for part in pieces(compress(data) * 2, chance) for out in inflater.feed(part)]
        inflater.finish()
        assert b"".join(steps) == data * 2
        assert all(len(step) <= 65536 for step in steps)
    list(inflater.feed(compress(data)[:-3]))
    with pytest.raises(Unreachable):
        inflater.finish()


def test_websocket_messages_survive_any_framing_without_the_secret():
    chance = random.Random(3)
    for _ in range(150):
        message = bytes(chance.choice([0, 100, 65530, 200_000])) + b"secret" + bytes(9) + b"sec"
        parts, wire = pieces(message, chance), b""
        for number, part in enumerate(parts):
            first = (2 if number == 0 else 0) | (0x80 if number == len(parts) - 1 else 0)
            wire += (
                servers.frame(0x89, b"secret") + bytes([first, 127]) + len(part).to_bytes(8) + part
            )
        frames = websocket.FrameScrubber(scrub.Scrubber({b"secret": b"<placeholder>"}))
        output = b"".join(map(frames.feed, pieces(wire, chance)))
        file, data = io.BytesIO(output), []
        while file.tell() < len(output):
            if (frame := servers.read_frame(file))[0] != 0x89:
                data.append(frame)
        assert b"secret" not in output
        assert b"".join(part for _, part in data) == message.replace(b"secret", b"<placeholder>")
        assert [first & 15 for first, _ in data] == [2] + [0] * (len(data) - 1)
        assert [first >> 7 for first, _ in data] == [0] * (len(data) - 1) + [1]


def test_a_compressed_websocket_frame_is_refused():
    with pytest.raises(Unreachable):
        websocket.FrameScrubber(scrub.Scrubber({})).feed(servers.frame(0xC1, b"x"))
