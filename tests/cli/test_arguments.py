"""`pyjail exec` is parsed without click, and has to mean what its help and usage errors say."""

import random

import click
import pytest

from jail.cli.arguments import EXEC_OPTIONS, parse_exec
from jail.cli.exec_command import exec_command
from jail.cli.options import take_given
from tests.support import pyjail

ODD_WORDS = "-- - --- -qy -yq -qx -q=1 -h --help --mem --=x --quiet= true a=b".split()


def by_click(words):
    try:
        values = exec_command.make_context("exec", list(words), help_option_names=[]).params
        return list(values["command"]), take_given(EXEC_OPTIONS, values)
    except click.UsageError:
        return None


def test_the_parser_agrees_with_click():
    flags = [flag for option in EXEC_OPTIONS for flag in option.flags]
    repeated = {option.name for option in exec_command.params if option.multiple}
    chance, accepted = random.Random(0), 0
    for _ in range(600):
        some = [*chance.sample(flags, 3), "--policy"]
        choices = [*some * 3, *(f"{flag}={v}" for flag in some for v in ("", "a=b")), *ODD_WORDS]
        words = chance.choices([*choices, "", "word"], k=chance.randrange(6))
        words += chance.choice([[], ["true"], ["--", "ls", "-l"]])
        if parsed := parse_exec(words):
            command, given = parsed
            parsed = command, {n: v if n in repeated else v[-1:] for n, v in given.items()}
            accepted += 1
        assert parsed == by_click(words), words
    assert 100 < accepted < 500


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--memroy 1G true", "--memory"),
        ("--timeout", "requires an argument"),
        ("--quiet", "Missing argument"),
        ("--policy a --policy b true", "only once"),
    ],
)
def test_a_usage_error_points_to_the_help(ws, words, message):
    done = pyjail("exec", *words.split())
    assert done.returncode == 125
    assert message in done.stderr and done.stderr.endswith(" --help`\n")


def test_the_launcher_is_forked_before_the_policy_file_is_read(ws, monkeypatch):
    from jail.cli import execute

    steps = []
    monkeypatch.setattr(execute, "_fork_launcher", lambda: steps.append("fork"))
    monkeypatch.setattr(execute, "read_policy", lambda given: steps.append("read") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        execute.execute(["true"], {"policy_file": ["policy.toml"]})
    assert steps == ["fork", "read"]
