import os
import sys

import pytest

from tests.support import bare

PRELUDE = f"""
pyjail() {{ {sys.executable} -m jail "$@"; }}
# Runs a command, and prints its status and all that it said, between marks.
attempt() {{ "$@" > "$SAID" 2>&1 && status=0 || status=$?; echo "@@$status"; cat "$SAID"; }}
fill() {{ cat /dev/zero > "$1/filler" 2> /dev/null || true; }}
"""


@pytest.fixture
def own_host(ws, state, tmp_path):
    """Run a script as the root of a user and mount namespace, which ends with it.

    Gives the status and the words of each command that the script puts after `attempt`.
    """

    def run(script):
        env = os.environ | {"SAID": str(tmp_path / "said"), "SCRATCH": str(tmp_path)}
        done = bare(["unshare", "-Urm", "sh", "-ec", PRELUDE + script], env=env, input="")
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
        attempts = [part.partition("\n") for part in done.stdout.split("@@")[1:]]
        return [(int(status), said) for status, _, said in attempts]

    return run
