"""A mask stops no run from starting, and a command that fails on one is told so."""

import os

import pytest

from tests.support import pyjail

pytestmark = pytest.mark.usefixtures("state")


@pytest.fixture
def secret(ws):
    (ws / "api").mkdir()
    (ws / "api/.env").write_text("KEY=canary\n")
    return ws / "api/.env"


@pytest.mark.parametrize("argv", [["grep", "KEY", "api/.env"], ["sh", "-c", "echo >api/.env"]])
def test_the_hint_names_the_flag_that_shows_the_file(secret, argv):
    assert f"--read {secret}" in pyjail("exec", "--", *argv).stderr
    assert "canary" in pyjail("exec", "--read", secret, "--", "cat", secret).stdout


@pytest.mark.parametrize("script", ["rm -rf api", "git init -q && git clean -fdx"])
def test_a_removal_that_fails_names_the_mask(secret, script):
    assert f"{secret} is masked" in pyjail("exec", "--", "sh", "-c", script).stderr


def test_another_failure_does_not_blame_a_mask(secret):
    assert "masked" not in pyjail("exec", "--", "grep", "-r", "absent", "api").stderr


def test_a_private_folder_with_a_credential_does_not_stop_the_run(ws, outside):
    private = outside / "private"
    (private / "app").mkdir(parents=True)
    (private / "app/.env").write_text("KEY=canary\n")
    (outside / "control").write_text("KEY=visible\n")
    private.chmod(0o700)
    if os.geteuid() == 0:
        os.chown(private, 12345, 12345)
    done = pyjail("exec", "--read", outside, "--", "grep", "-rhs", "KEY", outside)
    assert done.stdout == "KEY=visible\n", done.stderr


@pytest.mark.parametrize("way", [("--workspace-mode", "copy"), ("--sandbox", "moved")])
def test_a_mask_in_a_renamed_folder_is_no_change(ws, state, way):
    (ws / "api").mkdir()
    secrets = {".env": "TOKEN=canary\n", ".npmrc": "fund=false\n_authToken=canary\n"}
    for name, text in {**secrets, "app.py": "code"}.items():
        (ws / "api" / name).write_text(text)
    assert pyjail("exec", *way, "--", "true").returncode == 0
    script = "mv api server && mkdir own && touch own/.env"
    assert pyjail("exec", *way, "--changes", "apply", "--", "sh", "-c", script).returncode == 0
    assert [path.name for path in (ws / "server").iterdir()] == ["app.py"]
    assert {path.name: path.read_text() for path in (ws / "api").iterdir()} == secrets
    assert (ws / "own/.env").exists()
