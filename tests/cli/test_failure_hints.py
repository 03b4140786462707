import pytest

from jail.cli.ordinary_failures import is_ordinary
from tests.support import pyjail


def test_a_failure_with_no_known_cause_names_learn(ws, outside):
    (outside / "file").write_text("x")
    (ws / "script").write_text(f"cat {outside}/file")
    assert "pyjail learn" in pyjail("exec", "--", "sh", "script").stderr
    named = pyjail("exec", "--", "cat", outside / "file").stderr
    assert f"--read {outside}/file" in named and "pyjail learn" not in named
    assert pyjail("exec", "--", "false").stderr == ""


def test_a_credential_is_not_suggested_as_a_grant(ws, outside):
    (outside / ".netrc").write_text("x")
    said = pyjail("exec", "--runner", "jail", "--", "cat", outside / ".netrc").stderr
    assert "`secrets`" in said and "--read" not in said


@pytest.mark.parametrize(
    ("line", "cause"), [("#!/bin/sh\r\n", "carriage return"), ("#!/no/sh\n", "not on this machine")]
)
def test_a_broken_script_is_not_blamed_on_the_jail(ws, line, cause):
    (ws / "script").write_text(line)
    (ws / "script").chmod(0o755)
    assert cause in pyjail("exec", "--", "./script").stderr


@pytest.mark.parametrize(
    ("argv", "status", "expected"),
    [
        (["grep", "x", "f"], 1, True),
        (["grep", "x", "f"], 2, False),
        (["uv", "run", "python3", "-m", "pytest"], 1, True),
        (["pytest"], 2, False),
        (["npm", "test"], 1, True),
        (["npm", "test"], 127, False),
        (["sh", "-c", "echo; exit 3"], 3, True),
        (["sh", "-c", "cat $F || exit 3"], 3, False),
        (["python", "-c", "import sys; sys.exit(3)"], 3, True),
        (["python", "-c", "import sys; sys.exit(3)"], 1, False),
        (["env"], 1, False),
    ],
)
def test_ordinary_failures(argv, status, expected):
    assert is_ordinary(argv, status) is expected
