"""Commits keep arriving from a sandbox after a failed call, a rollback or an amend."""

import pytest

import jail
from tests.safety.test_git import GIT, repo, sh, subjects  # noqa: F401
from tests.support import pyjail

pytestmark = [
    pytest.mark.usefixtures("state", "repo"),
    pytest.mark.filterwarnings("ignore:pyjail"),
]


def sandbox(**keys):
    return jail.Sandbox(policy=jail.Policy(runner="jail", **keys))


def run(box, script, status=0):
    done = box.run(GIT + script, shell=True, capture_output=True, text=True)
    assert done.returncode == status, done.stderr


def commit(name, flags=""):
    return f"echo {name} > a; git commit -qam {name} {flags}"


def spare_branches():
    return sh("git branch --list 'pyjail-*'").split()


@pytest.mark.parametrize(
    "failure",
    [
        "git commit -qm nothing",
        "git status; git hash-object -w .git/config; false",
        "git checkout -qb side; false",
        "git commit -q --allow-empty -m empty; false",
        "git rm -q --cached b; false",
    ],
)
def test_a_good_commit_arrives_after_a_failed_git_call(failure):
    with sandbox(changes="apply") as box:
        run(box, failure, 1)
        for name in ("one", "two"):
            run(box, commit(name))
            assert name in subjects("HEAD") and sh("git status -suno") == ""


def test_a_failed_calls_commit_is_not_applied_by_an_unrelated_call():
    with sandbox(changes="apply") as box:
        run(box, commit("half") + "; false", 1)
        for script in ("touch b; git status", "echo fine > fine"):
            run(box, script)
        assert subjects() == {"a", "b"} and sh("cat a fine") == "a\nfine"


def test_a_waiting_file_does_not_let_caches_through(ws):
    with sandbox(changes="apply") as box:
        run(box, "echo half > a; false", 1)
        run(box, "mkdir .mypy_cache; echo x > .mypy_cache/x; echo fine > fine")
    assert (ws / "fine").exists() and not (ws / ".mypy_cache").exists()


@pytest.mark.parametrize("applies_the_rollback", [False, True])
def test_a_commit_after_a_rollback_applies(applies_the_rollback):
    with sandbox() as box:
        for name in ("one", "two", "three"):
            start = box.snapshot()
            run(box, commit(name))
            box.changes().apply()
            assert sh("cat a") == name
            box.rollback(start)
            if applies_the_rollback:
                box.changes().apply()
        assert subjects("--branches") == {"a", "b", "one", "two", "three"}


def test_a_host_commit_after_a_rollback_is_still_a_conflict():
    with sandbox() as box:
        start = box.snapshot()
        run(box, commit("one"))
        box.changes().apply()
        box.rollback(start)
        box.changes().apply()
        sh("git commit -q --allow-empty -m host")
        run(box, commit("two"))
        with pytest.raises(jail.ConflictError, match="refs/heads/main"):
            box.changes().apply()


def test_one_branch_takes_all_the_commits_after_an_amend():
    with sandbox(changes="apply") as box:
        for script in (commit("one"), commit("two", "--amend"), commit("three"), commit("four")):
            run(box, script)
        (branch,) = spare_branches()
        assert subjects(branch) == {"a", "b", "two", "three", "four"}
        assert subjects("main") == {"a", "b", "one"}
        sh(f"git reset -q --soft {branch}")
        run(box, commit("five"))
        assert "five" in subjects("main") and spare_branches() == [branch]


def test_objects_wait_until_something_refers_to_them():
    before = sh("git count-objects")
    with sandbox() as box:
        run(box, "echo secret | git hash-object -w --stdin")
        changes = box.changes()
        assert (changes.diff(), changes.apply().applied) == ("", [])
        assert sh("git count-objects") == before
        run(box, commit("secret"))
        box.changes().apply()
    assert "secret" in subjects("main")


BYTECODE = "mkdir __pycache__ .pytest_cache; touch __pycache__/a.pyc .pytest_cache/v"


@pytest.mark.parametrize(
    ("script", "kept", "applied"),
    [
        (f"{commit('one')}; {BYTECODE}", "1 file changed", "applied 1 changed file"),
        ("git commit -q --allow-empty -m one", "1 git folder changed", "applied 1 git folder"),
        (BYTECODE, "", ""),
        ("touch a; git status -s; git commit -qm nothing > /dev/null || true", "", ""),
    ],
)
def test_counts_are_of_what_the_diff_shows(script, kept, applied):
    for action, words in (("keep", kept), ("apply", applied)):
        done = pyjail(
            "exec", "--runner", "jail", "--changes", action, "--", "sh", "-c", GIT + script
        )
        assert done.returncode == 0
        assert f"pyjail: {words}" in done.stderr if words else done.stderr == ""
