"""What would run on the host unasked does not get there with an ordinary apply."""

# ruff: noqa: F811
import os
import sys

import pytest

from tests.safety.test_git import box, once, repo, sh, work  # noqa: F401

SITE = ".venv/lib/python3.11/site-packages"


def write(*paths):
    return "".join(f"mkdir -p $(dirname {path}); echo new > {path};" for path in paths)


def check(changes, held, applied=()):
    diff, done = changes.diff(), changes.apply()
    assert {change.path for change in done.held_back} == set(held)
    assert {change.path for change in done.applied} == set(applied)
    assert [path for path in held if os.path.exists(path) and sh(f"cat {path}") == "new"] == []
    assert [path for path in held if f"# {path}: held back" not in diff] == []
    assert changes.apply(force=True).held_back == []
    assert {sh(f"cat {path}") for path in held} == {"new"}


@pytest.mark.parametrize("force", [False, True])
def test_bytecode_is_never_applied(work, force):
    changes = work(write("__pycache__/app.cpython-311.pyc", "pkg/json.pyc", "pkg/x.py"))
    assert "never applied" in changes.diff()
    done = changes.apply(force=force)
    assert [change.path for change in done.applied] == ["pkg/x.py"]
    assert "bytecode" in done.notes[0]
    assert sh("find . -name '*.pyc' -o -name __pycache__") == ""


def test_the_hosts_bytecode_does_not_outlive_its_source(work):
    run = f"env -u PYTHONDONTWRITEBYTECODE {sys.executable} -c 'import app'"
    assert sh(f"echo 'print(1)' > app.py; {run}; ls __pycache__ | wc -l") == "1\n1"
    work("cp -p app.py t; echo 'print(2)' > app.py; touch -r t app.py; rm t").apply()
    assert sh(run) == "2"


def test_a_deleted_package_takes_the_hosts_bytecode_along(work):
    sh(write("pkg/a.py", "pkg/__pycache__/a.cpython-311.pyc"))
    changes = work("rm -r pkg")
    sh("echo newer > pkg/__pycache__/a.cpython-311.pyc; touch pkg/__pycache__/a.cpython-312.pyc")
    changes.apply()
    assert not os.path.exists("pkg")


def test_what_python_runs_at_start_up(work):
    sh(f"mkdir -p {SITE}; echo 'import _helper' > {SITE}/old.pth; touch app.py")
    held = [f"{SITE}/{name}" for name in ("x.pth", "sitecustomize.py", "_helper.py")]
    held += ["usercustomize/__init__.py", ".venv/pyvenv.cfg", "app.abi3.so"]
    changes = work(write(*held, f"{SITE}/plain.py") + r"printf 'PK\3\4' > model.pth")
    check(changes, held, [f"{SITE}/plain.py", "model.pth"])


def test_each_tools_own_names(work):
    held = """
        lefthook-local.yaml .lefthook.toml .config/lefthook-local.jsonc .lefthook/pre-commit/x.sh
        .config/mise/config.toml .config/mise/conf.d/a.toml mise.dev.toml sub/mise/config.toml
        .config/mise.local.toml .husky/pre-push .pre-commit-config.yaml .zed/tasks.json
        .miserc.local.toml .gradle/init.d/a.gradle .mavenrc .oh-my-zsh/custom/a.zsh
        .git/info/attributes .git/info/exclude .git/MERGE_HEAD .git/rr-cache/a/postimage
    """.split()
    ordinary = ["lefthook.md", "mise/main.py", "docs/promise.toml"]
    check(work(write(*held, *ordinary)), held, ordinary)


def test_scripts_that_gits_settings_name(work, outside, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(outside / "system"))
    (outside / ".config/git").mkdir(parents=True)
    (outside / ".config/git/config").write_text("[core]\nfsmonitor = s/monitor\n")
    (outside / "system").write_text('[merge "m"]\ndriver = sh s/merge %O %A\n')
    (outside / "more").write_text('[filter "f"]\nclean = "python3 -m s.clean"\n')
    (outside / ".gitconfig").write_text(
        '[core]\nhooksPath = my-hooks\n[includeIf "onbranch:other"]\npath = more\n'
        "[alias]\nx = !$(git rev-parse --show-toplevel)/s/alias .\nl = log notes\n"
    )
    sh(
        "git config diff.d.textconv ./s/text; git config core.pager 'cat | s/pager';"
        "git config credential.helper '!s/helper'; git config core.editor s/editor;"
        "git init -q inner; git -C inner config core.hooksPath h"
    )
    held = [f"s/{name}" for name in "monitor merge clean.py alias text pager helper editor".split()]
    held += ["my-hooks/pre-commit", "inner/h/pre-push"]
    ordinary = ["s/other", "notes", "h/pre-push"]
    check(work(write(*held, *ordinary)), held, ordinary)


def test_a_cache_that_the_diff_only_counts_stays_away_until_it_is_named(work):
    changes = work(write(".cache/tool/run", ".mypy_cache/a.json"))
    assert "+new" not in changes.diff()
    done = changes.apply()
    assert ([c.path for c in done.held_back], done.applied) == ([".cache/tool/run"], [])
    assert ".mypy_cache" in done.notes[0]
    changes.apply([".cache"])
    assert sh("cat .cache/tool/run; ls -d .*cache") == "new\n.cache"


def test_scripts_that_the_hosts_hooks_call(work):
    sh(
        write("s/lint.sh", "s/env", "app.py")
        + "echo old > s/lint.sh; echo old > s/env; echo old > app.py; echo '. s/env' > .envrc;"
        "echo 'sh s/lint.sh app.py' > .git/hooks/pre-commit"
    )
    check(work(write("s/lint.sh", "s/env", "app.py")), ["s/lint.sh", "s/env"], ["app.py"])
