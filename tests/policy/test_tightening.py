import pytest

from jail.policy import Policy
from jail.policy.tightening import tighten
from tests.policy.samples import EVERY_KEY, complaint

MOCKED = {"host": "pay.example.com", "mock": {}}
BASE = Policy(
    read=["/srv/data", "/srv/out/config"],
    write="/srv/out",
    hide="*.pem",
    env="PASSED",
    rlimits={"nofile": 256},
    allow_hosts="*.example.com",
    resolve={"db.example.com": "10.0.0.7"},
    http=[MOCKED, "GET example.org"],
    budget={"requests": 10, "runs": 5},
)


@pytest.mark.parametrize(
    "keys",
    [
        {"memory": "1G", "cpus": 1, "confirm_at": 5, "escalate_at": 10},
        {"read": "/srv/out/config"},
        {"read": [], "write": []},
        {"allow_hosts": ["a.example.com:443", "*.b.example.com"]},
        {"http": [MOCKED]},
        {"allow_hosts": [], "http": [], "resolve": {}},
        {"workspace_mode": "empty", "changes": "discard", "seccomp": "strict", "audit": "full"},
        {"runner": "container"},
    ],
)
def test_tighter_keys_are_taken(keys):
    assert tighten(BASE, keys) == BASE.replace(**keys) != BASE


def test_entries_are_added_where_dropping_one_would_loosen():
    keys = {"hide": "*.key", "env": "A=1", "rlimits": {"fsize": 1}, "budget": {"requests": 1}}
    policy = tighten(BASE, keys)
    assert (policy.hide, policy.env) == (("*.pem", "*.key"), ("PASSED", "A=1"))
    assert policy.rlimits == {"core": 0, "nofile": 256, "fsize": 1}
    assert (policy.budget.requests, policy.budget.runs) == (1, 5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory", "3G"),
        ("timeout", None),
        ("escalate_at", 61),
        ("workspace", "/srv"),
        ("workspace_mode", "direct"),
        ("changes", "apply"),
        ("read", ["/srv/data/link", "/srv/out/config"]),
        ("read", "/srv/data"),
        ("write", "/srv"),
        ("substitute", {"a": "/srv/private"}),
        ("env", "OTHER"),
        ("rlimits", {"core": 1}),
        ("rlimits", {"nofile": None}),
        ("seccomp", "/srv/profile.json"),
        ("allow_hosts", "example.com"),
        ("allow_hosts", "*.com"),
        ("allow_hosts", "a.example.com:22"),
        ("resolve", {}),
        ("resolve", {"db.example.com": "10.0.0.8"}),
        ("publish", 80),
        ("http", "GET example.org"),
        ("http", [MOCKED, "example.org"]),
        ("secrets", {"T": {"from_env": "T", "hosts": "a.example.com"}}),
        ("tools", {"t": {"command": "true"}}),
        ("budget", None),
        ("runner", "jail"),
        ("fallback", "landlock"),
        ("runtime", "runc"),
        ("image", "debian"),
        ("audit", "off"),
    ],
)
def test_looser_keys_are_refused(name, value):
    assert complaint(tighten, BASE, {name: value}).endswith(f": {name}: would loosen it")


def test_every_loosened_key_is_named():
    message = complaint(tighten, Policy(), {"network": "host", "disk": "2G", "cpus": 1})
    assert message.endswith("disk: would loosen it; network: would loosen it")


def test_a_preset_is_judged_by_its_values():
    assert tighten(Policy(), {"preset": "unattended"}).seccomp == "strict"
    assert "workspace_mode: would loosen it (through preset" in complaint(
        tighten, Policy(), {"preset": "supervised"}
    )


def test_the_same_keys_again_change_nothing():
    assert tighten(Policy(**EVERY_KEY), EVERY_KEY) == Policy(**EVERY_KEY)


def test_bad_keys():
    assert "did you mean 'memory'" in complaint(tighten, BASE, {"memroy": 1})
    assert "expected a table" in complaint(tighten, BASE, ["memory"])
