"""Time pyjail beside the alternatives, and print the ratios as Markdown.

    python scripts/benchmark [--humaneval HumanEval.jsonl.gz] [--chart FILE.svg] [ROW...]

Every ratio compares medians from one run in which the contenders take turns.
"""

import argparse
import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

import chart
import rows
from timing import Row

import jail


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="ROW", help=f"some of: {', '.join(rows.ALL)}")
    parser.add_argument("--humaneval", type=Path, help="HumanEval.jsonl.gz, for the rows on it")
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the start-up times")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the number of calls")
    options = parser.parse_args()
    if unknown := set(options.only) - set(rows.ALL):
        parser.error(f"no row is called {min(unknown)}")
    compileall.compile_dir(jail.__path__[0], quiet=2)  # as an installer would have

    results: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PYJAIL_HOME"] = f"{scratch}/state"
        bench = rows.Bench(Path(scratch), options.scale, options.humaneval)
        for name in options.only or rows.ALL:
            print(f"{name} ...", file=sys.stderr)
            results += rows.ALL[name](bench)
        enforced = jail.run(["/bin/true"], cwd=bench.folder()).receipt.enforced["memory"]

    who = "root" if os.geteuid() == 0 else "an ordinary user"
    print(f"Linux {platform.release()}, {os.cpu_count()} cores,", end=" ")
    print(f"Python {platform.python_version()}, as {who}, memory limit by {enforced}.\n")
    print("| work | result | target | met |\n|---|---|---|---|")
    for row in results:
        if row.target:
            print(
                f"| {row.work} | {row.result} | {row.target} | {'yes' if row.met else '**no**'} |"
            )
    print("\n| work | contender | p50, ms | p99, ms |\n|---|---|---|---|")
    for row in results:
        for name, times in row.times.items():
            print(f"| {row.work} | {name} | {times.p50 * 1e3:.2f} | {times.p99 * 1e3:.2f} |")
    if options.chart:
        options.chart.write_text(chart.draw([row for row in results if row.charted]))
    return 0 if all(row.met for row in results) else 1


sys.exit(main())
