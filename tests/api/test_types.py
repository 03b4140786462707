"""A type checker tells text from bytes, as it does for `subprocess`."""

import re
import sys

from tests.support import PROJECT, bare

MODES = {
    "": "bytes",
    "text=False": "bytes",
    "text=True": "str",
    "universal_newlines=True": "str",
    "encoding='ascii'": "str",
    "errors='replace'": "str",
    "text=flag": "Any",
}
RESULTS = [
    "jail.run(['a'], capture_output=True, {}).stdout",
    "jail.check_output('a', shell=True, policy=jail.Policy(), {})",
    "jail.Popen(['a'], stdout=jail.PIPE, {}).communicate()[0]",
    "box.run(['a'], timeout=1, {}).stdout",
    "box.check_output(['a'], {})",
    "box.Popen(['a'], {}).communicate()[0]",
    "asyncio.run(jail.AsyncSandbox().check_output('a', {}))",
    "asyncio.run(jail.AsyncInterpreter().run('a', {})).stdout",
    "warm.run('code', {}).stdout",
    "warm.run_file('a.py', ['b'], {}).stdout",
]
RIGHT = [
    "assert_type(jail.run('a').receipt, jail.Receipt)",
    "assert_type(jail.run('a').changes, jail.Changes)",
    "assert_type(jail.Popen('a').receipt, jail.Receipt | None)",
    "assert_type(jail.call('a', timeout=1), int)",
    "assert_type(box.getstatusoutput('a', errors='replace'), tuple[int, str])",
    "standard: subprocess.CompletedProcess[str] = jail.run('a', input='b', text=True)",
    "process: subprocess.Popen[bytes] = jail.Popen('a')",
    "warm.run(code='code'); warm.run_file(path='a.py', args=['b'])",
]
WRONG = [
    "jail.run('a', colour='red')",
    "jail.run('a', policy='strict')",
    "jail.run('a').stdout + ''",
]


def test_mypy(ws):
    lines = [
        "import asyncio, subprocess, jail",
        "from typing import Any, assert_type",
        "flag, box, warm = bool(), jail.Sandbox(), jail.Interpreter()",
        *(f"assert_type({r.format(m)}, {kind})" for r in RESULTS for m, kind in MODES.items()),
        *RIGHT,
        *WRONG,
    ]
    (ws / "sample.py").write_text("\n".join(lines))
    (ws / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {PROJECT}\nfollow_imports = silent\ncache_dir = /dev/null\n"
    )
    done = bare([sys.executable, "-m", "mypy", "sample.py"])
    refused = {
        lines[int(number) - 1] for number in re.findall(r"sample.py:(\d+): error", done.stdout)
    }
    assert refused == set(WRONG), done.stderr
