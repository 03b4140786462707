"""How the flags of a command amend a sandbox's stored policy."""

import json

from tests.support import pyjail


def test_repeatable_flags_add_and_a_file_replaces(ws, state, outside, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary")
    (ws / "one").write_text("1")
    (ws / "two").write_text("2")
    receipt = outside / "receipt.json"

    def run(*flags):
        command = ("sh", "-c", "echo $A$B$C")
        done = pyjail("exec", "--sandbox", "s", "--receipt", str(receipt), *flags, "--", *command)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), json.loads(receipt.read_text())["policy"]

    secret = ("--secret", "TOKEN@api.example.com")
    run(
        *("--env", "A=1", "--env", "B=1", "--allow-host", "a.example.com", "--hide", "one"),
        *("--rlimit", "nofile=200", "--http", "GET api.example.com/v1/*", *secret),
    )
    said, policy = run(
        *("--env", "B=2", "--allow-host", "b.example.com", "--hide", "two"),
        *("--rlimit", "stack=8M", *secret),
    )
    assert said == "12"
    # The secret's host stays under its http rule, and is not allowed outright.
    assert policy["allow_hosts"] == ["a.example.com", "b.example.com"]
    assert policy["secrets"]["TOKEN"]["hosts"] == ["api.example.com"]
    assert policy["hide"] == ["one", "two"]
    assert policy["rlimits"].keys() == {"core", "nofile", "stack"}

    (outside / "less.toml").write_text('env = []\nallow_hosts = ["b.example.com"]')
    said, policy = run("--policy", str(outside / "less.toml"), "--env", "C=3")
    assert (said, policy["allow_hosts"], policy["hide"]) == ("3", ["b.example.com"], ["one", "two"])
