"""Whoever wrote the workspace, or ran in it before, cannot widen what a later run may do."""

import os

import pytest

import jail
from tests.support import PYJAIL, bare, jailed, python, with_own_mounts

J = " ".join(PYJAIL) + " exec --runner jail --"


@pytest.mark.parametrize("key", ["read", "write", "substitute"])
def test_a_symlink_cannot_redirect_a_grant(ws, outside, key):
    (ws / "data").symlink_to(outside)
    for path, refused in ((ws / "data", True), (outside, False)):
        keys = {key: {"place": path} if key == "substitute" else [path]}
        if refused:
            with pytest.raises(jail.PolicyError, match=f"leads to {outside}"):
                jailed("true", keys=keys)
        else:
            assert jailed("true", keys=keys).returncode == 0


def test_a_read_only_path_cannot_be_moved_aside(ws):
    (ws / ".git/hooks").mkdir(parents=True)
    attack = "mv .git aside; mkdir -p .git/hooks; touch .git/hooks/planted"
    jailed(attack, keys={"workspace_mode": "direct", "read": [".git/hooks"]})
    assert os.listdir(ws / ".git/hooks") == []
    bare(attack)
    assert os.listdir(ws / ".git/hooks") == ["planted"]


def test_a_symlinked_env_file_cannot_be_unmasked_for_the_next_run(ws):
    (ws / "production").write_text("canary")
    (ws / ".env").symlink_to("production")
    for _ in range(2):
        assert (
            jailed("cat .env production; rm .env", keys={"workspace_mode": "direct"}).stdout == ""
        )
    assert jailed("cat .env production", keys={"workspace_mode": "copy"}).stdout == ""
    assert jailed("cat .env", keys={"read": [".env"]}).stdout == "canary"


@pytest.mark.parametrize("pattern", ["key", "k*"])
def test_a_hidden_symlink_cannot_be_unmasked_for_the_next_run(ws, pattern):
    (ws / "production").write_text("canary")
    (ws / "key").symlink_to("production")
    for mode in ("direct", "direct", "overlay", "copy"):
        keys = {"workspace_mode": mode, "hide": [pattern]}
        assert jailed("cat key production; rm key", keys=keys).stdout == ""
    assert jailed("cat key").stdout == "canary"


def test_an_archive_cannot_pass_its_parent_off_as_a_repository(tmp_path, ws, outside):
    (outside / "secret").write_text("canary")
    (tmp_path / "objects").mkdir()
    (tmp_path / "worktrees/w").mkdir(parents=True)
    (tmp_path / "worktrees/w/gitdir").write_text(f"{ws}/.git")
    (ws / ".git").write_text("gitdir: ../worktrees/w")
    assert jailed(f"cat {outside}/secret").stdout == ""


def test_a_substitute_cannot_show_the_state_folder(tmp_path, ws, state):
    with pytest.raises(jail.PolicyError, match="which is masked"):
        jailed("true", keys={"substitute": {"/srv/data": tmp_path}})


def test_masks_hold_in_a_grant_with_a_mount_beneath_it(ws, outside):
    done = with_own_mounts(
        f"cd {outside}; mkdir -p private/mount; mount -t tmpfs none private/mount\n"
        "echo canary | tee key private/a private/mount/b > /dev/null; echo shown > file\n"
        f"cd {ws}; $J --read {outside} --hide {outside}/private --hide {outside}/key --"
        f" grep -rh . {outside}"
    )
    assert done.stdout == "shown\n"


def test_a_program_cannot_add_to_the_script_that_a_shell_is_reading(ws):
    # It must not wait for room: nobody else reads the pipe that a jailed program gets.
    probe = "sh -c 'exec 3<&0; echo echo injected | dd oflag=nonblock of=/proc/self/fd/3'"
    assert bare("(cat; sleep 1) | bash", input=f"{probe}\n").stdout == "injected\n"
    assert bare("(cat; sleep 1) | bash", input=f"{J} {probe}\necho next\n").stdout == "next\n"


def test_a_shared_input_pipe_loses_only_what_the_program_reads(ws):
    script = f"{J} true; {J} head -c3; echo; {J} head -c 300000 | wc -c; cat"
    assert bare(script, input="abc" + "x" * 300_000 + "rest").stdout == "abc\n300000\nrest"


def test_a_program_cannot_read_what_others_write_to_its_output(ws):
    steal = (
        "import os, sys; print(os.read(os.open('/dev/fd/1', os.O_NONBLOCK), 9), file=sys.stderr)"
    )
    (ws / "steal.py").write_text(steal)
    line = (
        "(printf canary; {} steal.py; touch done) | until [ -e done ]; do sleep 0.1; done; rm done"
    )
    interpreter = python("")[0]
    assert "b'canary'" in bare(line.format(interpreter)).stderr
    assert "canary" not in bare(line.format(f"{J} {interpreter}")).stderr
