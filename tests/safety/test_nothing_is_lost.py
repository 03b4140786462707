"""Jails and the host edit and commit in a seeded, random order, and no apply loses the host's work.

Each line that the host writes has a number of its own. A jail may well delete the lines that it was
given at its start. Any later line it has never seen, so only `force` may take that away.
Set PYJAIL_TEST_SEEDS to a range such as 100:400 to try other seeds.
"""

import contextlib
import os
import random
import re
from pathlib import Path

import pytest

import jail
from tests.support import bare

FIRST_SEED, END_SEED = map(int, os.environ.get("PYJAIL_TEST_SEEDS", "0:16").split(":"))
STEPS = 40
PATHS = ("a", "b", "c", "d", "d/x", "d/y", "d/e/z")
POLICY = jail.Policy(runner="jail")
GIT = "git -c user.name=Test -c user.email=test@example.com -c gc.auto=0"
COMMIT = "git add -A; {git} commit -q --allow-empty -m '{line}'"
# Either side may do these. A step that does not fit the files as they are just fails.
EDITS = (
    "mkdir -p $(dirname {path}); echo '{line}' >> {path}",
    "mkdir -p $(dirname {path}); echo '{line}' >> {path}",
    "mkdir -p $(dirname {path}); rm -rf {path}; echo '{line}' > {path}",
    "rm -rf {path}",
    "git add -A",
    COMMIT,
    COMMIT,
    "git checkout -q -b topic || git checkout -q main; " + COMMIT,
)
JAIL_ONLY = (
    "mv {path} {other}",
    "chmod +x {path}",
    "rm -rf {path}; ln -s a {path}",
    "git status",
    "git reset -q --hard HEAD~1",
    "{git} commit -q --amend --allow-empty -m '{line}'",
    "{git} stash -q",
    "git branch -D topic",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
)
LISTING = "find . -name .git -prune -o -type f -exec md5sum {} + | sort -k2"


class World:
    """The host, and the jails whose work may yet be applied to it."""

    def __init__(self, seed, stack):
        self.chance, self.stack = random.Random(seed), stack
        self.clock = 0
        self.commits = {}  # the host's own, each with the time at which it was made
        self.touched = {}  # when the host, or an apply, last changed each path and by whom
        self.runs = []  # (start, changes)
        self.log = []
        self.on_host("git init -q -b main; mkdir d; echo 'host 0' | tee a b d/x; " + COMMIT)
        self.new_sandbox()

    def command(self, template, side):
        self.clock += 1
        path, other = self.chance.sample(PATHS, 2)
        command = template.format(git=GIT, line=f"{side} {self.clock}", path=path, other=other)
        self.log.append(f"{side}: {command}")
        return command

    def on_host(self, template):
        before, known = files(), commits("--all", "--reflog")
        bare(self.command(template, "host"))
        self.commits |= dict.fromkeys(commits("--all") - known, self.clock)
        self.note_changes(before, "host")

    def note_changes(self, before, author):
        after = files()
        for path in before.keys() | after.keys():
            if before.get(path) != after.get(path):
                self.touched.setdefault(path, []).append((self.clock, author))

    def new_sandbox(self):
        self.log.append("new sandbox")
        self.box = self.stack.enter_context(jail.Sandbox(policy=POLICY))
        self.box_start = self.clock
        self.box.snapshot()

    def jail_command(self):
        steps = self.chance.choices(EDITS * 2 + JAIL_ONLY, k=self.chance.randint(1, 3))
        return "; ".join(self.command(step, "jail") for step in steps)

    def host_edit(self):
        self.on_host(self.chance.choice(EDITS))

    def sandbox_edit(self):
        self.box.run(self.jail_command(), shell=True, capture_output=True)

    def single_run(self):
        start = self.clock
        done = jail.run(self.jail_command(), shell=True, capture_output=True, policy=POLICY)
        self.runs.append((start, done.changes))

    def snapshot(self):
        self.box.snapshot()

    def rollback(self):
        snapshots = self.box.snapshots()
        self.log.append(f"to snapshot {(number := self.chance.randrange(len(snapshots)))}")
        self.box.rollback(snapshots[number])

    def fork(self):
        self.box = self.stack.enter_context(self.box.fork())

    def apply_run(self):
        if self.runs:
            self.log.append(f"run {(number := self.chance.randrange(len(self.runs)))}")
            self.apply(*self.runs[number], "run")

    def apply_since(self):
        since = self.chance.choice(self.box.snapshots())
        self.apply(self.box_start, self.box.changes(since), "sandbox")

    def apply_sandbox(self):
        if self.apply(self.box_start, self.box.changes(), "sandbox"):
            self.check_host_matches_sandbox()

    def apply(self, start, changes, author):
        """Whether all of the changes went in."""
        listed = [change.path for change in changes]
        force = self.chance.random() < 0.3
        paths = None
        if (
            plain := [p for p in listed if not p.startswith(".git/")]
        ) and self.chance.random() < 0.25:
            paths = [self.chance.choice(plain)]
        self.clock += 1
        self.log.append(f"force={force}, paths={paths}, of {plain}")
        before, staged = files(), staged_lines()
        on_branches, in_reach = commits("--all"), commits("--all", "--reflog")
        try:
            changes.apply(paths, force=force)
        except jail.ConflictError as error:
            self.log.append(str(error))
            assert (files(), commits("--all"), staged_lines()) == (before, on_branches, staged)
            return False
        after = files()
        self.note_changes(before, author)
        assert all(after.get(path) == before[path] for path in before.keys() - listed if not force)
        if not force:
            for path, content in before.items():
                assert after.get(path) == content or not lines_since(start, content), path
            assert lines_since(start, staged) <= lines_since(start, staged_lines())
        assert in_reach & self.commits.keys() <= commits("--all", "--reflog")
        unseen = {commit for commit, made in self.commits.items() if made > start}
        assert on_branches & unseen <= commits("--all")
        checked = bare("git fsck --no-dangling --connectivity-only")
        assert checked.returncode == 0, checked.stdout + checked.stderr
        return paths is None

    def check_host_matches_sandbox(self):
        """At every path that nobody but this sandbox has changed since its start."""
        others = {
            path
            for path, changes in self.touched.items()
            if any(when > self.box_start and who != "sandbox" for when, who in changes)
        }
        inside = self.box.run(LISTING, shell=True, capture_output=True, text=True).stdout
        for line in set(inside.splitlines()) ^ set(bare(LISTING).stdout.splitlines()):
            path = line.partition("  ./")[2]
            assert any(f"{path}/".startswith(f"{p}/") or p.startswith(f"{path}/") for p in others)


def files():
    found = {}
    for folder, folders, names in os.walk("."):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(folder, name) for name in names):
            found[str(path)] = f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
    return found


def commits(*sources):
    return set(bare(["git", "rev-list", *sources]).stdout.split())


def staged_lines():
    return bare(["git", "grep", "--cached", "-h", "host"]).stdout


def lines_since(start, content):
    return {number for number in re.findall(r"host (\d+)", content) if int(number) > start}


WEIGHTS = {
    World.host_edit: 5,
    World.sandbox_edit: 6,
    World.single_run: 2,
    World.snapshot: 1,
    World.rollback: 2,
    World.fork: 0.3,
    World.new_sandbox: 1,
    World.apply_run: 2,
    World.apply_since: 1,
    World.apply_sandbox: 4,
}


@pytest.mark.filterwarnings("ignore:pyjail")
@pytest.mark.parametrize("seed", range(FIRST_SEED, END_SEED))
def test_no_apply_loses_the_hosts_bytes_or_commits(ws, state, monkeypatch, seed):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    with contextlib.ExitStack() as stack:
        world = World(seed, stack)
        try:
            for step in world.chance.choices(list(WEIGHTS), WEIGHTS.values(), k=STEPS):
                world.log.append(f"# {step.__name__}")
                step(world)
        finally:
            print("\n".join(world.log))  # pytest shows it if the test fails
