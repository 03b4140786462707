"""The system calls that `audit = "trace"` stores. docs/formats.md describes the file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from jail import errors
from jail.audit import attachments
from jail.receipt import SystemCall
from jail.text import size

FORMAT = 1
MAX_CALLS = 250_000
MAX_BYTES = 64 << 20
_CLONE_UNTRACED = 0x0080_0000


class TraceWriter:
    """Raises OSError. `gaps` says in words what the trace lacks."""

    def __init__(self, run_id: str) -> None:
        self.gaps: list[str] = []
        self._file = attachments.open_attachment(run_id, attachments.TRACE)
        self._calls = self._bytes = 0
        self._is_full = False
        self._write({"format": FORMAT})

    def add(self, calls: list[SystemCall]) -> bool:
        """Return whether there is room for more."""
        for call in calls:
            if self._calls >= MAX_CALLS or self._bytes >= MAX_BYTES:
                self._is_full = True
                cap = f"{MAX_CALLS:,} calls" if self._calls >= MAX_CALLS else size(MAX_BYTES)
                self.note_gap(f"the trace met its cap of {cap}, and lacks all later calls")
                break
            self._calls += 1
            self._write(vars(call))
            if call.name == "clone" and call.args[0] & _CLONE_UNTRACED:
                self.note_gap("the trace lacks the calls of a process made with CLONE_UNTRACED")
        self._file.flush()  # so that a live run can be read
        return not self._is_full

    def note_gap(self, gap: str) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)

    def close(self) -> None:
        with self._file:
            self._write({"gaps": self.gaps})

    def _write(self, record: dict[str, Any]) -> None:
        self._bytes += self._file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")


class TraceReader:
    """Iterate for the calls. Afterwards, `gaps` says in words what the trace lacks."""

    def __init__(self, run_id: str) -> None:
        self.gaps = ["the trace has no end: its run is live or was cut short, or it is damaged"]
        file = attachments.read_attachment(run_id, attachments.TRACE)
        if file is None:
            raise errors.JailError(
                f"the system calls of run {run_id[:8]} were not recorded, or have expired;"
                " run with `--audit trace` to keep them"
            )
        self._file: BinaryIO = file
        match _record(file.readline()):
            case {"format": int(version)} if version == FORMAT:
                return
            case {"format": int(version)} if version > FORMAT:
                problem = f"has format {version}, which is newer than this pyjail; upgrade pyjail"
            case _:
                problem = "is damaged; run the command again"
        file.close()
        raise errors.JailError(f"the trace of run {run_id[:8]} {problem}")

    def __iter__(self) -> Iterator[SystemCall]:
        with self._file:
            for line in self._file:
                match _record(line):
                    case {
                        "time": float(time),
                        "thread": int(thread),
                        "name": str(name),
                        "args": [int(), int(), int(), int(), int(), int()] as args,
                        "paths": [] | [str()] | [str(), str()] as paths,
                        "result": int() | None as result,
                    }:
                        yield SystemCall(time, thread, name, tuple(args), tuple(paths), result)
                    case {"gaps": list(gaps)}:
                        self.gaps = [*map(str, gaps)]
                    case _:
                        return


def _record(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
