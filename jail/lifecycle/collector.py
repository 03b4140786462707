"""The output that `communicate` gathers, within the policy's `max_output`."""

from __future__ import annotations

import io

from jail import errors
from jail.lifecycle.run import Run
from jail.receipt import Receipt
from jail.stdio.relay import MAX_LEFTOVER


class Collector:
    """Kills the run at the limit. If the program has ended first, its output is kept whole."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._limit = run.plan.policy.max_output if run.plan else None
        # A list of pieces would take many times the limit if a program wrote a byte at a time.
        self._outputs = {1: io.BytesIO(), 2: io.BytesIO()}
        self._within_limit = {1: 0, 2: 0}
        self._total = 0
        self._gave_up = False

    def add(self, number: int, data: bytes) -> bool:
        """Store output of stream `number`, and return whether to go on reading."""
        self._outputs[number].write(data)
        before, self._total = self._total, self._total + len(data)
        if self._limit is None:
            return True
        self._within_limit[number] += max(min(self._total, self._limit) - before, 0)
        if before <= self._limit < self._total:
            self._run.streams.overflowed = True
            self._run.jailed.kill("output")
        self._gave_up = self._total > self._limit + 2 * MAX_LEFTOVER
        return not self._gave_up

    def check_whole(self, stdout: object, stderr: object) -> None:
        """Raise if the finished run's output was cut, since `communicate` returns no status."""
        receipt = self._run.receipt
        if receipt and (stdout, stderr) != (None, None) and (self._gave_up or was_cut(self._run)):
            reason = "output" if self._gave_up else receipt.reason
            raise cut_short(reason, receipt, self._run.changes, stdout, stderr)

    def output(self, number: int) -> bytes:
        output = self._outputs[number]
        if self._limit is not None and self._run.receipt and self._run.receipt.reason == "output":
            output.truncate(self._within_limit[number])
        return output.getvalue()


def was_cut(run: Run) -> bool:
    """Whether a limit ended the run, perhaps in the middle of a character."""
    return run.receipt is not None and run.receipt.reason not in ("exited", "signaled")


def cut_short(
    reason: str, receipt: Receipt, changes: object, stdout: object, stderr: object
) -> Exception:
    """The error for output that is not whole. It carries as much as there is."""
    if reason in ("interrupted", "error"):
        why = f"the run ended early ({reason}); see the error's .receipt"
    else:
        key = "max_output" if reason == "output" else reason
        why = f"the run met its {key} limit; raise that with jail.Policy({key}=...)"
    error = errors.JailError(f"the output is incomplete, because {why}")
    vars(error).update(receipt=receipt, changes=changes, stdout=stdout, stderr=stderr)
    return error
