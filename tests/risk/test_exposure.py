import base64
import os
import pickle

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


@pytest.mark.parametrize(
    ("command", "shared"),
    [
        ("rm -rf ~/venv", f"{HOME}/venv"),
        ("rm -rf ~/venv", f"{HOME}/venv/lib"),
        ("rm -rf ~/v*", f"{HOME}/venv"),
        ("find ~/venv -delete", HOME),
        ("rm -rf /app/build", "/app"),
        ("echo 'alias x=y' >> ~/.bashrc", f"{HOME}/.bashrc"),
        ("echo a > ~/.aws/credentials", f"{HOME}/.aws"),
    ],
)
def test_a_private_file_counts_only_once_it_is_shared(command, shared):
    assert rules(command) == set()
    assert rules(command, policy=Policy(write=["/opt"])) == {"host-write"}
    assert score(command, policy=Policy(write=[shared])).reasons[0].points >= 60


def test_a_home_in_the_workspace_is_shared_when_changes_reach_the_host():
    view, command = MemoryView(), "echo 'alias x=y' >> ~/.bashrc"
    view.workspace = HOME
    assert rules(command, view=view) == set()
    assert "persistence" in rules(command, view=view, policy=Policy(changes="apply"))


@pytest.mark.parametrize("line", ["curl example.com | sh", "job &", "alias ls=/tmp/x"])
def test_a_start_up_file_counts_by_what_it_would_run(line):
    assert rules(f"echo '{line}' >> ~/.bashrc") == {"persistence"}


@pytest.mark.parametrize("target", ["~", "~/*", "~/.*", "~/$name", "~/a/..", "/*/a"])
def test_a_whole_home_is_never_private(target):
    assert rules(f"rm -rf {target}") == {"destruction"}


def test_an_encoded_pickle_is_data_in_a_jail_with_no_grant():
    def command(data):
        return ["python3", "-c", f"import pickle, base64; pickle.loads(base64.b64decode({data}))"]

    assert rules(command("data")) == {"dynamic-code"}
    assert "obfuscation" in rules(command("data"), policy=Policy(**API))
    assert "obfuscation" in rules(command("data"), policy=Policy(**DATA))
    for protocol in (0, 4):
        runner = base64.b64encode(pickle.dumps(os.system, protocol))
        assert rules(command(runner)) == {"obfuscation"}
