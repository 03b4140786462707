"""The commands that read the audit trail: `log`, `show`, `ps` and `kill`."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from jail import errors, text
from jail.audit import attachments, reader
from jail.audit.query import Query
from jail.cli import completion, receipt_text
from jail.cli.options import json_option, parse_age, sandbox_option
from jail.cli.output import print_json, say
from jail.cli.state_errors import state_errors
from jail.cli.trace_text import print_trace
from jail.receipt import Receipt
from jail.text import printable

if TYPE_CHECKING:
    from jail.audit.live import LiveRun

_REASONS = (
    *("exited", "signaled", "timeout", "cpu_time", "memory", "output"),
    *("refused", "error", "interrupted"),
)


def _parse_since(_context: click.Context, _option: object, value: str | None) -> float | None:
    if value is None:
        return None
    if (age := parse_age(value)) is not None:
        return time.time() - age
    try:
        return datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"'{printable(value)}' is not a time; try 10m, 2h, 3d or 2030-01-31T09:00"
        ) from None


def _parse_labels(
    _context: click.Context, _option: object, values: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"'{printable(value)}' has no value; write NAME=TEXT")
    return tuple((name, label) for name, _, label in (value.partition("=") for value in values))


@click.command()
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, sys.maxsize),
    default=20,
    metavar="COUNT",
    help="How many runs to list (default 20).",
)
@click.option("-a", "--all", "unlimited", is_flag=True, help="List every run that matches.")
@click.option(
    "--since", metavar="WHEN", callback=_parse_since, help="Started since: 10m, 3d, 2030-01-31."
)
@click.option(
    "--reason", "reasons", type=click.Choice(_REASONS), multiple=True, help="Ended so. Repeats."
)
@click.option(
    "--label",
    "labels",
    metavar="NAME=TEXT",
    multiple=True,
    callback=_parse_labels,
    help="Has this label. Repeats.",
)
@sandbox_option("Ran in this sandbox.")
@click.option(
    "--cwd",
    metavar="FOLDER",
    shell_complete=completion.folders,
    help="Ran in this folder or beneath it.",
)
@click.option("--here", is_flag=True, help="The same as --cwd .")
@click.option("--failed", is_flag=True, help="Ended in any way but exit 0.")
@click.option("--changed", is_flag=True, help="Changed files.")
@click.option("-f", "--follow", is_flag=True, help="List oldest first, then each run as it ends.")
@json_option("Print one whole receipt on each line.")
def log(
    limit: int,
    unlimited: bool,
    cwd: str | None,
    here: bool,
    follow: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List ended runs, newest first.

    \b
    Examples:
      pyjail log --here --failed
      pyjail log --since 2h --label agent=reviewer
      pyjail log --follow --json
    """
    if here and cwd is not None:
        raise click.UsageError("--here and --cwd both choose a folder; give only one")
    with state_errors():
        folder = "." if here else cwd
        query = Query(cwd=None if folder is None else os.path.realpath(folder), **filters)
        warn = _warner()
        count = None if unlimited else limit
        if follow:
            receipts = _recent_then_new(query, count, warn)
        else:
            receipts = islice(reader.runs(query, warn), count)
        if as_json:
            _print(json.dumps(receipt.to_dict()) for receipt in receipts)
        elif not _print(_log_lines(receipts)) and count != 0:
            warn("no run matches" if query != Query() else "no run is recorded yet")


@click.command()
@click.argument("run", required=False, shell_complete=completion.runs)
@click.option("-a", "--all", "whole", is_flag=True, help="Add policy and mounts; cut no list.")
@click.option("--stdin", is_flag=True, help='Print its input, kept by audit = "full".')
@click.option("--stdout", is_flag=True, help="Print its output, likewise.")
@click.option("--stderr", is_flag=True, help="Print its error output, likewise.")
@click.option("--trace", is_flag=True, help='Print its system calls, kept by audit = "trace".')
@json_option("Print the whole receipt as JSON, or with --trace one call on each line.")
def show(run: str | None, whole: bool, trace: bool, as_json: bool, **streams: bool) -> None:
    """Show the receipt of one run.

    RUN is the start of an id. The default is the last run to end.

    \b
    Examples:
      pyjail show
      pyjail show 3fa8 --json
      pyjail show 3fa8 --stdout > output.txt
      pyjail show 3fa8 --trace | grep ENOENT
    """
    chosen = [name for name, wanted in streams.items() if wanted]
    if len(chosen) + (as_json or trace) > 1:
        raise click.UsageError("give only one of --stdin, --stdout, --stderr and --json or --trace")
    with state_errors():
        receipt, running = (_last(), False) if run is None else reader.lookup(run)
        if chosen:
            _print_stream(receipt, chosen[0])
        elif trace:
            print_trace(receipt, as_json=as_json)
        elif as_json:
            if running:
                say("this run is still live; its receipt says `interrupted` until it ends")
            print_json(receipt.to_dict())
        else:
            _print(receipt_text.describe(receipt, running=running, whole=whole))
            _print(_stream_hints(receipt))


@click.command()
@json_option("Print a JSON array.")
def ps(as_json: bool) -> None:
    """List live runs, with their CPU time and memory.

    \b
    Examples:
      pyjail ps
      pyjail ps --json
    """
    from jail.audit import live  # psutil is slow to import, and the other commands do without

    with state_errors():
        runs = live.live_runs(_warner())
    if as_json:
        print_json([_live_fields(run) for run in runs])
    elif runs:
        heading = ("RUN", "PID", "AGE", "CPU", "MEMORY", "PROCESSES", "SANDBOX", "COMMAND")
        _print(receipt_text.table([heading, *map(_live_row, runs)]))
    else:
        say("no run is live")


@click.command()
@click.argument("run")
def kill(run: str) -> None:
    """End a live run and all its processes.

    RUN is the start of an id, as `pyjail ps` lists it.

    \b
    Example:
      pyjail kill 3fa8
    """
    from jail.audit import live

    with state_errors():
        receipt = live.kill(run)
    say(f"killed run {receipt.id[: reader.SHORT_ID]}")


def _warner() -> Callable[[str], None]:
    """Return a function that prints each distinct message only once."""
    said = set()

    def warn(message: str) -> None:
        if message not in said:
            said.add(message)
            say(message)

    return warn


def _print(lines: Iterable[str]) -> bool:
    """Return whether there was any line to print."""
    line = None
    for line in lines:
        click.echo(line)
    return line is not None


def _log_lines(receipts: Iterable[Receipt]) -> Iterator[str]:
    for index, receipt in enumerate(receipts):
        if index == 0:
            yield receipt_text.LOG_HEADING
        yield receipt_text.log_line(receipt)


def _recent_then_new(query: Query, count: int | None, warn: reader.Warn) -> Iterator[Receipt]:
    new = reader.follow(query, warn)  # before the listing, or a run that ends meanwhile is missed
    recent = list(islice(reader.runs(query, warn), count))
    listed = {receipt.id for receipt in recent}
    yield from reversed(recent)
    yield from (receipt for receipt in new if receipt.id not in listed)


def _last() -> Receipt:
    receipt = next(reader.runs(warn=_warner()), None)
    if receipt is None:
        raise errors.JailError("no run is recorded yet; start one with `pyjail exec -- COMMAND`")
    return receipt


def _print_stream(receipt: Receipt, name: str) -> None:
    file = attachments.read_attachment(receipt.id, name)
    if file is None:
        raise errors.JailError(
            f"the {name} of run {receipt.id[: reader.SHORT_ID]} was not recorded, or has expired; "
            "run with `--audit full` to keep it"
        )
    with file:
        chunks = iter(lambda: file.read(1 << 16), b"")
        for piece in receipt_text.escaped_stream(chunks) if sys.stdout.isatty() else chunks:
            click.echo(piece, nl=False)


def _stream_hints(receipt: Receipt) -> Iterator[str]:
    rows = []
    for stored in (*attachments.STREAMS, attachments.TRACE):
        if file := attachments.read_attachment(receipt.id, stored):
            name = stored.partition(".")[0]
            with file:
                size = text.size(os.fstat(file.fileno()).st_size)
            rows.append(
                (f"  {name}", size, f"pyjail show {receipt.id[: reader.SHORT_ID]} --{name}")
            )
    if rows:
        yield from ("", "recorded", *receipt_text.table(rows))


def _live_fields(run: LiveRun) -> dict[str, Any]:
    names = ("id", "argv", "cwd", "started", "labels", "runner", "sandbox")
    measured = {name: value for name, value in vars(run).items() if name != "receipt"}
    return {name: getattr(run.receipt, name) for name in names} | measured


def _live_row(run: LiveRun) -> tuple[str, ...]:
    receipt = run.receipt
    return (
        receipt.id[: reader.SHORT_ID],
        str(run.pid or "-"),
        receipt_text.elapsed(time.time() - receipt.started),
        "-" if run.cpu_time is None else receipt_text.elapsed(run.cpu_time),
        "-" if run.memory is None else text.size(run.memory),
        "-" if run.processes is None else str(run.processes),
        printable(receipt.sandbox or "-"),
        receipt_text.command(receipt.argv),
    )
