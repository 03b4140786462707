import pytest

from jail.policy import Policy
from tests.risk.support import HOME, MemoryView, rules, score

API = {"allow_hosts": ["api.example.com"]}
SECRET = {"secrets": {"API_TOKEN": {"value": "canary", "hosts": ["api.example.com"]}}}
MOCK = {"host": "pay.example.com", "mock": {"status": 200}}
DATA = {"read": ["/opt"]}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, set()),
        (DATA, set()),
        ({"workspace_mode": "direct"}, {"host-write"}),
        ({"changes": "apply"}, {"host-write"}),
        ({"write": ["/opt"]}, {"host-write"}),
        ({"write": ["/etc"]}, {"host-write", "sensitive-write"}),
        ({"read": ["/etc/shadow"]}, {"credential-grant"}),
        ({"network": "host"}, {"host-network"}),
        ({"publish": ["8000"]}, {"published-port"}),
        (API, {"allowed-host"}),
        (API | SECRET, {"allowed-host", "secret"}),
        (API | DATA, {"allowed-host", "exposure"}),
        (API | {"env": ["DB_PASSWORD"]}, {"allowed-host", "exposure"}),
        (API | {"env": ["KEYBOARD=us"]}, {"allowed-host"}),
        (
            SECRET | {"allow_hosts": ["api.example.com", "other.example.com"]},
            {"allowed-host", "secret", "exposure"},
        ),
        ({"allow_hosts": ["*.example.com"]}, {"wildcard-host"}),
        ({"http": [MOCK]} | DATA, set()),
        ({"tools": {"send": {"mock": "sent"}}} | DATA, set()),
        ({"tools": {"send": {"command": ["/bin/true"], "confirm": True}}}, set()),
        ({"tools": {"send": {"command": ["/bin/true"]}}} | DATA, {"host-tool", "exposure"}),
    ],
)
def test_what_a_policy_adds(keys, expected):
    assert rules(["true"], policy=Policy(**keys)) == expected
    assert score(["true"], policy=Policy(**keys)).score < 60


@pytest.mark.parametrize("way_out", [{"network": "host"}, {"allow_hosts": ["*.example.com"]}])
def test_private_data_with_an_open_way_out_escalates(way_out):
    assert score(["true"], policy=Policy(**way_out, **DATA)).score >= 60
    assert score(["true"], policy=Policy(**way_out), env={"GH_TOKEN": "canary"}).score >= 60
    view = MemoryView()
    view.workspace = HOME
    assert score(["true"], policy=Policy(**way_out), view=view).score >= 60


def test_a_placeholder_is_not_private_data():
    policy = Policy(**API, **SECRET)
    assert score(["true"], policy=policy, env={"API_TOKEN": "placeholder"}).score == 10


@pytest.mark.parametrize("command", ["rm -rf ./*", "rm -rf .git", 'rm -rf "$PWD"'])
def test_wiping_the_workspace_counts_only_when_it_reaches_the_host(command):
    assert score(command).score == 0
    assert 40 <= score(command, policy=Policy(preset="supervised")).score < 60
