import subprocess
import sys
from pathlib import Path

import pytest

CALLER = """
import subprocess, sys
from jail.audit import writer
from tests.audit.samples import unfinished
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYJAIL_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def spawn():
    """Starts Python code that can import the writer. It is killed when the test ends."""
    started = []

    def start(code):
        process = subprocess.Popen(
            [sys.executable, "-c", CALLER + code],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def interrupt(spawn):
    """Leaves a run whose caller was killed."""

    def leave(run_id):
        caller = spawn(f"writer.begin(unfinished(id={run_id!r}), None); print(flush=True); input()")
        caller.stdout.readline()
        caller.kill()
        caller.wait()

    return leave


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()
