"""pyjail under a seccomp filter that has taken the only listener, as on WSL 2."""

import json

import pytest

from tests.support import PYJAIL, bare, python

pytestmark = pytest.mark.usefixtures("ws")

# Loads a filter that allows everything, and keeps its listener open while the command runs.
UNDER_A_FILTER = """
import ctypes, os, struct, subprocess, sys
libc = ctypes.CDLL(None)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
program = struct.pack("HP", 1, ctypes.addressof(allow))
number = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.syscall(number, 1, int(sys.argv[1]), program) >= 0
sys.exit(subprocess.call(sys.argv[2:], stdin=subprocess.DEVNULL))
"""
NEW_LISTENER = 8
# Asks for a user namespace, which the default profile denies.
UNSHARE = """
import ctypes
print(ctypes.CDLL(None, use_errno=True).unshare(0x10000000), ctypes.get_errno())
"""
TWO_RUNS = """
import json, sys, warnings, jail
with warnings.catch_warnings(record=True) as heard:
    warnings.simplefilter("always")
    for _ in range(2):
        done = jail.run(sys.argv[1:], policy=jail.Policy(runner="jail"), capture_output=True)
print(json.dumps([done.stdout.decode(), [str(warning.message) for warning in heard]]))
"""


def filtered(*command, flags=NEW_LISTENER):
    return bare(python(UNDER_A_FILTER, flags, *command))


def test_denied_calls_fail_as_ever_and_the_gap_is_said_once():
    assert filtered(*python(UNSHARE)).stdout == "0 0\n"
    two_runs = python(TWO_RUNS, *python(UNSHARE))
    assert json.loads(filtered(*two_runs, flags=0).stdout) == ["-1 1\n", []]
    output, [warning] = json.loads(filtered(*two_runs).stdout)
    assert output == "-1 1\n"
    assert "listener" in warning and "receipts cannot list" in warning


def test_changes_are_applied(ws):
    done = filtered(*PYJAIL, "exec", "--changes", "apply", "--", "sh", "-c", "echo new > made")
    assert done.returncode == 0, done.stderr
    assert (ws / "made").read_text() == "new\n"


def test_a_folder_can_be_renamed(ws):
    (ws / "old").mkdir()
    rename = python("import os; os.rename('old', 'new'); print(os.listdir())")
    assert filtered(*PYJAIL, "exec", "--", *rename).stdout == "['new']\n"


@pytest.mark.parametrize(
    "option, advice", [("--audit=full", "--audit receipt"), ("--runner=landlock", "--runner jail")]
)
def test_what_needs_a_listener_is_refused(option, advice):
    command = *PYJAIL, "exec", option, "--", "echo", "ran"
    assert filtered(*command, flags=0).stdout == "ran\n"
    done = filtered(*command)
    assert (done.returncode, done.stdout) == (125, "")
    assert "already has a listener" in done.stderr and advice in done.stderr
