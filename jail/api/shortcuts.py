"""The functions that `subprocess` builds on `run`, for any `run`: the module's or a sandbox's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from jail.api.results import CompletedProcess
from jail.lifecycle.collector import cut_short
from jail.stdio.streams import PIPE, STDOUT

RunLike: TypeAlias = Callable[..., CompletedProcess[Any]]


def call(run: RunLike, /, *args: Any, **options: Any) -> int:
    return run(*args, **options).returncode


def check_call(run: RunLike, /, *args: Any, **options: Any) -> int:
    return run(*args, check=True, **options).returncode


def check_output(run: RunLike, /, *args: Any, **options: Any) -> Any:
    for name in ("stdout", "check"):
        if name in options:
            raise ValueError(f"{name} argument not allowed, it will be overridden.")
    if "input" in options and options["input"] is None:
        is_text = any(map(options.get, ("text", "universal_newlines", "encoding", "errors")))
        options["input"] = "" if is_text else b""
    return run(*args, stdout=PIPE, check=True, **options).stdout


def getstatusoutput(run: RunLike, cmd: str | bytes, /, **options: Any) -> tuple[int, str]:
    done = run(cmd, shell=True, text=True, stdout=PIPE, stderr=STDOUT, **options)
    if (reason := done.receipt.reason) not in ("exited", "signaled"):
        raise cut_short(reason, done.receipt, done.changes, done.stdout, None)
    return done.returncode, done.stdout.removesuffix("\n")
