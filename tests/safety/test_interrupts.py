"""Ctrl-C may come at any point of a call. It leaks no descriptor, and later calls still work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import bare

SCRIPT = Path(__file__).with_name("interrupted_calls.py")


def leaks(kind, count):
    done = bare([sys.executable, SCRIPT, kind, str(count)], stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_control_leaks():
    assert len(leaks("careless", 10)) == 1


@pytest.mark.parametrize("kind", ["run", "streams", "gateway", "Popen", "Sandbox"])
def test_ctrl_c_leaks_no_descriptor(ws, kind):
    found = leaks(kind, 60)
    assert not found, "\n".join(found)
