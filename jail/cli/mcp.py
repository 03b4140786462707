"""`pyjail mcp`: one sandbox, served to a model."""

from __future__ import annotations

import os
import signal

import click

from jail import errors
from jail.api.sandbox import Sandbox, resume_with_flags
from jail.cli import completion
from jail.cli.options import policy_options
from jail.policy import Policy

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@click.command("mcp")
@click.option(
    "--sandbox",
    "name",
    metavar="NAME",
    shell_complete=completion.sandboxes,
    help="Serve this lasting sandbox, making it if need be. Without one, changes are lost at exit.",
)
@click.option("--yes", "-y", is_flag=True, help="Approve what needs approval, instead of refusing.")
@policy_options
def mcp(policy: Policy | None, name: str | None, yes: bool) -> None:
    """Serve a sandbox over MCP, on standard input and output.

    \b
    Examples:
      pyjail mcp --workspace ~/project --sandbox task
      pyjail mcp --memory 512M --allow-host api.example.com

    The tools are run_shell, run_python, read_file, write_file, diff, snapshot and rollback. The
    model cannot change the policy. Afterwards, review with `pyjail diff --sandbox NAME`.
    """
    _refuse_applying(policy)
    try:
        from jail.integrations.mcp.server import serve
    except ImportError as error:
        raise errors.UnavailableError(str(error)) from None
    with _open(name, policy) as sandbox:
        _close_on_signals(sandbox)
        try:
            serve(sandbox, yes)
        finally:
            _ignore_signals()


def _open(name: str | None, policy: Policy | None) -> Sandbox:
    if name is None:
        return Sandbox(policy=policy)
    sandbox, venue, _ = resume_with_flags(name, policy, None, lambda files, size: None)
    try:
        _refuse_applying(venue.policy)  # the stored one
    except errors.PolicyError:
        sandbox.close()
        raise
    return sandbox


def _refuse_applying(policy: Policy | None) -> None:
    if policy and policy.changes == "apply":
        raise errors.PolicyError(
            "changes=apply would let the model write to the host; pass --changes keep"
            " --sandbox NAME, and run `pyjail apply --sandbox NAME` afterwards"
        )


def _close_on_signals(sandbox: Sandbox) -> None:
    """Unwinding would hang: one of the SDK's threads is blocked in a read of standard input."""

    def close(number: int, frame: object) -> None:
        _ignore_signals()
        try:
            sandbox.close()
        finally:
            os._exit(128 + number)

    for number in _ENDING:
        signal.signal(number, close)


def _ignore_signals() -> None:
    """An impatient client must not cut short the saving of the sandbox's files."""
    for number in _ENDING:
        signal.signal(number, signal.SIG_IGN)
