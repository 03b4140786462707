"""The output that `communicate` gathers, within the policy's `max_output`."""

from __future__ import annotations

from jail.api.relay import MAX_LEFTOVER
from jail.api.run import Run


class Collector:
    """The program may end well before it can be killed. What it wrote then is kept whole."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._limit = run.plan.policy.max_output if run.plan else None
        self._pieces: list[tuple[int, bytes]] = []
        self._total = 0

    def add(self, number: int, data: bytes) -> bool:
        """Whether to go on reading."""
        self._pieces.append((number, data))
        self._total += len(data)
        if self._limit is None or self._total <= self._limit:
            return True
        if not self._run.streams.overflowed:
            self._run.streams.overflowed = True
            self._run.cell.kill("output")
        return self._total <= self._limit + 2 * MAX_LEFTOVER

    @property
    def was_cut(self) -> bool:
        return self._run.receipt is not None and self._run.receipt.reason == "output"

    def output(self, number: int) -> bytes:
        room = self._limit if self.was_cut and self._limit else self._total
        kept = []
        for stream, data in self._pieces:
            if stream == number:
                kept.append(data[:room])
            room = max(room - len(data), 0)
        return b"".join(kept)
