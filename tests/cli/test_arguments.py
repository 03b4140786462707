"""`pyjail exec` is parsed without click, and has to mean what its help and usage errors say."""

import json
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


def test_a_run_that_cannot_be_planned_still_gets_its_receipt(ws, outside):
    done = pyjail("exec", "--read", str(outside / "gone"), "--receipt", str(outside / "r"), "true")
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert json.loads((outside / "r").read_text())["reason"] == "error"


def test_the_program_cannot_read_the_options_from_the_jails_other_processes(ws):
    script = "cat /proc/[0-9]*/cmdline; true"
    done = pyjail("exec", "--label", "note=canary", "--", "sh", "-c", script)
    assert "cmdline" in done.stdout and "canary" not in done.stdout
