import json
import os
import random
from datetime import timedelta
from pathlib import Path

import pytest

from jail import errors
from jail.policy import Policy, restored, stored
from jail.policy.keys import KEYS
from jail.policy.network import HostPattern, HttpRule, Mock, Publish, Rate
from tests.policy.samples import EVERY_KEY, complaint

HOST = HostPattern("example.com")


@pytest.mark.parametrize(
    ("name", "spellings", "expected"),
    [
        ("memory", ["512M", "512m", "512 MB", " 0.5GiB ", "512Mi", 1 << 29, "536870912"], 1 << 29),
        ("memory", [None, "none", "None"], None),
        ("timeout", [90, "90", "90 S", "1.5m", "1m30s", "90000ms", timedelta(seconds=90)], 90.0),
        ("processes", [8, "8", 8.0], 8),
        ("workspace_mode", ["Read-Only", "read_only"], "read-only"),
        ("network", [None, "NONE"], "none"),
        ("fallback", [None, "none"], None),
        ("seccomp", ["Strict"], "strict"),
        ("read", ["/a", Path("/a"), b"/a", ["//a/", "/a/."], {"/a"}], ("/a",)),
        ("hide", ["./*.pem", ".//*.pem"], ("./*.pem",)),
        ("env", [["A=0", "B", "A=1"], {"A": 1, "B": None}], ("A=1", "B")),
        ("rlimits", [{"NOFILE": "9"}, {"RLIMIT_NOFILE": 9}], {"core": 0, "nofile": 9}),
        ("rlimits", [{"core": "unlimited", "as": "1K"}], {"core": None, "as": 1024}),
        ("allow_hosts", ["Example.COM.", "example.com:443,80", HOST], (HOST,)),
        ("allow_hosts", ["*.bücher.example:1"], (HostPattern("*.xn--bcher-kva.example", (1,)),)),
        ("allow_hosts", ["::1", "[0::1]"], (HostPattern("::1"),)),
        ("publish", [80, "80", "80:80"], (Publish(80, 80),)),
        ("http", ["get, PUT example.com/a/*"], (HttpRule(HOST, ("GET", "PUT"), "/a/*"),)),
    ],
)
def test_spellings(name, spellings, expected):
    for spelling in spellings:
        value = getattr(Policy(**{name: spelling}), name)
        assert value == expected
        assert isinstance(value, type(expected))


def rule(**fields):
    return {"host": "example.com", **fields}


BAD = {
    "memory": [0, -1, 512, True, "lots", "1,5G", "2 gigs", "9999T", 10**5000, float("nan"), [1]],
    "disk": [0],
    "timeout": [0, "-1s", float("inf"), "1 week", "1h30", "", False],
    "processes": [0, 1.5, 10**7],
    "cpus": [0, "nan"],
    "refuse_at": [101, -1],
    "rlimits": [{"nofiles": 1}, {"nofile": -1}, {"nofile": 1, "NOFILE": 2}, "nofile=1"],
    "read": ["", "a\0b", "\ud800", "~no-such-user/x", [["/a"]], "x" * 5000, ["/a"] * 10_001],
    "hide": ["../x", "/a/*/../b"],
    "substitute": [{"../x": "/y"}, {"x": None}],
    "env": ["=x", "A B=1", "A=\0", {"A": True}, {"A=B": "1"}, "A=" + "x" * 200_000],
    "seccomp": ["strcit", None],
    "image": ["--privileged", "a b"],
    "labels": [{"": "x"}, {"a": []}],
    "allow_hosts": [
        *("*", "a.*.com", "*example.com", "https://example.com", "10.0.0.0/8", "a b", "a..b"),
        *("example.com:0", "example.com:", "127.1", "0x7f000001", "*.0.0.1", "faß.example"),
    ],
    "resolve": [{"a.example": "b.example"}, {"*.example": "10.0.0.1"}, {"a": {"b": "10.0.0.1"}}],
    "publish": [0, "80:0", "65536", True, ["80:1", "80:2"]],
    "http": [
        *({}, "", "https://example.com/", rule(method="GET"), rule(methods=[]), rule(path="v1")),
        *(rule(path="/a/../b"), rule(rate=10), rule(rate="0/s"), rule(cost=-1)),
        *(rule(mock={"status": 99}), rule(mock={"json": 1, "body": ""})),
        *(rule(mock={"headers": {"A": "1\r\nB: 2"}}), rule(mock={"json": {1}})),
        *(rule(mock={"headers": {"Content-Length": 1}}), rule(mock={"status": 204, "body": "x"})),
    ],
    "secrets": [{"T": {"from_env": "T"}}, {"T": {"hosts": "example.com"}}],
    "tools": [
        *({"../t": {"mock": ""}}, {"t": {}}, {"t": {"command": []}}, {"t": {"function": "f"}}),
        *({"t": {"mock": "", "command": "x"}}, {"t": {"mock": "", "confirm": "no"}}),
    ],
    "budget": [5, {"request": 1}, {"spend": float("nan")}],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_values_name_their_key(name):
    for value in BAD[name]:
        message = complaint(**{name: value})
        assert message.startswith(f"bad policy: {name}")
        assert len(message) < 300


@pytest.mark.parametrize(
    "keys",
    [
        {"env": "A B=hunter2"},
        {"env": {"A": "hunter2\0"}},
        {"env": {"A=hunter2": None}},
        {"secrets": {"T": "hunter2"}},
        {"secrets": {"T": {"value": "hunter2\n", "hosts": "example.com"}}},
        {"allow_hosts": "https://me:hunter2@example.com"},
    ],
)
def test_messages_never_quote_a_private_value(keys):
    assert "hunter2" not in complaint(**keys)


def test_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/[me]")
    (tmp_path / "deep/target").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/target")
    policy = Policy(read=["a", "~/b", "link/../c"], hide="~/*.key", substitute={"x": "y"})
    assert policy.read == (f"{tmp_path}/a", "/home/[me]/b", f"{tmp_path}/deep/c")
    assert policy.hide == ("/home/[[]me]/*.key",)
    assert policy.substitute == {"x": f"{tmp_path}/y"}


def test_a_relative_path_in_a_deleted_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    assert "current folder is gone" in complaint(read="a")
    assert Policy(read="/a").read == ("/a",)


def test_rates_and_mocks():
    (made,) = Policy(http=rule(rate="100 / 5 Min", mock={"json": {"ok": True}})).http
    assert made.rate == Rate(100, 300.0)
    assert made.mock == Mock(200, (("Content-Type", "application/json"),), b'{"ok": true}')


def test_host_matching():
    wild = HostPattern("*.kiwi.example", (443,))
    assert wild.matches("A.b.Kiwi.example.", 443)
    assert wild.matches("a.kiwi.example")
    assert not wild.matches("a.kiwi.example", 80)
    for name in ("kiwi.example", ".kiwi.example", "akiwi.example", "a.\u212aiwi.example"):
        assert not wild.matches(name)
    assert not HOST.matches("a.example.com")


ATOMS = [None, True, 0, 1, -1, 2.5, 1e400, 10**400, b"\xff", "", "none", "1G", "example.com"]
NAMES = "host hosts mock json headers rate command from_env value nofile cpu runs T a.b".split()


def mutated(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.8:
        name = rng.choice([*value, rng.choice(NAMES)])
        return value | {name: mutated(rng, value.get(name))}
    if isinstance(value, list) and value and rng.random() < 0.8:
        return [mutated(rng, rng.choice(value)), *value[1:]]
    if isinstance(value, str) and rng.random() < 0.7:
        cut = rng.randrange(len(value) + 1)
        return value[:cut] + rng.choice("*./:=~[] \0\né\udc80\ud8000e-,") + value[cut:]
    atom = rng.choice(ATOMS)
    return rng.choice([atom, atom, [atom], {rng.choice(NAMES): atom}, {atom: atom}])


def test_any_value_is_refused_or_survives_storage():
    rng, accepted = random.Random(1), 0
    for _ in range(4000):
        name = rng.choice(list(KEYS))
        keys = {"allow_hosts": "a.example.org", name: mutated(rng, EVERY_KEY.get(name))}
        try:
            policy = Policy(**keys)
        except errors.PolicyError as error:
            assert str(error).isprintable()
            continue
        accepted += 1
        assert policy.replace(**{name: getattr(policy, name)}) in {policy}
        assert restored(json.loads(json.dumps(stored(policy), allow_nan=False))) == policy
    assert accepted > 300
