"""Run CPython's own tests against pyjail. Their suite must be installed for this Python.

python scripts/cpython_tests.py subprocess   # test_subprocess, with `jail` swapped in
python scripts/cpython_tests.py library      # six library suites, inside a jail and outside
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import types
import unittest
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jail

CLASSES = ("ProcessTestCase", "RunFuncTestCase", "ContextManagerTests")
TARGET = 0.9
LIBRARY = ("tempfile", "shutil", "pathlib", "fcntl", "pty", "resource")
# Tests that skip themselves so pass for root alone, and nobody is root in a jail. (The first kind
# begin by setting a `trusted.` attribute.)
NEEDS_ROOT = {
    "skipped: no non-broken extended attribute support",
    "skipped: test needs root privilege",
}

# It runs in and out of the jail, where neither this file nor pyjail need be visible.
REPORTER = """
import json, os, sys, unittest

outcomes = {}

class Result(unittest.TestResult):
    def addSuccess(self, test):
        outcomes[test.id()] = "passed"

report = open(os.dup(1), "w")
os.dup2(2, 1)
result = Result()
unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]).run(result)
outcomes |= {test.id(): f"skipped: {why}" for test, why in result.skipped}
for test, trace in result.errors + result.failures:
    outcomes[getattr(test, "test_case", test).id()] = "failed: " + trace.splitlines()[-1]
with report:
    json.dump(outcomes, report)
"""


def library() -> bool:
    """Whether every test that passes outside also passes in the default jail."""
    command = [sys.executable, "-B", "-c", REPORTER, *(f"test.test_{name}" for name in LIBRARY)]
    streams: dict[str, Any] = {"stdin": jail.DEVNULL, "stdout": jail.PIPE, "stderr": jail.DEVNULL}
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
        with (
            subprocess.Popen(command, cwd=here, **streams) as bare,
            jail.Popen(command, cwd=there, policy=jail.Policy(runner="jail"), **streams) as jailed,
        ):
            outside, inside = (json.loads(run.communicate()[0]) for run in (bare, jailed))
    passed = [name for name, outcome in outside.items() if outcome == "passed"]
    lost = {name: inside.get(name, "not run") for name in passed if inside.get(name) != "passed"}
    for name, outcome in lost.items():
        print(f"{name}: {outcome}{' (it needs root)' if outcome in NEEDS_ROOT else ''}")
    print(f"{len(passed) - len(lost)} of the {len(passed)} tests that pass outside pass inside")
    excused = NEEDS_ROOT if os.geteuid() == 0 else set()
    return bool(passed) and set(lost.values()) <= excused


def swapped_in() -> types.ModuleType:
    """`subprocess` with each of its public names replaced by pyjail's.

    The tests also reach for its private names, which stay as they are.
    """
    module = types.ModuleType("subprocess")
    vars(module).update(vars(subprocess))
    vars(module).update({name: getattr(jail, name) for name in subprocess.__all__})
    return module


def cases(suite: unittest.TestSuite | unittest.TestCase) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.TestCase):
        yield suite
    else:
        for part in suite:
            yield from cases(part)


def outcome_of(case: unittest.TestCase) -> tuple[str, str]:
    result = unittest.TestResult()
    case.run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1].strip().splitlines()[-1][:150]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def dropin() -> bool:
    """Whether enough of test_subprocess passes."""
    tests = importlib.import_module("test.test_subprocess")
    vars(tests)["subprocess"] = swapped_in()
    # After each test it waits for every child, and the launcher is one that stays.
    vars(tests.support)["reap_children"] = lambda: None
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in CLASSES:
            for case in cases(unittest.defaultTestLoader.loadTestsFromName(name, tests)):
                outcome, why = outcome_of(case)
                counts[outcome] += 1
                if outcome != "passed":
                    print(f"{outcome} {case.id().removeprefix('test.test_subprocess.')}: {why}")
    ran = counts["passed"] + counts["failed"]
    rate = counts["passed"] / ran
    print(f"{counts['passed']} of {ran} passed ({rate:.1%}), and {counts['skipped']} were skipped")
    return rate >= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=("subprocess", "library"))
    suite = parser.parse_args().suite
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_subprocess")):
        sys.exit("this Python lacks its test suite; on Debian, install libpython3-testsuite")
    with tempfile.TemporaryDirectory() as state:
        os.environ["PYJAIL_HOME"] = state
        return 0 if (dropin if suite == "subprocess" else library)() else 1


if __name__ == "__main__":
    sys.exit(main())
