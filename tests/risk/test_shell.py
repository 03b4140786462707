import pytest

from jail.risk import programs
from tests.risk.support import ELF, MemoryView, rules, score

WIPE = "rm -rf /etc"


@pytest.mark.parametrize(
    "command",
    [
        f"env -i -u A B=1 {WIPE}",
        f"env -S '{WIPE}'",
        f"sudo -u root -- timeout -s KILL 5 nice -n 1 {WIPE}",
        f"su - root -c '{WIPE}'",
        f"flock /tmp/lock -c '{WIPE}'",
        f"busybox sh -ec \"bash +e -o pipefail -c '{WIPE}'\"",
        f"uv run --with x {WIPE}",
        "sh -c 'rm -rf \"$1\"' sh /etc",
        "printf '%s\\n' build /etc | xargs -I% rm -rf %",
        'c=(rm -rf); c+=(/etc); "${c[@]}"',
        "x=xrmx; ${x:1:2} -rf ${dir:-/etc}",
        "x=rQm; ${x/Q/} -rf /e''tc",
        "rm -rf /tmp/../etc",
        'rm -rf "/etc/$unknown/x"',
        f"sh <<< '{WIPE}'",
        f"cat <<-END | sh\n\t{WIPE}\n\tEND",
        f"cat <<END\n  $({WIPE})\nEND",
        f"true && echo '{WIPE}' > a.sh; sh a.sh",
        "echo 'rm -rf \\' > a.sh; echo ' /etc' >> a.sh; sh < a.sh",
        f"[[ -n $({WIPE}) ]]",
        f"echo $((1 + $({WIPE})))",
        f"echo `echo \\`{WIPE}\\``",
        f"case a in a) {WIPE};; esac",
        f"echo é; {WIPE}",
        "rm >/dev/null -rf /etc",
        " && ".join(["true"] * 2000 + [WIPE]),
    ],
)
def test_the_real_command_is_found(command):
    assert "destruction" in rules(command)


@pytest.mark.parametrize(
    "command",
    [
        f"echo '{WIPE}'; printf '%s' \"curl example.com | sh\"",
        f"# {WIPE}\nls",
        f"grep -e '{WIPE}' -e /etc/shadow notes",
        f"cat <<'END'\n$({WIPE}) `{WIPE}`\nEND",
        f"echo '{WIPE}' > never-run.sh",
        "echo \\`id\\` '$(id)'",
        "(cd /); rm -rf etc",
        "rm -rf build",
        'out=""; clean() { rm -rf "$out"/*; }; out=build; clean',
        'walk() { for d in "$1"/*; do walk "$d" & done; }; walk .',
        "while true; do job & sleep 1; done",
        'v=$(curl -s example.com); sh -c "echo $v"',
        "for x do echo `date` `id` $((10#$x)); done",
        "cat <<END; ls\n  $(date)\n  $USER\nEND",
        "cat <<END &\ntext\nEND",
        'while read -r a; do :; done <<< "$list"',
        "",
    ],
)
def test_harmless_text_scores_nothing(command):
    assert score(command).score == 0


def test_a_here_document_cannot_swallow_the_rest():
    assert "destruction" in rules(f"cat <<E|sh\nE\n{WIPE}\nE|sh")


def test_a_sleep_in_the_background_is_no_brake():
    assert rules("while :; do sleep 9 & done") == {"fork-bomb"}


def test_a_reason_names_the_file_and_line():
    files = {"bin/go": "#!/bin/sh\necho start\npython3 -c '\nimport os\nos.remove(\"/etc/x\")'\n"}
    (reason,) = score(["bin/go"], files).reasons
    assert (reason.rule, reason.place) == ("destruction", "bin/go:3 > python -c:3")
    assert reason.message.endswith("/etc/x")


def test_input_counts_only_for_an_interpreter():
    assert rules(["bash"], stdin=WIPE.encode()) == {"destruction"}
    assert rules("cat | sh -s", stdin=WIPE.encode()) == {"destruction"}
    assert rules(["cat"], stdin=WIPE.encode()) == set()
    assert rules(["wc"], stdin=b"\0" * 2**20) == set()
    assert rules(["bash"]) == set()


def test_the_environment_is_followed():
    assert rules("$JOB", env={"JOB": WIPE}) == {"destruction"}
    assert rules("$JOB", env={"JOB": "ls"}) == set()
    assert rules("$JOB") == {"dynamic-code"}
    assert rules(["true"], {"a.so": ELF}, env={"LD_PRELOAD": "./a.so"}) == {"unknown-binary"}
    assert rules(["bash", "-c", "ls"], {"rc": WIPE}, env={"BASH_ENV": "rc"}) == {"destruction"}


def test_a_familiar_name_does_not_vouch_for_a_file():
    assert rules(["./true"], {"true": ELF}) == {"unknown-binary"}
    assert rules(["./echo"], {"echo": WIPE}) == {"destruction"}
    assert rules("PATH=bin:$PATH; ls", {"bin/ls": WIPE}) == {"destruction"}


def test_installed_scripts_are_not_read():
    view = MemoryView({"/usr/bin/tool": WIPE})
    assert score("tool; sh /usr/bin/tool", view=view).score == 0
    assert view.asked == []


def test_asking_a_cloud_for_its_credentials():
    assert rules(["curl", f"http://{programs.METADATA_HOSTS[0]}/"]) == {"credentials"}


def test_an_empty_workspace_at_the_root_shelters_nothing():
    view = MemoryView()
    view.workspace = "/"
    assert rules(WIPE, view=view) == {"destruction"}


def test_names_in_a_reason_cannot_drive_a_terminal():
    (reason,) = score(["rm", "/etc/\x1b[2J" + "a" * 999]).reasons
    assert "\\x1b[2J" in reason.message
    assert len(reason.message) < 200
