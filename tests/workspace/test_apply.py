import os

import pytest

from jail import errors
from jail.workspace import changes
from jail.workspace.apply import steps
from jail.workspace.layer import list_changes
from tests.workspace.trees import brief, directly, picture, python, sh

GIT = "git -c user.name=a -c user.email=a@example.com"
# What the jail does, what the host does, and the path to be named.
CONFLICTS = [
    ("echo a > numbers", "echo b >> numbers", "numbers"),
    ("echo a > run.sh", "cp -p run.sh t; echo RUN > run.sh; touch -r t run.sh", "run.sh"),
    ("echo a >> numbers", "rm numbers", "numbers"),
    ("echo a > numbers", "chmod 600 numbers", "numbers"),
    ("rm -r src", "echo b > src/pkg/util.py", "src/pkg/util.py"),
    ("echo a > new", "echo b > new", "new"),
    ("chmod 700 docs", "chmod 750 docs", "docs"),
    ("echo a > docs/new", "rm -r docs; ln -s src docs", "docs"),
    ("ln -sf a link", "ln -sf b link", "link"),
]


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("mode", ["overlay", "copy"])
@pytest.mark.parametrize(("jail", "user", "path"), CONFLICTS)
def test_a_conflict_applies_nothing(host, make_layer, mode, when, jail, user, path):
    layer = make_layer(jail + "; touch other", mode)
    if when == "during":
        sh(host, user)
    made = changes.keep(layer, list_changes(layer), "run")
    if when == "after":
        sh(host, user)
    before = picture(host)
    with pytest.raises(errors.ConflictError, match=f"changed {path} in"):
        made.apply()
    assert picture(host) == before
    assert brief(made.apply(["other"]).applied) == "+other"
    made.apply(force=True)
    assert not (host / "src/new").exists()
    made.apply()  # no conflict is left


def test_other_edits_on_the_host_are_kept(host, run):
    made = run("rm -r src; echo a > numbers")
    sh(host, "echo mine > src/pkg/mine; touch numbers; rm src/main.py")
    made.apply()
    assert sh(host, "find src -type f; cat numbers") == "src/pkg/mine\na\n"


def test_not_even_force_replaces_a_folder_with_unseen_files(host, run):
    made = run("rm -r src; ln -s docs src", masked=["src/pkg/util.py"])
    before = picture(host)
    with pytest.raises(errors.ConflictError, match="src is in the way"):
        made.apply(force=True)
    assert picture(host) == before


def test_an_edit_during_the_apply_undoes_it(host, run, monkeypatch):
    made = run("echo a > numbers; echo a > run.sh")
    wanted, swap = directly(host, "echo late > run.sh"), steps.Passes.swap
    monkeypatch.setattr(steps.Passes, "swap", lambda it: (sh(host, "echo late > run.sh"), swap(it)))
    with pytest.raises(errors.ConflictError, match=r"run\.sh during"):
        made.apply()
    assert picture(host) == wanted


def test_applying_by_path(host, run):
    script = "mkdir -p a/b; touch a/b/1 a/2; chmod 700 src; echo x > src/x; rm -r docs; touch docs"
    made, wanted = run(script), directly(host, script)
    with pytest.raises(errors.PolicyError, match="nothing changed at a/3"):
        made.apply(["a/2", "a/3"])
    assert made.apply([]).applied == []
    assert brief(made.apply(["a/b/", host / "src/x"]).applied) == "+a/b/1 +src/x"
    assert sh(host, "ls a; stat -c %a src") == "b\n755\n"
    assert brief(made.apply("docs/guide.md").applied) == "-docs/guide.md"
    made.apply(".", force=True)
    assert picture(host) == wanted


def test_nothing_privileged_arrives_and_no_link_is_followed(host, run, tmp_path):
    (canary := tmp_path / "canary").write_text("safe")
    sh(host, f"ln -s {canary} out; ln {canary} hard; chmod g+s docs")
    mark = python('os.setxattr("x", "user.a", b"")')
    script = f"rm out; echo a > out; echo a > hard; touch x; {mark}; mkdir d; chmod 6755 x d"
    run(script + "; chmod o= docs").apply()
    assert canary.read_text() == "safe"
    assert sh(host, "stat -c %a x d docs") == "755\n755\n2750\n"
    assert "user.a" not in os.listxattr(host / "x")


def test_new_files_are_the_callers_and_edited_ones_keep_their_owner(host, run):
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    os.chown(host / "numbers", owner, -1)
    run(f"echo a > numbers; touch new; chown {owner} new").apply()
    assert [(host / name).stat().st_uid for name in ("numbers", "new")] == [owner, os.geteuid()]


def test_commits_carry_over_and_hooks_do_not(host, run):
    sh(host, f"git init -q; git add .; {GIT} commit -qm one")
    made = run(
        f"echo a > numbers; {GIT} commit -qam two; git branch config; git branch hooks/x;"
        "git config core.fsmonitor evil; echo evil > .git/hooks/pre-commit"
    )
    assert brief(made.apply().held_back) == "~.git/config +.git/hooks/pre-commit"
    assert sh(host, "git log --format=%s config; git status -s; git fsck") == "two\none\n"
    assert not (host / ".git/hooks/pre-commit").exists()
    assert made.apply(force=True).held_back == []
    assert (host / ".git/hooks/pre-commit").exists()


def test_a_new_repository_arrives_without_its_config(host, run):
    made = run(f"git init -q --bare b; cd src; git init -q; git add .; {GIT} commit -qm one")
    assert brief(made.apply().held_back) == "+b/config +src/.git/config"
    assert sh(host / "src", "git log --format=%s") == "one\n"


def test_what_would_run_unasked_is_held_back(host, run):
    sh(host, "git init -q; git config core.hooksPath tools; git config include.path ../more")
    sh(host, "mkdir -p .git/hooks; ln -s ../../run.sh .git/hooks/pre-push; touch docs/.envrc")
    files = (
        ".envrc a/b/.ENVRC a/.git .git/modules/m/config .git/modules/m/hooks/x .husky/pre-commit"
        " .git/worktrees/w/commondir .vscode/tasks.json tools/pre-commit more run.sh"
    ).split()
    safe = ["src/config", "src/hooks/x", ".vscode/extensions.json", ".gitignore"]
    made = run(
        f"for f in {' '.join(files + safe)}; do mkdir -p $(dirname $f); echo x > $f; done;"
        "ln -s .. .git/modules/n; ln -s . src/.vscode; rm docs/.envrc"
    )
    result = made.apply()
    held = {change.path for change in result.held_back}
    assert held == {*files, ".git/modules/n", "src/.vscode"}
    assert {change.path for change in result.applied} == {*safe, "docs/.envrc"}
    assert [path for path in held if os.path.lexists(host / path)] == ["run.sh"]
    assert (host / "run.sh").read_text() == "run\n"


def test_a_repository_cannot_be_smuggled_in_two_applies(host, run):
    assert run("mkdir x; echo evil > x/config; touch x/HEAD").apply().held_back == []
    assert brief(run("mkdir x/objects x/refs").apply().held_back) == "+x/objects +x/refs"
    assert sorted(os.listdir(host / "x")) == ["HEAD", "config"]
