"""The pure functions, with examples and with seeded mutations."""

import contextlib
import fnmatch
import posixpath
import random
import shlex
import ssl
import urllib.parse

import pytest

from jail.gateway import addresses, paths, routes, sniff
from jail.gateway.hint import hint
from jail.gateway.refusal import Refusal
from jail.launcher import dns
from jail.policy import Policy
from jail.receipt import Event
from tests.gateway.conftest import query

NOT_PUBLIC = """
    127.0.0.1 127.1 2130706433 0x7f000001 0177.0.0.1 0 0.0.0.0 10.1.2.3 012.1.2.3 172.16.0.1
    172.31.255.255 192.168.1.1 169.254.169.254 0xa9.0xfe.0xa9.0xfe 100.100.100.200 168.63.129.16
    192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 [::1] 0:0:0:0:0:0:0:1 fe80::1
    fe80::1%eth0 FE80::1 fec0::1 fc00::1 fd00:ec2::254 ff02::1 ::ffff:127.0.0.1 ::ffff:7f00:1
    ::ffff:169.254.169.254 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
    2002:7f00:1:: 2002:a9fe:a9fe::1 2001::1 2001:db8::1 example.com 1.2.3.4.5
""".split()
PUBLIC = (
    "11.0.0.1 172.32.0.1 100.128.0.1 2600::1 ::ffff:11.0.0.1 64:ff9b::b00:1 2002:b00:1::".split()
)


def test_private_addresses_in_every_spelling():
    assert [text for text in [*NOT_PUBLIC, ""] if addresses.is_public(text)] == []
    assert [text for text in PUBLIC if not addresses.is_public(text)] == []


def mutations(data, count):
    chance = random.Random(data[:1])
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(changed) + 1)
            changed[at : at + chance.choice([0, 1, 1, 1, 50])] = chance.randbytes(
                chance.randrange(3)
            )
        yield bytes(changed)


def test_dns_mutations_give_a_faithful_question_or_an_error():
    parsed = 0
    for packet in [b"", b"\0", *mutations(query("Files.example.com"), 5000)]:
        assert len(dns.answer(packet, dns.FORMAT_ERROR)) == 12
        with contextlib.suppress(ValueError):
            question = dns.parse(packet)
            assert question.name.isascii() and question.name.isprintable()
            assert packet[12:].startswith(question.wire)
            parsed += 1
    assert 100 < parsed < 4900


def test_dns_names_are_unambiguous():
    assert dns.parse(query("a.b.test").replace(b"\1a\1b", b"\3a.b")).name == "a\\046b.test"
    for packet in (query("a" * 64), query(".".join(["a" * 60] * 5)), query("a")[:12] + b"\xc0\x0c"):
        with pytest.raises(ValueError):
            dns.parse(packet)


def hello_for(name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def test_the_server_name_is_found_however_the_hello_is_split():
    whole = hello_for("API.test")
    parts = [whole[at : at + 40] for at in range(7, len(whole), 40)]
    split = b"".join(whole[:3] + len(part).to_bytes(2) + part for part in [whole[5:7], *parts])
    for data in (whole, split):
        assert sniff.server_name(sniff.client_hello(data)) == "api.test"
        assert all(sniff.client_hello(data[:end]) is None for end in range(len(data)))
    assert sniff.server_name(sniff.client_hello(hello_for(None))) is None


def test_two_server_names_are_refused():
    name = b"\0\0\0\6\0\4\0\0\1a"
    start = bytes(34) + b"\0\0\2\0\0\1\0"
    assert sniff.server_name(start + b"\0\x0a" + name) == "a"
    with pytest.raises(ValueError):
        sniff.server_name(start + b"\0\x14" + name * 2)


def test_tls_mutations_give_a_name_or_an_error():
    names = set()
    for data in mutations(hello_for("api.test"), 5000):
        with contextlib.suppress(ValueError):
            if (hello := sniff.client_hello(data)) and (name := sniff.server_name(hello)):
                assert name.encode() in hello.lower()
                names.add(name)
    assert "api.test" in names


@pytest.mark.parametrize(
    ("start", "is_http"),
    [
        (b"GET / HTTP/1.1\r\n", True),
        (b"\r\nget http://a/ HTTP/1.0\n", True),
        (b"GET /" + b"a" * 2000, True),
        (b"GET /key\r\n", False),
        (b"PRI * HTTP/2.0\r\n", False),
        (b"CONNECT a.test:443 HTTP/1.1\r\n", True),
        (b"SSH-2.0-x\r\n", False),
    ],
)
def test_what_counts_as_http(start, is_http):
    assert sniff.is_http(start) == is_http


def rules_for(*given):
    return routes.Routes(Policy(http=given)).rules(routes.Destination("a.test", 443))


def chosen(rules, target):
    path, _, question = target.partition("?")
    try:
        return routes.choose(rules, "GET", paths.canonical(path), question).given.path
    except Refusal as refusal:
        return refusal.status


@pytest.mark.parametrize(
    ("target", "outcome"),
    [
        ("/v1/@scope%2fname", "/v1/*"),
        ("/v1/a//b;c=d/100%25", "/v1/*"),
        ("/v1/%70aid/x", "/v1/paid/*"),
        ("/caf%c3%a9", "/café"),
        ("/find?q=1", "/find?q=*"),
        ("/find?r=1", 403),
        ("/v1", 403),
        ("/v1/%2E%2e/admin", 403),
        ("//v1/a", 403),
        ("/v1/..%2fadmin", 400),
        ("/v1/..\\admin", 400),
        ("/v1/..;/admin", 400),
        ("/v1/%252e%252e/admin", 400),
        ("/v1/%2525252e", 400),
        ("/v1/a%00", 400),
        ("/v1/%zz", 400),
        ("/v1/paid%2Fx", 400),
        ("/v1//paid/x", 400),
    ],
)
def test_which_rule_a_path_gets(target, outcome):
    rules = rules_for("a.test/v1/paid/*", "a.test/v1/*", "a.test/café", "a.test/find?q=*")
    assert chosen(rules, target) == outcome


def test_no_permitted_path_leaves_its_prefix_under_any_decoding():
    chance, rules, passed = random.Random(4), rules_for("a.test/v1/*"), 0
    words = ["/", "/", ".", "..", "%2e", "%2F", "%5c", "\\", "%25", "2e", ";", "a", "v1"]
    for _ in range(5000):
        given = "/v1/" + "".join(chance.choices(words, k=chance.randint(1, 7)))
        if chosen(rules, given) == "/v1/*":
            path = paths.canonical(given)
            assert paths.canonical(path) == path
            for _ in range(4):
                assert (posixpath.normpath(path.replace("\\", "/")) + "/").startswith("/v1/")
                path = urllib.parse.unquote(path)
            passed += 1
    assert passed > 1000


def test_patterns_agree_with_fnmatch():
    chance = random.Random(5)
    for _ in range(3000):
        pattern, path = ("".join(chance.choices(s, k=chance.randrange(6))) for s in ("a/*", "a/"))
        assert paths.matches(pattern, path) == fnmatch.fnmatchcase(path, pattern)


def denied(kind, target, cause):
    return Event(0, kind, target, False, 1, {"cause": cause})


def test_hints_are_safe_to_paste():
    for target in ("*.com", "a;rm", "$(x).test", "-x", "a\n", "\x1b[2J", "1.0.0.127.in-addr.arpa"):
        assert hint([denied("dns", target, "unlisted")]) is None
    for path in ("/*", "/a'b", "/a b", "/`x`"):
        assert hint([denied("http", f"GET https://a.test{path}", "rule")]) is None
    flags = hint([denied("http", "PUT https://a.test/x", "rule")] * 2)
    assert shlex.split(flags) == ["--http", "PUT a.test/x"]
    assert hint(denied("dns", f"n{n}.test", "unlisted") for n in range(9)).count("--") == 3
    assert hint([Event(0, "syscall", "mount", False), Event(0, "dns", "a.test", True)]) is None
