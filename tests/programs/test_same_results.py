"""With no flag, a real program does in the jail what it does outside."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.programs.cases import CASES
from tests.support import IS_ROOT, PROJECT, bare, pyjail

TOOLS = os.environ.get("PYJAIL_TEST_TOOLS", "/var/cache/pyjail-tests/conda-tools")
# Browsers and package managers call their makers unasked, so even the control gets no network.
# Its loopback is brought up, as the jail's is.
OFFLINE = [
    *("unshare", "--net", *([] if IS_ROOT else ["--map-current-user", "--keep-caps"])),
    *("sh", "-c", 'busybox ip link set lo up && exec setpriv --inh-caps=-all "$@"', "sh"),
]
CHANGES_LINE = re.compile(r"^pyjail: .*pyjail diff.*\n", re.MULTILINE)


@pytest.fixture
def env(ws, tmp_path):
    """A user with an empty home folder."""
    (home := tmp_path / "home").mkdir()
    path = [f"{home}/.local/share/mise/shims", os.path.dirname(sys.executable), "/usr/bin", "/bin"]
    kept = {name: os.environ[name] for name in ("PYJAIL_HOME", "DOCKER_HOST", "PWD")}
    return kept | {"HOME": str(home), "LANG": "C.UTF-8", "PATH": ":".join([*path, f"{TOOLS}/bin"])}


def unjailed(script, env):
    result = bare([*OFFLINE, "sh", "-ec", script], env=env, input="")
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.program)
def test_inside_is_as_outside(case, env):
    for name, text in case.files.items():
        path = Path(name.replace("~", env["HOME"]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    unjailed(case.prepare, env)
    # The jail goes first: it changes nothing, and must not profit from what the control leaves.
    inside = pyjail("exec", "--", "sh", "-ec", case.command, env=env)
    outside = unjailed(case.command, env)
    assert case.prints in outside.stdout
    assert CHANGES_LINE.sub("", inside.stderr) == outside.stderr
    assert (inside.returncode, inside.stdout) == (0, outside.stdout)


def test_go_collects_its_garbage_before_it_meets_the_limit(ws, env):
    """Left to itself, Go lets the heap grow to twice what is alive."""
    (ws / "churn.go").write_text(
        """package main
        import "runtime"
        var live [2400][]byte
        func main() {
            for i := 0; i < 5 * len(live); i++ {
                block := make([]byte, 1 << 16)
                for at := 0; at < len(block); at += 4096 { block[at] = 1 }
                live[i % len(live)] = block
            }
            println(runtime.NumCPU(), runtime.GOMAXPROCS(0))
        }"""
    )
    unjailed("go build churn.go", env)
    limited = ("exec", "--memory", "256M", "--cpus", "1")
    result = pyjail(*limited, "--", "./churn", env=env)
    assert (result.returncode, result.stderr) == (0, "1 1\n")


def test_the_manual_lists_every_case():
    rows = re.findall(r"^\| .* \|$", (PROJECT / "docs/programs.md").read_text(), re.MULTILINE)
    assert rows[1:] == [f"| {case.ecosystem} | {case.program} | {case.work} |" for case in CASES]
    assert len(CASES) >= 25
    assert len({case.ecosystem for case in CASES}) >= 10
