"""Printing the system calls of a run, for `pyjail show --trace`."""

from __future__ import annotations

import errno
import json
import sys

from jail.audit.trace import TraceReader
from jail.cli.output import say
from jail.receipt import Receipt, SystemCall
from jail.text import printable

_MAX_ERRNO = 4095
# The kernel's own codes for a call that a signal has interrupted. The program never sees them.
_RESTARTS = {
    512: "ERESTARTSYS",
    513: "ERESTARTNOINTR",
    514: "ERESTARTNOHAND",
    516: "ERESTART_RESTARTBLOCK",
}
_ERRORS = {**errno.errorcode, **_RESTARTS}


def print_trace(receipt: Receipt, *, as_json: bool) -> None:
    trace = TraceReader(receipt.id)
    for call in trace:
        if as_json:
            line = json.dumps(vars(call) | {"error": _error(call)})
        else:
            line = printable(_line(call, receipt.started))
        sys.stdout.write(line + "\n")
    sys.stdout.flush()
    for gap in trace.gaps:
        say(gap)


def _line(call: SystemCall, started: float) -> str:
    shown = [*map(_quoted, call.paths)] or [*map(_number, call.args)]
    result = "?" if call.result is None else _error(call) or _number(call.result)
    return f"{call.time - started:9.6f} {call.thread:5} {call.name}({', '.join(shown)}) = {result}"


def _error(call: SystemCall) -> str | None:
    code = -(call.result or 0)
    return _ERRORS.get(code, f"errno {code}") if 0 < code <= _MAX_ERRNO else None


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _number(value: int) -> str:
    return str(value) if value < 1 << 20 else hex(value)
