"""Choosing the run or sandbox that `diff`, `apply` and `discard` act on.

When more than one could be meant, the candidates are listed and nothing is chosen.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
from itertools import islice

import click

from jail import errors
from jail.audit import reader
from jail.audit.decoding import Unreadable, from_line
from jail.audit.query import Query, workspace_of
from jail.cli.output import say
from jail.plan_cache import current_folder
from jail.receipt import Receipt
from jail.sandbox.sandbox_policy import check_folder
from jail.workspace.diff import kept, unrecorded
from jail.workspace.storage import catalog
from jail.workspace.store import Store

_MOST_LISTED = 5
_LONGEST_COMMAND = 40
# The statuses with which a shell reports that a signal killed its command.
_KILLED = {
    128 + signal.Signals[f"SIG{name}"] for name in "HUP INT QUIT KILL TERM XCPU XFSZ".split()
}


def choose(prefix: str | None, command: str) -> str:
    """The whole id of the run that `pyjail COMMAND [PREFIX]` is about."""
    receipt = _last_here(command) if prefix is None else _named(prefix)
    if isinstance(receipt, str):
        return receipt
    if command != "discard" and kept.exists(receipt.id) and (how := _cut_short(receipt)):
        problem = f"run {_short(receipt)} {how}, so its files may be half-written"
        if prefix is None and command == "apply":
            raise errors.JailError(
                f"nothing was applied: {problem}; see `pyjail diff {_short(receipt)}`, and take"
                f" them anyway with `pyjail apply {_short(receipt)}`"
            )
        say(problem)
    return receipt.id


def check_last_call(sandbox: str) -> None:
    """Refuse `pyjail apply` without arguments if the last call in the sandbox was cut short."""
    last = reader.latest(query=Query(folder=current_folder()))
    if last and (how := _cut_short(last)):
        raise errors.JailError(
            f"nothing was applied: the last call {how}, so its files may be half-written; see"
            f" `pyjail diff`, and take them anyway with `pyjail apply --sandbox {sandbox}`"
        )


def chosen_sandbox(run: str | None, name: str | None, workspace: str | None) -> str | None:
    """The sandbox that the command acts on, or None if it acts on a run."""
    if name is None and workspace is not None:
        raise click.UsageError("--workspace says where a sandbox belongs, so it needs --sandbox")
    if name is None:
        return _left_by_mcp() if run is None else None
    if catalog.exists(name):
        with catalog.explained("read the sandbox"), catalog.needing_files(name):
            belongs_to = catalog.read_state(name)["workspace"]
        check_folder(name, belongs_to, workspace)
    return name


def _left_by_mcp() -> str | None:
    """The sandbox in which an unnamed `pyjail mcp` left work, unless a run here has come since."""
    here = current_folder()
    for saved, name in catalog.temporary(here) if here else ():
        if reader.latest(lambda receipt: not receipt.sandbox, Query(since=saved, cwd=here)):
            return None
        with Store.borrow(name) as store:
            if store.has_files and store.changes():
                return name
    return None


def _named(prefix: str) -> Receipt | str:
    """The run's receipt, or just its id if the receipt has gone and the changes are still kept."""
    try:
        receipt = reader.find(prefix)
    except errors.JailError as error:
        if os.path.lexists(prefix):
            raise click.UsageError(
                f"paths go after `--`, as in `-- {shlex.quote(prefix)}`"
            ) from None
        found = [run for run in kept.runs() if run.startswith(prefix.lower())]
        if len(prefix) >= reader.SHORT_ID and len(found) == 1 and type(error) is errors.JailError:
            return found[0]
        raise
    if receipt.sandbox:
        raise errors.JailError(
            f"run {prefix} left its changes in a sandbox; use --sandbox {receipt.sandbox}"
        )
    return receipt


def _cut_short(receipt: Receipt) -> str:
    """How the run was stopped early, or "" if it finished by itself."""
    if receipt.reason == "interrupted":
        return "was interrupted"
    if receipt.reason == "error":
        return "ended in an error of pyjail's"
    if receipt.reason not in ("exited", "signaled"):
        return f"was ended by the {receipt.reason} limit"
    if met := [event.target for event in receipt.events if event.kind == "limit"]:
        return f"met the {met[0]} limit"
    return "was killed" if receipt.reason == "signaled" or receipt.returncode in _KILLED else ""


def _last_here(command: str) -> Receipt:
    """The last run to end in or beneath this folder, if it is the only one that can be meant."""
    here = current_folder()
    query = Query(folder=here)
    # A replay repeats the run that the user has in mind, and keeps no changes.
    ended = (run for run in reader.runs(query) if "replay_of" not in run.labels)
    last = next(ended, None) if here else None
    if last is None:
        raise _refusal("this folder has no recorded run", here, command)
    workspace = kept.workspace_of(last.id) or workspace_of(last) or here
    which = f"the last run here, {_described(last)},"
    if unrecorded.last(workspace) > last.started + last.duration:
        doubt = 'the last run here left no receipt, as with audit = "off"'
    elif last.sandbox:
        doubt = f"{which} was in a sandbox: use `pyjail {command} --sandbox {last.sandbox}`"
    elif not kept.exists(last.id):
        doubt = f"{which} " + ("has no kept changes" if last.changes else "changed nothing")
    elif here not in (last.cwd, workspace):
        doubt = f"{which} belongs to {workspace}: use `pyjail {command} {_short(last)}`"
    elif live := [run for run in _live(query) if run.started > last.started]:
        doubt = f"a later run, {_described(live[0])}, is still running"
    else:
        for other in ended:
            if other.started + other.duration <= last.started:
                break
            if _is_unapplied(other.id) or other.started > last.started:
                doubt = f"runs {_described(last)} and {_described(other)} ran here at the same time"
                raise _refusal(doubt, here, command)
        return last
    raise _refusal(doubt, here, command)


def _live(query: Query) -> list[Receipt]:
    found = []
    for slot, is_live in reader.filled_slots():
        with contextlib.suppress(Unreadable):
            if is_live and query.matches(receipt := from_line(slot.line)):
                found.append(receipt)
    return [receipt for receipt in found if "replay_of" not in receipt.labels]


def _refusal(doubt: str, here: str, command: str) -> Exception:
    waiting: dict[str, str] = {}
    if here:
        recorded = reader.runs(Query(folder=here, changed=True))
        for run in islice((run for run in recorded if _is_unapplied(run.id)), _MOST_LISTED):
            waiting[run.id] = _described(run)
        for run_id in islice(filter(_is_unapplied, kept.runs(here)), _MOST_LISTED - len(waiting)):
            waiting.setdefault(run_id, run_id[: reader.SHORT_ID])
    if not waiting:
        return errors.JailError(
            f"{doubt}; no run has kept changes to take in this folder; name one from"
            " `pyjail log --changed`, or give --sandbox NAME"
        )
    example = next(iter(waiting))[: reader.SHORT_ID]
    return errors.JailError(
        f"{doubt}; these have unapplied changes, newest first: {', '.join(waiting.values())};"
        f" name one, as in `pyjail {command} {example}`, or see `pyjail log --here --changed`"
    )


def _is_unapplied(run_id: str) -> bool:
    return kept.exists(run_id) and not kept.is_applied(run_id)


def _short(receipt: Receipt) -> str:
    return receipt.id[: reader.SHORT_ID]


def _described(receipt: Receipt) -> str:
    line = shlex.join(receipt.argv)
    cut = line if len(line) <= _LONGEST_COMMAND else line[: _LONGEST_COMMAND - 3] + "..."
    return f"{_short(receipt)} ({cut})"
