"""The process whose calls are disturbed. It makes one for each line, and says how it ended."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jail

BACKGROUND = ["sleep", "600"]  # what each program leaves running
SANDBOX = "soak"
_SCRIPT = "echo begin; sleep 0.02; echo {0} > part; mv part made; echo end {0}"
_CODE = """\
import subprocess, time
subprocess.Popen({1})
print("begin", flush=True)
time.sleep(0.02)
open("made", "w").write("{0}\\n")
print("end {0}")
"""
_POLICY = jail.Policy(runner="jail")
_CAPTURED: dict[str, Any] = {"capture_output": True, "text": True, "stdin": jail.DEVNULL}

Result = tuple[int, str, Callable[[str], bytes]]  # status, output, and a reader of what it wrote


def _script(word: str) -> str:
    return f"{' '.join(BACKGROUND)} & {_SCRIPT.format(word)}"


def run(word: str, policy: jail.Policy = _POLICY) -> Result:
    done = jail.run(_script(word), shell=True, policy=policy, **_CAPTURED)
    return done.returncode, done.stdout, done.changes.read_file


def container(word: str) -> Result:
    # The timeout also bounds the wait for a runtime that stalls while it boots.
    return run(word, jail.Policy(runner="container", timeout=20))


def popen(word: str) -> Result:
    streams: dict[str, Any] = {"stdin": jail.DEVNULL, "stdout": jail.PIPE, "text": True}
    with jail.Popen(_script(word), shell=True, policy=_POLICY, **streams) as process:
        output = process.communicate()[0]
    assert process.changes is not None
    return process.returncode, output, process.changes.read_file


def interpreter(word: str) -> Result:
    done = _interpreter().run(_CODE.format(word, BACKGROUND), **_CAPTURED)
    return done.returncode, done.stdout, done.changes.read_file


def sandbox(word: str) -> Result:
    done = _sandbox().run(_SCRIPT.format(word), shell=True, **_CAPTURED)
    if done.returncode == 0:
        _sandbox().snapshot(word)
    return done.returncode, done.stdout, _sandbox().read_file


def verify(word: str) -> Result:
    """The sandbox's files are whole, and so is the last snapshot that it said it had taken."""
    box = _sandbox()
    if box.read_file("given") != Path("given").read_bytes():
        return 0, "the file that nobody changes is damaged", box.read_file
    box.rollback(word)
    return 0, f"begin\nend {word}\n", box.read_file


@functools.cache
def _interpreter() -> jail.Interpreter:
    return jail.Interpreter(["subprocess"], policy=_POLICY)


@functools.cache
def _sandbox() -> jail.Sandbox:
    return jail.Sandbox(SANDBOX, _POLICY)


def _outcome(call: Callable[[str], Result], word: str) -> tuple[str, str]:
    try:
        status, output, read = call(word)
        if status:
            return "killed", f"status {status}"
        found = output, read("made")
    except jail.JailError as error:
        return "error", str(error)
    except Exception as error:
        if str(error).count("the transfer was ended"):  # how `read_file` says it
            return "error", str(error)
        return "wrong", f"raised {error!r}"
    is_right = found == (f"begin\nend {word}\n", f"{word}\n".encode())
    return ("right", "") if is_right else ("wrong", f"exit 0 with {found}")


def main() -> None:
    calls = {call.__name__: call for call in (run, container, popen, interpreter, sandbox, verify)}
    for line in sys.stdin:
        kind, word = line.split()
        print(json.dumps(_outcome(calls[kind], word)), flush=True)
