"""`pyjail exec` as click sees it: its help, its completion and its usage errors."""

from __future__ import annotations

from typing import Any

import click

from jail.cli import completion
from jail.cli.arguments import EXEC_OPTIONS
from jail.cli.execute import execute
from jail.cli.options import declared, take_given


@click.command("exec", context_settings={"allow_interspersed_args": False})
@declared(*EXEC_OPTIONS)
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=completion.paths
)
def exec_command(command: tuple[str, ...], **values: Any) -> int:
    """Run COMMAND in a jail.

    \b
    Examples:
      pyjail exec -- python script.py
      pyjail exec --memory 256M --timeout 30s --read ~/data -- python train.py
      pyjail exec --allow-host api.example.com --sandbox task -- ./agent

    Exits with the program's status, or 128+N for signal N, 124 for a time limit, 125 if pyjail
    fails or refuses, 126 if the program cannot be run, and 127 if it is not found.
    """
    return execute(list(command), take_given(EXEC_OPTIONS, values))
