"""Chaining through the caller's own proxy."""

import pytest

from jail.gateway.proxies import Proxies
from jail.gateway.refusal import Unreachable
from tests.gateway import servers


@pytest.fixture
def proxy(cleanup, monkeypatch):
    proxy = cleanup.enter_context(servers.CompanyProxy())
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
    return proxy


@pytest.mark.parametrize("key", ["allow_hosts", "http"])
def test_allowed_requests_go_through_the_proxy(attach, secure, proxy, key):
    inside = attach(**{key: [f"api.test:{secure.port}"]}, resolve={})
    assert inside.request(secure).status == 200
    (head,) = proxy.heads
    assert head.startswith(f"CONNECT api.test:{secure.port} ")
    assert "Proxy-Authorization: Basic bWU6cEBzcw==" in head
    assert "proxy-authorization" not in secure.seen[0].headers
    assert not any("proxy" in name.lower() for name in inside.gateway.env)


def test_denied_requests_never_reach_it(attach, secure, proxy, resolver):
    resolver.known["inner.test"] = "127.0.0.1"
    rules = [f"GET api.test:{secure.port}", f"inner.test:{secure.port}"]
    inside = attach(http=rules, resolve={})
    assert inside.lookup("other.test") is None
    assert inside.request(secure, "POST").status == 403
    assert inside.request(secure, host="inner.test").status == 403
    assert proxy.connections == 0


def test_pins_and_localhost_go_direct(attach, web, proxy):
    inside = attach(allow_hosts=[f"api.test:{web.port}", f"localhost:{web.port}"])
    assert inside.request(web).status == inside.request(web, host="127.0.0.1").status == 200
    assert proxy.connections == 0


def test_no_proxy(attach, secure, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "example.com, .test")
    response = attach(http=[f"api.test:{secure.port}"], resolve={}).request(secure)
    assert b"does not resolve" in response.body
    assert proxy.connections == 0


def test_plain_http_uses_http_proxy(attach, web, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
    assert attach(http=[f"api.test:{web.port}"], resolve={}).request(web, path="/a").status == 200
    assert proxy.heads[0].startswith(f"GET http://api.test:{web.port}/a ")


def test_a_proxy_behind_tls(attach, secure, world, cleanup, monkeypatch):
    proxy = cleanup.enter_context(servers.CompanyProxy(world.context_for("127.0.0.1")))
    monkeypatch.setenv("HTTPS_PROXY", f"https://127.0.0.1:{proxy.port}")
    for key in ("http", "allow_hosts"):
        assert (
            attach(**{key: [f"api.test:{secure.port}"]}, resolve={}).request(secure).status == 200
        )
    assert len(proxy.heads) == 2


def test_a_refusal_by_the_proxy_is_named(attach, secure, proxy):
    proxy.status = 407
    response = attach(http=[f"api.test:{secure.port}"], resolve={}).request(secure)
    assert response.status == 502 and b"status 407" in response.body


@pytest.mark.parametrize(
    ("entry", "name", "exempt"),
    [
        ("*", "a.test", True),
        ("a.test", "b.a.test", True),
        ("*.a.test", "b.a.test", True),
        ("A.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("a.test", "ba.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("[fd00::1]", "fd00::1", True),
    ],
)
def test_no_proxy_entries(entry, name, exempt):
    proxies = Proxies({"HTTPS_PROXY": "proxy.test:3128", "no_proxy": entry})
    assert (proxies.tunnel(name, 443) is None) == exempt


@pytest.mark.parametrize("url", ["socks5://me:hidden@p.test:1", "http://me:hidden@p.test:x", "//"])
def test_an_unusable_proxy_fails_closed_and_is_not_quoted(url):
    with pytest.raises(Unreachable) as raised:
        Proxies({"HTTPS_PROXY": url}).tunnel("a.test", 443)
    assert "hidden" not in str(raised.value)
