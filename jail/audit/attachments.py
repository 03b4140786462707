"""What `audit = "full"` keeps beside a receipt: the standard streams, and what a replay needs."""

from __future__ import annotations

import io
import os

from jail import errors
from jail.audit import folders, schedule
from jail.audit.encoding import to_json
from jail.host.state import state_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

FOLDER = "attachments"
STREAMS = ("stdin", "stdout", "stderr")
TRACE = "trace.jsonl"
_REPLAY = "replay.json"
_REPLAY_FORMAT = 1


class _Counted(io.FileIO):
    """A file whose size counts towards the next sweep when it is closed."""

    def close(self) -> None:
        if not self.closed:
            schedule.note_written(os.fstat(self.fileno()).st_size)
        super().close()


def open_attachment(run_id: str, name: str) -> BinaryIO:
    """A new buffered file for one of STREAMS, which the caller closes. Raises OSError."""
    _check(run_id, name)
    state_folder(FOLDER)  # or it would be made on the way, with the default mode
    path = f"{state_folder(f'{FOLDER}/{run_id}')}/{name}"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    return io.BufferedWriter(_Counted(descriptor, "w"))


def read_attachment(run_id: str, name: str) -> BinaryIO | None:
    """The open file, or None if it was never recorded or has expired."""
    _check(run_id, name)
    try:
        return open(f"{folders.existing(FOLDER)}/{run_id}/{name}", "rb")
    except FileNotFoundError:
        return None


def write_replay(run_id: str, facts: dict[str, Any]) -> None:
    """Keep `facts`, any JSON object, for `read_replay`. Raises OSError."""
    with open_attachment(run_id, _REPLAY) as file:
        file.write(to_json({"format": _REPLAY_FORMAT, "facts": facts}).encode() + b"\n")


def read_replay(run_id: str) -> dict[str, Any] | None:
    """What `write_replay` was given, or None if it was never recorded or has expired."""
    import json

    file = read_attachment(run_id, _REPLAY)
    if file is None:
        return None
    with file:
        try:
            stored = json.load(file)
        except (ValueError, RecursionError):
            stored = None
    match stored:
        case {"format": int(version)} if version > _REPLAY_FORMAT:
            problem = f"has format {version}, which is newer than this pyjail; upgrade pyjail"
        case {"format": 1, "facts": dict(facts)}:
            return facts
        case _:
            problem = f"is damaged; `pyjail show {run_id}` gives the command to run by hand"
    raise errors.JailError(f"cannot replay {run_id}: its {_REPLAY} {problem}")


def _check(run_id: str, name: str) -> None:
    """Refuse an id or a name that could lead out of the folder, since both go into a path."""
    if not run_id.isalnum() or name not in (*STREAMS, TRACE, _REPLAY):
        raise ValueError(f"no attachment can be called {run_id!r}/{name!r}")
