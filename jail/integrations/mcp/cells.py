"""The server's side of `run_python`. A cell can forge its whole report, so none is trusted."""

from __future__ import annotations

import base64
import binascii
import signal
from importlib import resources
from typing import NamedTuple

import anyio

from jail.integrations.commands import Commands, Finished, in_thread, printable, remarks

MAX_FIGURES, MAX_IMAGE = 8, 3 << 20
PNG = b"\x89PNG\r\n\x1a\n"
_HOME = "/tmp/.pyjail-python"
_MAX_REPORT_LINES, _MAX_LINE = 100, 200
_CUT = "... (the rest is left out)"
_SIGNALS = {str(-number): number.name for number in signal.Signals}


class Report(NamedTuple):
    """What a call wrote to its standard error.

    In `words`, `ready` says that the cell was handed on, `new` that a new session ran it, and
    `died` that the session ended, with which status.
    """

    words: dict[str, str]
    figures: list[bytes]
    remarks: list[str]


class Cells:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._turn = anyio.Lock()  # or a cell's time would run while it waits for another
        self._is_installed = False
        self._had_variables = False

    def forget(self) -> None:
        """The sandbox's processes have been ended, and the model has been told."""
        self._is_installed = self._had_variables = False

    async def run(self, code: str, timeout: float) -> tuple[Finished, list[bytes], list[str]]:
        """The call, its figures, and remarks for the model."""
        async with self._turn:
            if not self._is_installed:
                await in_thread(self._install)
            env = {"MPLBACKEND": "agg"} | await self._commands.environment()
            path = ":".join(filter(None, (_HOME, env.get("PYTHONPATH"))))
            env |= {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
            done = await self._commands.run_async(["python3", "-c", code], env=env, timeout=timeout)
            report = read_report(done.stderr)
            said = (
                remarks(done.receipt)
                + report.remarks
                + self._remarks_on_variables(done, report.words)
            )
            return done, report.figures, said

    def _install(self) -> None:
        source = resources.files("jail.integrations.mcp").joinpath("interpreter.py").read_bytes()
        self._commands.sandbox.write_file(f"{_HOME}/sitecustomize.py", source)

    def _remarks_on_variables(self, done: Finished, words: dict[str, str]) -> list[str]:
        """Tell the model if earlier variables were lost, or out of this cell's reach."""
        self._is_installed = "ready" in words
        if done.receipt.runner == "container":
            risk = f"risk score {done.receipt.risk.score}"
            return [f"this ran by itself in a container ({risk}), sharing files but no variables"]
        if "ready" not in words and done.receipt.reason == "exited":
            return [f"this ran by itself, without earlier variables: {_HOME} could not be loaded"]
        said = []
        if "new" in words and self._had_variables:
            said.append("Python was restarted before this ran: earlier variables are gone")
        self._had_variables = "died" not in words
        if "died" in words:
            status = _SIGNALS.get(words["died"], f"status {words['died'] or 'unknown'}")
            said.append(f"Python died ({status}): its variables are gone; files are kept")
        elif done.receipt.reason != "exited":
            said.append("the code was interrupted; the next call will say if variables were lost")
        return said


def read_report(data: bytes) -> Report:
    report = Report({}, [], [])
    left_out = 0
    lines = data.split(b"\n", _MAX_REPORT_LINES)
    for line in lines[:_MAX_REPORT_LINES]:
        word, _, text = line.partition(b" ")
        if word in (b"ready", b"new", b"died"):
            report.words[word.decode()] = _short(text)
        elif word == b"figure":
            if len(report.figures) < MAX_FIGURES and (image := _png(text)):
                report.figures.append(image)
            else:
                left_out += 1
        elif line:  # from a Python that did not get as far as the hand-over
            report.remarks.append(_short(line))
    if rest := b"".join(lines[_MAX_REPORT_LINES:]):
        report.remarks.append(f"{len(rest)} more bytes of figures and messages left out")
    if left_out:
        report.remarks.append(
            f"figures left out: {left_out}; the limit is {MAX_FIGURES}, of {MAX_IMAGE >> 20}M each"
        )
    return report


def _short(text: bytes) -> str:
    shown = printable(text[:_MAX_LINE].decode(errors="replace"))
    is_whole = max(len(text), len(shown)) <= _MAX_LINE
    return shown if is_whole else shown[: _MAX_LINE - len(_CUT)] + _CUT


def _png(encoded: bytes) -> bytes | None:
    try:
        image = base64.b64decode(encoded, validate=True)
    except binascii.Error:
        return None
    return image if image.startswith(PNG) and len(image) <= MAX_IMAGE else None
