"""The policy's flags, made from the declarations of its keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from jail.cli import completion
from jail.policy import flags
from jail.policy.model import KEYS, Key

T = TypeVar("T")

# Not types: the policy checks paths itself, so that all mistakes come in one message.
_COMPLETED = {
    "DIR": completion.folders,
    **dict.fromkeys(("PATH", "GLOB", "PROFILE"), completion.paths),
}


def policy_options(command: Callable[..., T]) -> Callable[..., T]:
    """Add `--policy FILE` and every key's flag, and pass on one argument, `policy`.

    It is None when none of them was given. Bad values raise `PolicyError`.
    """

    @functools.wraps(command)
    def with_policy(*args: Any, policy_file: tuple[str, ...], **options: Any) -> T:
        if len(policy_file) > 1:  # keeping the last would silently drop the other's limits
            raise click.UsageError("--policy can be given only once; merge the files")
        file = policy_file[0] if policy_file else None
        words = {name: options.pop(f"policy_{name}") for name in KEYS}
        words = {name: value for name, value in words.items() if value not in (None, ())}
        policy = flags.from_flags(words, file) if words or file is not None else None
        return command(*args, policy=policy, **options)

    for key in reversed(KEYS.values()):
        _option(key)(with_policy)
    return click.option(
        "--policy",
        "policy_file",
        metavar="FILE",
        shell_complete=completion.paths,
        multiple=True,
        help="A TOML policy. Flags override its values and add to its lists.",
    )(with_policy)


def _option(key: Key) -> Callable[[Callable[..., Any]], object]:
    choices = () if isinstance(key.parser, str) else key.parser
    completed = click.Choice(choices).shell_complete if choices else _COMPLETED.get(key.metavar)
    notes = [
        f"One of {', '.join(choices)}." if choices else "",
        "Repeatable." if flags.repeats(key) else "",
        f"[default: {default}]" if (default := flags.default_text(key)) else "",
    ]
    return click.option(
        key.flag,
        f"policy_{key.name}",
        metavar=key.metavar,
        multiple=flags.repeats(key),
        shell_complete=completed,
        help=" ".join(filter(None, (key.help.replace("`", ""), *notes))),
    )
