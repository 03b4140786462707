"""`apply --branch` adds a branch to the host's repository, and changes nothing else."""

import pytest

import jail
from tests.safety.test_git import box, once, repo, sh, work  # noqa: F401
from tests.support import pyjail

pytestmark = [
    pytest.mark.usefixtures("state", "repo"),
    pytest.mark.filterwarnings("ignore:pyjail"),
]
HOST = "cat .git/HEAD; cksum .git/index a; git rev-parse main; ls -A"


def files(branch):
    return sh(f"git fsck --strict >&2; git ls-tree -r --name-only {branch}").split()


def test_the_jails_commits_and_then_the_rest(work):  # noqa: F811
    sh("echo out > .gitignore; git add .; git commit -qm rules; echo secret > .env; echo x > mine")
    sh("git config user.name Me; echo 'touch ran' > .git/hooks/reference-transaction")
    made = work(
        "echo one > a; echo one > b; echo one > gone; git add a b gone; git commit -qm one;"
        "echo b > b; rm gone a; mkdir a; echo two > a/x; echo y > a.c; chmod +x a.c; ln -s b link;"
        "echo a > out; echo x > x.pth; git init -q inner; echo x > inner/x"
    )
    before = sh("chmod +x .git/hooks/reference-transaction;" + HOST)
    done = made.apply(branch="fix/it")
    assert sh(HOST) == before
    assert files("fix/it") == [".gitignore", "a.c", "a/x", "b", "link"]
    assert sh("git show fix/it:a/x fix/it:b fix/it~:b fix/it:link") == "two\nb\none\nb"
    assert sh("git log --format=%an main..fix/it").split() == ["Me", "a"]
    assert sh("git ls-tree fix/it a.c").startswith("100755")
    assert [change.path for change in (*done.held_back, *done.ignored)] == ["x.pth", "out"]


@pytest.mark.parametrize("name", ["main", "main/x", "old", "", "a..b", "-x", "HEAD", "../x", "a\n"])
def test_a_taken_or_bad_name_changes_nothing(name):
    before = sh("git branch old HEAD~; git pack-refs --all; git show-ref")
    with pytest.raises(jail.JailError, match="branch"):
        once("echo x > a").apply(branch=name, force=True)
    assert sh("git show-ref") == before


def test_a_newer_commit_of_the_hosts_is_not_undone_unasked():
    made = once("echo jail > a")
    sh("echo host > a; git commit -qam host")
    with pytest.raises(jail.ConflictError, match="has changed a"):
        made.apply(branch="x")
    made.apply(branch="x", force=True)
    assert sh("git show x:a x~:a") == "jail\nhost"


def test_a_file_is_never_committed_without_its_filter():
    sh("echo '*.key2 filter=crypt' > .gitattributes")
    with pytest.raises(jail.JailError, match="needs a git filter"):
        once("mkdir d; echo x > d/a.key2").apply(branch="x")


def test_from_a_subfolder_of_a_linked_work_tree(outside, monkeypatch):
    sh(f"git worktree add -q -b side {outside}/tree HEAD~; mkdir {outside}/tree/sub")
    monkeypatch.chdir(outside / "tree/sub")
    once("echo x > new")
    assert "made the branch x, with 1 new commit" in pyjail("apply", "--branch", "x").stderr
    assert files("--full-tree x") == ["a", "sub/new"]


def test_outside_a_repository():
    sh("rm -rf .git")
    once("echo x > new")
    done = pyjail("apply", "--branch", "x")
    assert done.returncode == 125 and "is in no git repository" in done.stderr
