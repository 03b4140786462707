import random
import subprocess

import pytest

from jail import errors
from jail.workspace import changes
from jail.workspace.diff import kept
from jail.workspace.diff.hunks import hunks
from tests.workspace.trees import EDITS, directly, picture, sh

TEXTS = {
    "endings": r"printf 'a\r\nb' > crlf; printf main > src/main.py; printf '\f\351\r' >> numbers",
    "empty files": ": > new; : > numbers; rm run.sh; mkdir z",
    "spaces": "echo x > 'a b'; : > 'c d '; echo x > \"$(printf 'e\\nf g')\"; chmod +x numbers",
    "far apart": "sed -i -e 2d -e 9s/9/x/ -e '25a --- y' numbers; chmod -x run.sh; echo >> run.sh",
}


def as_git_sees(found):
    return {
        path: (mode & 0o170100, data) for path, (mode, data) in found.items() if data is not None
    }


def git_apply(folder, patch):
    command = ["git", "apply", "--whitespace=nowarn"]
    subprocess.run(command, cwd=folder, input=patch.encode("utf-8", "surrogateescape"), check=True)


@pytest.mark.parametrize("case", [*TEXTS, *sorted(EDITS.keys() - {"nothing", "empty folders"})])
def test_git_applies_the_patch(host, run, case):
    script = TEXTS.get(case) or EDITS[case][0]
    patch, wanted = run(script).diff(), directly(host, script)
    git_apply(host, patch)
    assert as_git_sees(picture(host)) == as_git_sees(wanted)


def test_git_applies_random_hunks(tmp_path):
    chance, patch, wanted = random.Random(2), "", {}
    for name in map(str, range(200)):
        variety = chance.choice([2, 20, 2000])
        old = [f"{chance.randrange(variety)}\n" for _ in range(chance.choice([0, 1, 9, 300]))]
        new = list(old)
        for _ in range(chance.randrange(1, 8)):
            at = chance.randint(0, len(new))
            new[at : at + chance.randrange(4)] = chance.sample(
                [*old, "x\n", "y\n"], chance.randrange(3)
            )
        if old != new:
            (tmp_path / name).write_text("".join(old))
            patch += f"--- a/{name}\n+++ b/{name}\n" + "".join(hunks(old, new))
            wanted[name] = "".join(new)
    git_apply(tmp_path, patch)
    assert {name: (tmp_path / name).read_text() for name in wanted} == wanted


def test_what_a_patch_cannot_hold_takes_a_line_each(run):
    made = run(
        r"printf 'a\0' > bin; truncate -s 1G big; mkdir -p .git src/__pycache__ d;"
        "chmod 700 docs;"
        "touch .git/description; echo c > src/__pycache__/c; chmod 600 numbers"
    )
    assert made.diff().splitlines() == [
        "# big: added, 1G, not shown: too large",
        "# bin: added, 2, binary",
        "# d/: empty folder added",
        "# docs/: mode 755 -> 700",
        "# numbers: mode 644 -> 600",
        "# .git/: 1 added; from git init",
        "# src/__pycache__/: 1 added; never applied",
    ]
    assert list(changes.render(made, ["src/__pycache__"]))[-1] == "+c\n"
    with pytest.raises(errors.PolicyError, match=r"nothing changed at run\.sh"):
        list(changes.render(made, ["run.sh"]))


def test_a_terminal_gets_colour_and_nothing_of_the_jails(run):
    made = run(r"printf '\033]0;x\007\t\233\r\n' > $(printf 'a\033b')")
    lines = list(changes.render(made, terminal=True))
    assert lines[-1] == "\x1b[32m+\\x1b]0;x\\x07\t\\x9b\\r\x1b[m\n"
    assert all(line.count("\x1b") == 2 for line in lines)


def test_the_diff_outlives_the_hosts_files_or_says_so(host, run, monkeypatch):
    with_original = run("echo mine > src/main.py")
    monkeypatch.setattr(kept, "MAX_ORIGINALS", 0)
    without = run("echo mine > src/main.py")
    patch = without.diff()
    assert "-main\n+mine\n" in patch
    sh(host, "echo else > src/main.py")
    assert with_original.diff() == patch
    assert "has changed since" in without.diff()
