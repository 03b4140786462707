"""`pyjail replay`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import click

from jail import errors
from jail.audit import reader
from jail.cli import completion, receipt_text
from jail.cli.arguments import YES
from jail.cli.options import declared, json_option
from jail.cli.output import print_json, say
from jail.cli.state_errors import state_errors
from jail.policy import Policy
from jail.receipt import Receipt
from jail.replay.replay import Difference, Replay
from jail.text import printable
from jail.workspace.diff.hunks import hunks

DIFFERED = 1
_MOST_LINES, _LINE_WIDTH = 20, 200


@click.command()
@click.argument("run", required=False, shell_complete=completion.runs)
@click.option(
    "--env", "variables", metavar="NAME=VALUE", multiple=True, help="A value that was not stored."
)
@click.option(
    "--policy",
    "policy_file",
    metavar="FILE",
    shell_complete=completion.paths,
    help="Take variables and mocks' text from this file.",
)
@click.option(
    "--online/--offline",
    help="Give it the run's network, so that requests are sent again. [default: offline]",
)
@declared(YES)
@json_option("Print JSON, with nothing cut short.")
def replay(
    run: str | None,
    variables: tuple[str, ...],
    policy_file: str | None,
    online: bool,
    yes: bool,
    as_json: bool,
) -> int:
    """Run a recorded run again, and show what came out differently.

    RUN is the start of an id. The default is the last run that is not itself a replay.
    A replay has no network unless you pass --online, and never writes to the host: its changes are
    compared and dropped, write grants become read-only, and host tools answer nothing. Input and
    output need `--audit full` on the run.

    \b
    Examples:
      pyjail replay
      pyjail replay 3fa8 --env MODE=test --online

    Exits with 0 if nothing differed, 1 if something did, and 125 if it cannot replay.
    """
    if not all("=" in entry for entry in variables):
        raise click.UsageError("--env takes NAME=VALUE")
    supplied = [
        Policy() if policy_file is None else Policy.load(policy_file),
        Policy(env=variables),
    ]
    with state_errors():
        again = Replay(_last() if run is None else reader.find(run), supplied, online=online)
    again.run((lambda request: True) if yes else None, say)
    if as_json:
        ids = {"run": again.original.id, "replay": again.receipt.id}
        differences = [difference.to_dict() for difference in again.differences]
        print_json(ids | {"differences": differences, "caveats": again.caveats})
    else:
        click.echo("\n".join(map(printable, _lines(again))))
    return DIFFERED if again.differences else 0


def _last() -> Receipt:
    if receipt := reader.latest(lambda receipt: "replay_of" not in receipt.labels):
        return receipt
    raise errors.JailError("no run is recorded yet; start one with `pyjail exec -- COMMAND`")


def _lines(again: Replay) -> Iterator[str]:
    was, now = again.original, again.receipt
    outcome = "it came out differently" if again.differences else "no difference"
    yield f"replayed {was.id[: reader.SHORT_ID]} as {now.id[: reader.SHORT_ID]}: {outcome}"
    for difference in again.differences:
        rows = _rows(difference, again)
        yield from ("", difference.what)
        yield from (f"  {row[:_LINE_WIDTH]}" for row in islice(rows, _MOST_LINES))
        if next(rows, None) is not None:
            yield "  ... and more; --json has it all"
    if again.caveats:
        yield from ("", "not reproduced", *(f"  {caveat}" for caveat in again.caveats))


def _rows(difference: Difference, again: Replay) -> Iterator[str]:
    """As in a diff, `-` is the run and `+` the replay."""
    was, now = difference.was, difference.now
    if difference.what in ("stdout", "stderr"):
        lines = hunks(was.splitlines(keepends=True), now.splitlines(keepends=True))
        yield from (line.removesuffix("\n") for line in lines)
        return
    if difference.what == "contents":
        yield from was
        return
    if difference.what == "result":
        was, now = receipt_text.result(again.original), receipt_text.result(again.receipt)
    for sign, side in (("-", was), ("+", now)):
        yield from (sign + item for item in ([side] if isinstance(side, str) else side))
