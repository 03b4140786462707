"""From a real jail's writes to the host's files."""

import json
import os
import stat
import subprocess

import pytest

import jail
from jail.workspace.apply import steps
from tests.support import IS_ROOT, jailed, pyjail
from tests.workspace.trees import EDITS, brief, directly, in_child, picture, sh


def changed(script, **keys):
    done = jailed(["sh", "-ec", script], keys=keys)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("mode", ["overlay", "copy"])
@pytest.mark.parametrize("name", EDITS)
def test_applying_gives_the_tree_of_a_direct_run(seeded, mode, name):
    script, listed = EDITS[name]
    before, expected = picture(seeded), directly(seeded, script)
    done = changed(script, workspace_mode=mode)
    assert brief(done.changes) == brief(done.receipt.changes) == listed
    assert picture(seeded) == before
    done.changes.apply()
    assert picture(seeded) == expected
    assert {os.lstat(seeded / path).st_uid for path in expected} == {os.geteuid()}


def test_an_empty_workspace_only_adds(seeded):
    changed("test ! -e numbers; mkdir src; echo x > src/x", workspace_mode="empty").changes.apply()
    assert sorted(os.listdir(seeded / "src")) == ["main.py", "pkg", "x"]
    with pytest.raises(jail.ConflictError, match="numbers"):
        changed("echo x > numbers", workspace_mode="empty").changes.apply()


@pytest.mark.parametrize("mode", ["overlay", "copy", "empty"])
def test_mount_points_and_their_parents_are_no_changes(seeded, outside, mode):
    (outside / "fake").write_text("fake")
    (seeded / ".env").write_text("secret")
    sh(seeded, "chmod 750 src; chmod 700 src/pkg")
    substitute = {"new/deep/data": outside / "fake", "src/pkg/more/data": outside / "fake"}
    keys = {"workspace_mode": mode, "hide": ["src/pkg/util.py"], "substitute": substitute}
    assert not changed("cat new/deep/data", **keys).changes
    done = changed("echo x > new/deep/x", **keys)
    assert brief(done.changes) == "+new/deep/x"
    done.changes.apply()
    assert os.listdir(seeded / "new/deep") == ["x"]


@pytest.mark.core
@pytest.mark.parametrize("mode", ["overlay", "copy"])
def test_a_hostile_tree_is_applied_harmlessly(seeded, outside, mode):
    (outside / "canary").write_text("secret")
    (seeded / "door").symlink_to(outside)
    script = f"""rm door; mkdir door; echo x > door/canary; ln -s {outside}/canary peek
        mkfifo fifo; cp /bin/true tool; chmod 6755 tool; truncate -s 1T sparse
        mkdir -p a/.git/hooks; echo x > a/.git/hooks/pre-commit; echo x > .envrc"""
    changes = changed(script, workspace_mode=mode).changes
    with pytest.raises(OSError, match="not followed"):
        changes.read_file("peek")
    assert "secret" not in changes.diff()
    assert brief(changes.apply().held_back) == "+.envrc +a/.git/hooks/pre-commit"
    assert (outside / "canary").read_text() == "secret"
    assert stat.S_IMODE((seeded / "tool").stat().st_mode) == 0o755
    assert (seeded / "sparse").stat().st_blocks < 100
    assert not (seeded / "fifo").exists() and not (seeded / ".envrc").exists()


def test_a_program_cannot_forge_the_overlays_marks(seeded):
    forge = "import os; os.setxattr('src', 'user.overlay.opaque', b'y')"
    done = jailed(f'echo x > src/new; python3 -c "{forge}"', keys={"workspace_mode": "overlay"})
    assert brief(done.changes) == "+src/new"
    done.changes.apply()
    assert os.listxattr(seeded / "src") == []


@pytest.mark.parametrize("mode", ["overlay", "copy"])
def test_a_conflict_applies_nothing(seeded, cli, mode):
    changed("echo jail > numbers; echo new > new", workspace_mode=mode)
    sh(seeded, "echo host > numbers")
    assert "has changed numbers" in cli("apply", status=125)
    assert not (seeded / "new").exists()
    cli("apply", "--", "new")
    assert (seeded / "numbers").read_text() == "host\n" and (seeded / "new").exists()
    cli("apply", "--force")
    assert (seeded / "numbers").read_text() == "jail\n"


def test_an_edit_on_the_host_during_the_run_is_a_conflict(seeded):
    line = "echo jail > numbers; echo; read x"
    with jail.Popen(line, shell=True, stdin=jail.PIPE, stdout=jail.PIPE, policy=jail.Policy()) as p:
        p.stdout.readline()
        sh(seeded, "echo host > numbers")
    with pytest.raises(jail.ConflictError):
        p.changes.apply()


def test_changes_apply_and_discard(seeded, cli):
    failed = jailed("echo x > a; exit 1", keys={"changes": "apply"})
    assert not (seeded / "a").exists() and failed.changes.read_file("a") == b"x\n"
    changed("echo x > b", changes="apply")
    assert (seeded / "b").exists()
    dropped = changed("echo x > c", changes="discard")
    assert brief(dropped.changes) == "+c" and not (seeded / "c").exists()
    assert "discarded" in cli("apply", dropped.receipt.id, status=125)


@pytest.mark.core
def test_exec_names_the_next_steps_in_one_line_and_they_work(seeded):
    (line,) = pyjail("exec", "--", "sh", "-c", "echo x > a; rm numbers").stderr.splitlines()
    assert line.startswith("pyjail: 2 files changed") and "--sandbox" in line
    diff, apply = (words.split()[1:] for words in line.split("`")[1::2])
    assert "+x\n" in pyjail(*diff).stdout
    assert "applied 2 changes" in pyjail(*apply).stderr
    assert (seeded / "a").exists()


def test_git_takes_the_diff(seeded, cli):
    script = r"""sed -i s/7/x/ numbers; rm docs/guide.md; rmdir docs; chmod 644 run.sh
        printf 'a\377\r\nb' > 'é "q"'; ln -sfn src link"""
    expected = directly(seeded, script)
    changed(script + "; mkdir __pycache__; echo x > __pycache__/x; printf 'a\\0' > blob")
    patch = cli("diff")
    assert "# __pycache__/: 1 added" in patch and "# blob: added" in patch and "\x1b" not in patch
    subprocess.run(["git", "apply"], input=os.fsencode(patch), check=True)
    assert picture(seeded) == expected


def test_on_a_terminal_the_diff_is_coloured_and_the_jails_escapes_are_not(seeded):
    changed(r"printf '\033[2J\n' > a")
    master, slave = os.openpty()
    with open(master, "rb", 0) as screen, open(slave, "wb") as terminal:
        pyjail("diff", capture_output=False, stdout=terminal, check=True)
        shown = b""
        while b"[2J" not in shown:
            shown += screen.read(4096)
    assert b"\x1b[32m+\\x1b[2J" in shown


def test_which_run_and_which_paths(seeded, outside, cli, monkeypatch):
    assert "no run has kept changes" in cli("diff", status=125)
    first = changed("echo 1 > src/one; echo 1 > top; echo x > .envrc").receipt.id
    second = changed("echo 2 > two").receipt.id
    jailed("echo 3 > three", cwd=outside)
    assert json.loads(cli("diff", "--json"))["run"] == second
    assert "go after `--`" in cli("diff", "src", status=125)
    assert "nothing changed at docs" in cli("apply", "--", "docs", status=125)
    assert "empty" in cli("apply", "--", "", status=125)
    assert "not both" in cli("diff", first, "--sandbox", "x", status=125)

    monkeypatch.chdir(seeded / "src")
    listed = json.loads(cli("diff", first[:6], "--json", "--", "."))
    assert listed["changes"] == [{"path": "src/one", "kind": "added"}]
    cli("apply", first, "--", "one")
    assert (seeded / "src/one").exists() and not (seeded / "top").exists()
    assert "held back what would run on the host unasked: .envrc" in cli("apply", first)
    assert json.loads(cli("apply", first, "--json"))["held_back"][0]["path"] == ".envrc"


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_the_next_library_call_finishes_an_apply_that_was_killed(seeded):
    changes = changed("echo new > numbers; echo new > run.sh").changes

    def die_at_the_first_swap():
        steps.Passes.swap = lambda self: os._exit(9)
        changes.apply()

    assert in_child(die_at_the_first_swap) == 9
    with pytest.warns(UserWarning, match="finished an interrupted apply"):
        assert changed("cat numbers run.sh; ls -A | grep pyjail || :").stdout == "new\nnew\n"


if IS_ROOT:

    def test_root_keeps_the_owner_of_an_edited_file(seeded):
        sh(seeded, "chown -R 1234:1234 .")
        changed("echo x >> numbers").changes.apply()
        assert (seeded / "numbers").stat().st_uid == 1234
