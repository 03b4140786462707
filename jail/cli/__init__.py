"""The `pyjail` command: arguments in, text out."""

from __future__ import annotations

import os
import sys

from jail import imports
from jail.host import platform

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    imports.finder.owns_process = True
    platform.fill_closed_streams()
    if sys.argv[1:2] == ["exec"] and platform.is_supported():
        from jail.cli.arguments import parse_exec

        if parsed := parse_exec(sys.argv[2:]):
            _exec_and_exit(*parsed)
    from jail.cli.group import run

    run()


def _exec_and_exit(command: list[str], given: dict[str, list[str]]) -> NoReturn:
    import atexit

    from jail.cli.execute import execute
    from jail.cli.output import exit_status

    status = exit_status(lambda: execute(command, given))
    # The handlers wait for the jails to go. The rest of Python's shutdown would add a tenth to the
    # time, and no output is buffered.
    atexit._run_exitfuncs()
    os._exit(status)
