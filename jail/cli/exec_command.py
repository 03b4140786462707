"""The options of `pyjail exec`."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator

import click

from jail import errors, text
from jail.cli import completion
from jail.cli.execute import execute
from jail.cli.options import policy_options
from jail.cli.output import say
from jail.lifecycle.call import Call
from jail.lifecycle.run_context import RunContext, absolute
from jail.policy import Policy
from jail.receipt import Receipt
from jail.runners.namespace.pool import Pool

_PROGRESS_AFTER, _PROGRESS_EVERY = 0.5, 0.1  # seconds


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--cwd", metavar="DIR", shell_complete=completion.folders, help="Folder to start in.")
@click.option(
    "--receipt",
    "receipt_file",
    metavar="FILE",
    shell_complete=completion.paths,
    help="Write the receipt there, as JSON.",
)
@click.option(
    "--sandbox",
    metavar="NAME",
    shell_complete=completion.sandboxes,
    help="Run in this lasting sandbox, making it if need be.",
)
@click.option("--yes", "-y", is_flag=True, help="Approve whatever would be asked.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing of pyjail's own but errors.")
@policy_options
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=completion.paths
)
def exec_command(
    command: tuple[str, ...],
    policy: Policy | None,
    cwd: str | None,
    receipt_file: str | None,
    sandbox: str | None,
    yes: bool,
    quiet: bool,
) -> int:
    """Run COMMAND in a jail.

    \b
    Examples:
      pyjail exec -- python script.py
      pyjail exec --memory 256M --timeout 30s --read ~/data -- python train.py
      pyjail exec --allow-host api.example.com --sandbox task -- ./agent

    Exits with the program's status, or 128+N for signal N, 124 for a time limit, 125 if pyjail
    fails or refuses, 126 if the program cannot be run, and 127 if it is not found.
    """
    tell = (lambda message: None) if quiet else say
    approve = (lambda request: True) if yes else None
    call = Call(
        list(command), cwd=None if cwd is None else absolute(cwd), approve=approve, say=tell
    )
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context(_receipt_writer(receipt_file)) if receipt_file else None
        if sandbox is None:
            return execute(RunContext(policy, Pool(keep_spares=False)), call, keep)
        from jail.api.sandbox import resume_with_flags

        with _copy_progress(quiet) as progress:
            box, context, start = resume_with_flags(sandbox, policy, call.cwd, progress, say)
        stack.enter_context(box)
        return execute(context, call._replace(cwd=start), keep)


@contextlib.contextmanager
def _receipt_writer(path: str) -> Iterator[Callable[[Receipt], None]]:
    """Opened first: a bad path then runs nothing, and the program cannot put a symlink there."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise errors.PolicyError(
            f"--receipt {path}: {error.strerror}; choose another file"
        ) from None

    def write(receipt: Receipt) -> None:
        if stat.S_ISREG(os.fstat(fd).st_mode) and not path.startswith("/dev/"):
            file.truncate(0)
        file.write(json.dumps(receipt.to_dict(), indent=2) + "\n")

    with open(fd, "a") as file:
        yield write


@contextlib.contextmanager
def _copy_progress(quiet: bool) -> Iterator[Callable[[int, int], None]]:
    on_terminal = sys.stderr.isatty()
    due, shown = time.monotonic() + _PROGRESS_AFTER, False

    def show(files: int, size: int) -> None:
        nonlocal due, shown
        if not quiet and time.monotonic() >= due:
            due, shown = time.monotonic() + _PROGRESS_EVERY * (1 if on_terminal else 50), True
            line = f"pyjail: copying the workspace: {text.plural(files, 'file')}, {text.size(size)}"
            print(f"\r{line}\x1b[K" if on_terminal else f"{line}\n", end="", file=sys.stderr)

    try:
        yield show
    finally:
        if shown and on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
