"""An apply minds what lies around the changes: the host's own moves, and the repository above."""

import os
import time

import pytest

import jail
from tests.support import bare, jailed

TICK = 0.05  # of a filesystem's clock, with room to spare
REPOSITORIES = """
git init -q repo; cd repo; mkdir -p tools/hk; echo a > tools/hk/pre-commit; git add .
git -c user.name=Test -c user.email=test@example.com commit -qm first
git config core.hooksPath tools/hk; git worktree add -q ../worktree
cd ..; git init -q linked; cd linked; mkdir s; echo a > lint.sh
ln -s ../lint.sh s/pre-commit; ln -s ../../s/pre-commit .git/hooks/pre-commit
"""


def test_a_folder_that_the_host_moved_in_meanwhile_is_not_deleted(ws, outside):
    bare(f"mkdir build; touch build/old; echo canary > {outside}/notes", check=True)
    time.sleep(TICK)
    policy = jail.Policy(workspace_mode="overlay")
    script = "rm -r build; echo; read go"
    with jail.Popen(script, shell=True, stdin=-1, stdout=-1, policy=policy) as process:
        process.stdout.readline()
        time.sleep(TICK)
        os.rename(outside, ws / "build/moved")
        process.communicate(b"\n")
    with pytest.raises(jail.ConflictError):
        process.changes.apply()
    assert (ws / "build/moved/notes").read_text() == "canary\n"


@pytest.mark.parametrize(
    ("where", "hook"),
    [
        ("worktree", "tools/hk/pre-commit"),
        ("repo/tools", "hk/pre-commit"),
        ("linked", "s/pre-commit"),
    ],
)
def test_live_hooks_are_held_back(ws, where, hook):
    bare(["sh", "-ec", REPOSITORIES], check=True)
    time.sleep(TICK)
    done = jailed(f"rm {hook}; echo canary > {hook}", cwd=ws / where)
    assert [change.path for change in done.changes.apply().held_back] == [hook]
