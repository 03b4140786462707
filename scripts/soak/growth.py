"""Time and memory at a usual size and at ten times that, each in a process of its own."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jail
from jail import text
from soak import in_own_process
from soak.report import Report, Sizes

FACTOR = 10
_SLACK = 1.5  # for noise, and for caches that the larger job outgrows
_LEAST_MEMORY = 2 << 20  # below this, a resident size says more of the allocator than of the job
_REPEATS = 3
_POLICY = jail.Policy(runner="jail")

Work = Callable[[], bool]  # whether its answer was right


def _python(code: str, policy: jail.Policy = _POLICY) -> jail.CompletedProcess[bytes]:
    return jail.run([sys.executable, "-IS", "-c", code], policy=policy, capture_output=True)


def _reviewed_and_applied(code: str, count: int) -> bool:
    changes = _python(code).changes
    return len(changes) == changes.diff().count("\n+new") == len(changes.apply().applied) == count


def output(size: int) -> Work:
    command = ["head", "-c", str(size), "/dev/zero"]
    return lambda: len(jail.check_output(command, policy=_POLICY)) == size


def changed_files(size: int) -> Work:
    for number in range(0, size, 2):
        Path(str(number)).write_text("old\n")
    code = f"for n in range({size}): open(str(n), 'w').write('new')"
    return lambda: _reviewed_and_applied(code, size)


def tree_depth(size: int) -> Work:
    code = f"import os\nfor _ in range({size}): os.mkdir('d'); os.chdir('d')\n"
    return lambda: _reviewed_and_applied(code + "open('leaf', 'w').write('new')", 1)


def events(size: int) -> Work:
    code = f"for n in range({size}): open(f'/tmp/probe{{n}}', 'w').close()"
    policy = _POLICY.replace(audit="full")
    return lambda: (
        sum("/tmp/probe" in e.target for e in _python(code, policy).receipt.events) == size
    )


def policy_entries(size: int) -> Work:
    """A quarter each of paths to read, paths to hide, variables and hosts, none of them dialled."""
    numbers, beside = range(size // 4), Path(tempfile.mkdtemp(dir=".."))
    for number in numbers:
        (beside / str(number)).write_text("r")
        Path(str(number)).write_text("h")

    def work() -> bool:
        policy = _POLICY.replace(
            read=[beside / str(number) for number in numbers],
            hide=[str(number) for number in numbers],
            env=[f"SOAK{number}=e" for number in numbers],
            allow_hosts=[f"host{number}.example.com" for number in numbers],
        )
        script = f"cat {beside}/* ./* | wc -c; env | grep -c ^SOAK"
        counted = jail.check_output(script, shell=True, policy=policy)
        return list(map(int, counted.split())) == [len(numbers)] * 2

    return work


USUAL: dict[str, tuple[Callable[[int], Work], int]] = {
    "bytes of output": (output, 5_000_000),
    "changed files": (changed_files, 500),
    "tree depth": (tree_depth, 200),
    "events": (events, 500),
    "policy entries": (policy_entries, 100),
}


def _prepared(name: str, size: int) -> Work:
    os.chdir(tempfile.mkdtemp(dir=os.environ["PWD"]))
    return USUAL[name][0](size)


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main(name: str, size: int, repeats: int) -> None:
    is_right = _prepared(name, 4)()  # loads the modules and starts the launcher
    times, peaks = [], []
    for _ in range(repeats):
        work = _prepared(name, size)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        before, started = _resident("VmRSS"), time.monotonic()
        is_right &= work()
        times.append(time.monotonic() - started)
        peaks.append(_resident("VmHWM") - before)
    print(json.dumps([is_right, min(times), max(peaks)]))


def _cost(name: str, size: int, repeats: int, report: Report) -> tuple[float, int]:
    done = subprocess.run(in_own_process("growth", name, size, repeats), capture_output=True)
    is_right, seconds, memory = json.loads(done.stdout or "[false, 1, 0]")
    if not is_right:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        report.problem(f"{size:,} {name}: {said or 'a wrong answer'}")
    return seconds, memory


def measure(sizes: Sizes, seed: int, report: Report) -> None:
    rows, repeats = [], _REPEATS if sizes.timed else 1
    for name, (_, usual) in USUAL.items():
        size = int(usual * sizes.growth)
        (brief, little), (long, much) = (
            _cost(name, size * n, repeats, report) for n in (1, FACTOR)
        )
        if sizes.timed and long > brief * FACTOR * _SLACK:
            report.problem(f"time grew {long / brief:.0f} times for {FACTOR} times the {name}")
        if much > max(little, _LEAST_MEMORY) * FACTOR * _SLACK:
            report.problem(f"memory grew to {text.size(much)} for {FACTOR} times the {name}")
        times = f"{brief * 1000:,.0f} ms", f"{long * 1000:,.0f} ms", f"{long / brief:.1f}"
        rows.append([name, f"{size:,}", *times, text.size(little), text.size(much)])
    report.table(
        "Growth: wall time, and the rise in the caller's peak memory.",
        [
            "of",
            "usual size",
            "time",
            f"time at {FACTOR}x",
            "ratio",
            "memory",
            f"memory at {FACTOR}x",
        ],
        rows,
    )
