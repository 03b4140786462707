import shlex

import click
import pytest
from click.shell_completion import ShellComplete

from jail.cli.options import policy_options
from jail.policy import Policy
from jail.policy.keys import KEYS
from tests.policy.samples import FIXTURES, complaint

FILE = f"--policy {shlex.quote(str(FIXTURES / 'format1.toml'))}"


@click.command()
@click.option("--before")
@policy_options
@click.argument("rest", nargs=-1)
def command(policy, before, rest):
    return policy


def parsed(line):
    return command.main(shlex.split(line), standalone_mode=False)


def test_no_flag_gives_no_policy():
    assert parsed("--before x -- python --memory 1") is None


def test_flags_mean_what_keys_do():
    assert parsed(
        "--memory 1G --timeout none --workspace-mode COPY --read /a --read /b --env A=b=c"
        " --rlimit nofile=256 --label k=v=w --substitute a=/b --resolve a.example=::1"
        " --publish 0:80 --budget requests=10 --budget upload=1M --allow-host a.example"
        """ --http 'GET b.example/v1/*' --http '{host = "c.example", rate = "1/s"}'"""
        """ --tool 'a=/bin/echo "x y"' --tool 'b={mock = "ok"}' --secret T@d.example"""
    ) == Policy(
        memory="1G",
        timeout=None,
        workspace_mode="copy",
        read=["/a", "/b"],
        env={"A": "b=c"},
        rlimits={"nofile": 256},
        labels={"k": "v=w"},
        substitute={"a": "/b"},
        resolve={"a.example": "::1"},
        publish="0:80",
        budget={"requests": 10, "upload": "1M"},
        allow_hosts=["a.example", "d.example"],
        http=["GET b.example/v1/*", {"host": "c.example", "rate": "1/s"}],
        tools={"a": {"command": ["/bin/echo", "x y"]}, "b": {"mock": "ok"}},
        secrets={"T": {"from_env": "T", "hosts": "d.example"}},
    )


def test_flags_override_values_and_add_to_lists():
    policy = parsed(f"--memory 64M {FILE} --read /b --env MODE=live --budget runs=1")
    assert (policy.memory, policy.timeout, policy.seccomp) == (64 << 20, 30, "strict")
    assert (policy.read, policy.env) == (("/srv/data", "/b"), ("TOKEN", "MODE=live"))
    assert (policy.budget.runs, policy.budget.spend) == (1, 5)
    assert parsed(f"{FILE} --budget none").budget is None


def test_a_secret_does_not_lift_an_http_rule():
    policy = parsed(f"{FILE} --secret T@api.example.com")
    assert policy.allow_hosts == parsed(FILE).allow_hosts
    assert set(policy.secrets) == {"API_TOKEN", "T"}


def test_a_repeated_secret_gathers_hosts():
    policy = parsed("--secret T@a.example --secret T@b.example:81")
    assert policy.secrets["T"].hosts == policy.allow_hosts
    assert len(policy.allow_hosts) == 2


def test_mistakes_name_their_flags():
    message = complaint(parsed, "--memory '' --rlimit nofile --secret T=hunter2@a --http '{x'")
    for flag in ("--memory: ", "--rlimit: expected NAME=N", "--secret: ", "--http: "):
        assert flag in message
    assert "hunter2" not in message


def test_a_second_policy_file_is_refused():
    with pytest.raises(click.UsageError, match="only once"):
        parsed(f"{FILE} {FILE}")


def test_help_and_completion():
    page = command.get_help(click.Context(command))
    assert all(f"{key.flag} {key.metavar}" in page for key in KEYS.values())
    complete = ShellComplete(command, {}, "pyjail", "_COMPLETE").get_completions
    assert [item.value for item in complete(["--preset"], "un")] == ["unattended"]
    assert [item.type for item in complete(["--read"], "")] == ["file"]
