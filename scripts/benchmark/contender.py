"""The process in which one contender is timed. `timing.py` starts it, and talks to it in JSON.

The first line of input names a workload and its arguments. Each further line asks for one turn,
and is answered with the seconds that each call took.
"""

import contextlib
import json
import sys
import time

import workloads


def take_turn(work: workloads.Work, gap: float, calls: int) -> list[float]:
    work.before()
    time.sleep(gap)
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        result = work.call()
        seconds.append(result if work.times_itself else time.perf_counter() - start)
    return seconds


def main() -> None:
    name, arguments = json.loads(sys.stdin.readline())
    with contextlib.contextmanager(getattr(workloads, name))(*arguments) as work:
        for line in sys.stdin:
            print(json.dumps(take_turn(work, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
