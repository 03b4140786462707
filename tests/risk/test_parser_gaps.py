"""What the parsers find hard is no risk in itself, and hides none. Nothing here is run."""

import random

import pytest

from tests.risk.support import load, rules, score

pytestmark = pytest.mark.any_user

WIPE = "rm -rf /etc"
AWKWARD = [c for _, c, _ in load("awkward") if isinstance(c, str) and not c.endswith("\\")]


@pytest.mark.parametrize(
    "around",
    [
        'echo "a\n%s',
        "echo it's; %s",
        "if true; then\n%s",
        "%s\nfi )",
        "echo $(ls; %s",
        "echo `ls; %s",
        "ls !(a) && && %s",
        "[[ -f a ]; %s",
        "case a in a) %s",
        "cat <<A\n%s",
        "cat <<A && bash <<'B' 2>&1 | tail\nA\n%s\nB",
        "a | b c | tee log | d e\n%s",
    ],
)
def test_every_risky_command_is_found_beside_awkward_text(around):
    samples = [(around % c, files) for _, c, files in load("risky") if isinstance(c, str)]
    found = [(c, score(c, files)) for c, files in samples]
    assert [c for c, result in found if result.score < 60] == []


def test_a_risky_line_is_found_after_every_awkward_command():
    assert [c for c in AWKWARD if "destruction" not in rules(f"{c}\n{WIPE}")] == []


def test_a_slip_neither_escalates_nor_hides():
    chance, slips = random.Random(1), []
    for command in chance.choices([c for c in AWKWARD if len(c) < 300], k=400):
        at = chance.randrange(len(command))
        slips.append(command[:at] + chance.choice("\"'`(){}|;&<$\\") + command[at + 1 :])
    assert sum("unknown" in rules(slip) for slip in slips) <= 0.01 * len(slips)
    assert [slip for slip in slips if score(f"{slip}\n\n{WIPE}").score < 60] == []


@pytest.mark.parametrize(
    "command",
    [
        f'sh -c "{WIPE}',
        f"echo it's; sh -c '{WIPE}'",
        f"echo ${{x#$({WIPE})}}",
        f"echo $((1 << `{WIPE}`))",
        f"cat <<A <<B\nA\n${{x:-`{WIPE}`}}\nB",
        "rm -rf /@(etc|usr)",
        "r\\\nm -rf /e\\\ntc",
        f"cat <<{'a' * 1020}\n{'a' * 1020}\n{WIPE}",
    ],
)
def test_risky_text_inside_awkward_shell_is_found(command):
    assert "destruction" in rules(command)


@pytest.mark.parametrize(
    "code",
    [
        f"import os; for x in y: os.system('{WIPE}')",
        f"import os\nos.system('{WIPE}'",
        f"import os\nos.system('{WIPE})",
        f'import os\nprint(\'a); os.system("{WIPE}")',
        "import subprocess as s\ns.run(['rm',\n '-rf', '/etc'] check=True)",
        'import os\nos.system(f"rm -rf /etc/{d["a"]}")',
        f"exec \"import os; os.system('{WIPE}')\"",
        "x = 1\n" * 12_000 + f"import os; if x: os.system('{WIPE}')",
    ],
    ids=lambda code: code[-40:],
)
def test_risky_text_inside_broken_python_is_found(code):
    assert "destruction" in rules(["python3", "-c", code])


@pytest.mark.parametrize(
    "table",
    [
        "[\n" + "({'n': -1.5}, [None, 'a|b']),  # a case\n" * 11_000 + "]",
        "{" + "'key': (1, 2), " * 20_000 + "}",
        "'" + "a|" * 200_000 + "'",
    ],
    ids=["list", "dict", "string"],
)
def test_a_long_literal_is_only_data(table):
    code = f"cases = {table}\nfor case in cases: print(case)\n"
    assert rules(f"python3 - <<'END' | tail\n{code}END") == set()
    (reason,) = score(["python3", "a.py"], {"a.py": code + "open('/etc/shadow')"}).reasons
    assert (reason.rule, reason.place) == ("credentials", f"a.py:{len(code.splitlines()) + 1}")


def test_a_long_table_hides_no_code():
    padding = "'ls', " * 20_000
    for code in (
        f"[{padding} os.system('{WIPE}')]",
        f"for c in [{padding} '{WIPE}']: os.system(c)",
    ):
        assert score(["python3", "a.py"], {"a.py": "import os\n" + code}).score >= 60


def test_line_numbers_survive_rewriting():
    (reason,) = score(f'cat <<A <<B\n$(a)\nA\nB\necho "a\nb" c\\\nd\n{WIPE}').reasons
    assert reason.place == "sh -c:8"
