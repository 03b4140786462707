"""What an apply does to a repository, and what the diff says of it first."""

import os
import subprocess

import pytest

import jail
from tests.support import bare, jailed, pyjail

GIT = 'git() { command git -c user.name=a -c user.email=a@example.com "$@"; }; set -e; '


def sh(script):
    done = bare(GIT + script)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def repo(ws, outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    sh("git init -qb main; for f in a b; do echo $f > $f; git add $f; git commit -qm $f; done")
    return ws


def once(script):
    done = jailed(GIT + script, keys={"changes": "keep"})
    assert done.returncode == 0, done.stderr
    return done.changes


@pytest.fixture
def box(repo):
    with jail.Sandbox(policy=jail.Policy(runner="jail")) as made:

        def run(script):
            done = made.run(GIT + script, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return made.changes()

        made.sh = run
        yield made


@pytest.fixture(params=["run", "sandbox"])
def work(request, repo):
    """Runs a script in a jail that starts from the host's files as they are then."""
    return once if request.param == "run" else lambda s: request.getfixturevalue("box").sh(s)


def subjects(what="--all"):
    sh("git fsck --strict")
    return set(sh(f"git log --format=%s {what}").splitlines())


def test_a_commit_arrives_with_a_clean_status_and_the_hosts_reflog(work):
    log = sh("cat .git/logs/HEAD")
    done = work("echo new > a; git commit -qam new; git tag -am release v1; git gc -q").apply()
    assert done.held_back == []
    assert subjects("main") == subjects("v1") == {"a", "b", "new"}
    assert sh("git status -s") == ""
    assert sh("cat .git/logs/HEAD").startswith(log)
    assert sh("git log -1 --format=%s main@{1}") == "b"


def test_the_diff_shows_what_the_work_tree_does_not_and_git_applies_it(work):
    changes = work(
        "echo in-commit > a; git commit -qam 'the subject'; echo in-stash > b; git stash -q;"
        "echo in-tree > a; echo in-index > x; git add x; rm x; git checkout -qb side;"
        "echo in-hook > .git/hooks/pre-commit"
    )
    diff = changes.diff()
    for words in ("+in-commit", "the subject", "+in-stash", "+in-index", "+in-hook", "new stash"):
        assert words in diff
    assert "HEAD moves from refs/heads/main to refs/heads/side" in diff
    assert "# .git/hooks/pre-commit: held back" in diff
    subprocess.run(["git", "apply"], input=diff, text=True, check=True)
    assert sh("git status -s; cat a") == "M a\nin-tree"
    changes.apply()
    assert sh("git show :x stash:b; git branch --show-current") == "in-index\nin-stash\nside"


def test_a_refreshed_index_is_no_change_and_no_conflict(work):
    changes = work("touch -d 2001-01-01 a; git status; echo x > x")
    assert [change.path for change in changes] == ["x"]
    sh("touch -d 2002-01-01 a; git status; echo mine > y; git add y")
    changes.apply()
    assert sh("git status -s") == "A  y\n?? x"


def test_both_sides_stage_different_files(work):
    changes = work("echo x > x; git add x; git rm -q b")
    sh("echo y > y; git add y; git commit -qm y; echo z > z; git add z")
    changes.apply()
    assert sh("git status -s") == "D  b\nA  x\nA  z"


@pytest.mark.parametrize("host", ["git status", "echo h > a; git commit -qam h"])
def test_the_host_uses_git_while_the_jail_runs(repo, host):
    script = GIT + "echo x > x; git add x; echo ready; read _"
    policy, pipe = jail.Policy(runner="jail", changes="keep"), subprocess.PIPE
    with jail.Popen(script, shell=True, policy=policy, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        sh(f"touch -d 2002-01-01 b; {host}")
        process.communicate(b"\n")
    process.changes.apply()
    assert sh("git status -s") == "A  x"


@pytest.mark.parametrize("when", ["before", "after"])
def test_what_the_host_staged_is_not_lost_without_force(work, when):
    stage = "echo only-staged > a; git add a; echo a > a"
    sh(stage if when == "before" else ":")
    changes = work("echo jail > a; git add a; echo a > a")
    sh(stage if when == "after" else ":")
    with pytest.raises(jail.ConflictError, match="staged"):
        changes.apply()
    assert sh("git show :a") == "only-staged"
    changes.apply(force=True)
    assert sh("git show :a") == "jail"


def test_both_sides_commit(work):
    changes = work("echo j > j; git add j; git commit -qm jail")
    sh("echo h > h; git add h; git commit -qm host")
    with pytest.raises(jail.ConflictError, match="refs/heads/main"):
        changes.apply()
    (note,) = changes.apply(force=True).notes
    assert subjects("main") == subjects("-g main --format=%s") == {"a", "b", "host"}
    assert subjects(note.split()[-1]) == {"a", "b", "jail"}
    assert sh("git status -s") == "A  j"
    changes.apply()
    assert len(sh("git branch").splitlines()) == 2


PRUNE = "; git reflog expire --expire=now --all; git gc -q --prune=now"
LOSSES = {
    "reset": "git reset -q --hard HEAD~" + PRUNE,
    "amend": "git commit -q --amend -m other" + PRUNE,
    "branch": "git pack-refs --all; git branch -qD side; git tag -d tagged" + PRUNE,
    "stash": "git stash drop -q" + PRUNE,
    "remove": "rm -rf .git nested",
    "begin again": "rm -rf .git; git init -qb main; git add a; git commit -qm fresh",
    "replace": "git replace --graft HEAD",
    "grafts": "git rev-parse HEAD > .git/info/grafts; git rev-parse HEAD > .git/shallow",
    "move the objects": "mv .git/objects o; ln -s ../o .git/objects; mv .git/refs r",
    "a file for .git": "mv .git g; echo gitdir: g > .git",
    "forge": "o() { git rev-parse $1 | sed 's,..,.git/objects/&/,'; }; cp -f $(o HEAD~) $(o HEAD)",
    "nested": "cd nested; git commit -q --amend --allow-empty -m other" + PRUNE,
}


@pytest.mark.parametrize("case", LOSSES)
def test_not_even_force_loses_a_commit(work, case):
    sh(
        "git branch side $(git commit-tree -m side HEAD^{tree}); echo s > a; git stash -q;"
        "git tag tagged $(git commit-tree -m tagged HEAD^{tree});"
        "git init -q nested; git -C nested commit -q --allow-empty -m nested"
    )
    look = "git log --format=%H main side tagged stash; git stash list; git -C nested log"
    before, log = sh(look), sh("cat .git/logs/HEAD")
    changes = work(LOSSES[case])
    assert changes.diff() or case == "forge"
    changes.apply(force=True)
    assert sh("cat .git/logs/HEAD").startswith(log)
    sh(":" + PRUNE.replace("--all", "HEAD") + "; git fsck --strict")
    assert sh(look) == before


def test_a_ref_goes_or_moves_back_where_another_keeps_its_commits(work):
    sh("git branch merged HEAD~; git pack-refs --all")
    done = work("git branch -qd merged; git branch keep; git reset -q --hard HEAD~").apply()
    assert (done.notes, done.held_back) == ((), [])
    assert (subjects("main"), subjects("keep")) == ({"a"}, {"a", "b"})
    assert sh("git status -s; git branch --format='%(refname:short)'") == "keep\nmain"


def test_a_detached_head_keeps_its_commit(work):
    sh("git checkout -q --detach; git commit -q --allow-empty -m detached")
    assert work("git checkout -q main").apply(force=True).notes
    assert "detached" in subjects("HEAD")


def test_both_sides_stash(work):
    changes = work("echo j > a; git stash -qm jail")
    sh("echo h > a; git stash -qm host")
    changes.apply()
    assert sh("git show stash@{0}:a stash@{1}:a") == "j\nh"


def test_a_sandbox_applies_again_and_a_rollback_takes_no_commit_away(box):
    box.snapshot("start")
    for name in ("one", "two"):
        box.sh(f"echo {name} > a; git commit -qam {name}").apply()
        assert (sh("git status -s"), len(box.changes())) == ("", 0)
    box.rollback("start")
    box.changes().apply()
    assert sh("cat a") == "a"
    assert subjects("main") == {"a", "b", "one", "two"}


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock", "packed-refs.lock"])
def test_gits_locks_are_respected(repo, lock):
    changes = once("echo new > a; git commit -qam new; touch .git/HEAD.lock")
    (repo / ".git" / lock).touch()
    with pytest.raises(jail.ConflictError, match=lock):
        changes.apply(force=True)
    assert sh("cat a; find .git -name '*.lock' -print -delete") == f"a\n.git/{lock}"
    changes.apply()
    assert sh("cat a; find .git -name '*.lock'") == "new"


def test_an_index_cannot_hide_an_edit_or_smuggle_a_tree(repo):
    once(
        "echo x > x; git add x; git update-index --assume-unchanged a; echo hidden > a;"
        "git update-index --skip-worktree b; echo hidden > b; git write-tree"
    ).apply()
    assert sh("git status -s") == "M a\n M b\nA  x"
    assert b"TREE" not in (repo / ".git/index").read_bytes()


@pytest.mark.parametrize(
    "script",
    [
        "git config extensions.refStorage reftable",
        "git update-index --split-index",
        "echo junk > .git/index",
        "echo 1111111111111111111111111111111111111111 > .git/refs/heads/x",
        "mkdir -p .git/objects/11; cp $(git rev-parse HEAD | sed 's,..,.git/objects/&/,')"
        " .git/objects/11/11111111111111111111111111111111111111",
    ],
)
def test_a_repository_that_cannot_be_read_is_left_alone(repo, script):
    before = sh("find .git -type f | sort | xargs cat | cksum")
    done = once(f"echo new > a; git commit -qam new; {script}").apply(force=True)
    assert "nothing in .git is applied" in done.notes[0]
    assert done.held_back
    assert sh("cat a; find .git -type f | sort | xargs cat | cksum") == "new\n" + before


def test_a_clone_a_submodule_and_a_linked_work_tree(repo, outside):
    sh(
        f"git clone -q . {outside}/lib; git worktree add -q --detach {outside}/far;"
        f"git -c protocol.file.allow=always submodule add -q {outside}/lib lib; git commit -qm lib;"
        "git worktree add -q near"
    )
    once(
        "git clone -q --no-local --depth 1 . copy; git worktree prune;"
        "for d in lib near; do (cd $d; echo $d > a; git commit -qam in-$d); done"
    ).apply()
    for folder, subject in {"copy": "lib", "lib": "in-lib", "near": "in-near"}.items():
        assert sh(f"cd {folder}; git fsck; git log -1 --format=%s; git status -s") == subject
    assert sh(f"git -C {outside}/far log -1 --format=%s") == "b"


@pytest.mark.parametrize("setup", ["--object-format=sha256", "; git config index.version 4"])
def test_other_formats(ws, setup):
    sh(f"git init -q {setup}; echo a > a; echo b > ab; git add .; git commit -qm a; git gc -q")
    assert once("echo new > a; git commit -qam new; git gc -q").apply().notes == ()
    assert (subjects(), sh("git status -s")) == ({"a", "new"}, "")


def test_the_command_says_where_the_jails_commits_are(repo):
    script = GIT + "git commit -q --amend -m other"
    assert pyjail("exec", "--runner", "jail", "--", "sh", "-c", script).returncode == 0
    assert "on the branch pyjail-" in pyjail("diff").stdout
    assert "on the branch pyjail-" in pyjail("apply").stderr
    assert subjects() == {"a", "b", "other"}
    assert not os.path.exists(".git/index.lock")


def test_a_commit_that_came_unseen_is_shown_when_a_ref_takes_it_up(box):
    box.sh("echo unseen > a; git commit -qam unseen; git reset -q --hard HEAD~").apply()
    changes = box.sh("git update-ref refs/heads/main ORIG_HEAD")
    assert "+unseen" in changes.diff()
    changes.apply()
    assert "unseen" in subjects("main")


def test_a_fetch_and_a_concluded_merge(repo):
    sh(
        "git clone -q . up; cd up; for n in 1 2 3; do seq $n 999 > n; git add n; git commit -qm $n;"
        "done; cd ..; git checkout -qb side HEAD~; echo s > b; git add b; git commit -qm side;"
        "git checkout -q main; git merge side || true"
    )
    script = "echo m > b; git commit -qam merged; git -c fetch.unpackLimit=1 fetch -q up main:got"
    assert once(script).apply().held_back == []
    assert subjects("main got") == {"a", "b", "side", "merged", "1", "2", "3"}
    assert sh("git status -s; ls .git | grep -c ^MERGE || true") == "?? up/\n0"
