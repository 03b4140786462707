"""Taking turns, and comparing the medians."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

Contenders = dict[str, Callable[[], object]]


@dataclass
class Times:
    seconds: list[float] = field(default_factory=list)

    @property
    def p50(self) -> float:
        return statistics.median(self.seconds)

    @property
    def p99(self) -> float:
        return sorted(self.seconds)[min(int(len(self.seconds) * 0.99), len(self.seconds) - 1)]


@dataclass
class Row:
    work: str
    times: dict[str, Times]
    result: str = ""
    target: str = ""
    met: bool = True
    charted: bool = False


def interleave(
    contenders: Contenders,
    rounds: int,
    *,
    gap: float = 0.02,
    burst: int = 1,
    before: Callable[[], object] = lambda: None,
    warm_up: int = 3,
) -> dict[str, Times]:
    """Each round gives everyone `burst` calls in a row, in a new order, after a `gap` of rest."""
    times = {name: Times() for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for number in range(-warm_up, rounds):
        shuffler.shuffle(order)
        for name in order:
            before()
            time.sleep(gap)
            for _ in range(burst):
                start = time.perf_counter()
                contenders[name]()
                if number >= 0:
                    times[name].seconds.append(time.perf_counter() - start)
    return times


def faster(work: str, times: dict[str, Times], other: str, floor: float) -> Row:
    ratio = times[other].p50 / times["pyjail"].p50
    return Row(work, times, f"{ratio:.2f}x the speed of {other}", f"{floor:g}x", ratio >= floor)


def no_slower(work: str, times: dict[str, Times], other: str, ceiling: float) -> Row:
    ratio = times["pyjail"].p50 / times[other].p50
    result = f"{ratio:.2f}x the time of {other}"
    return Row(work, times, result, f"at most {ceiling:g}x", ratio <= ceiling)
