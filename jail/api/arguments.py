"""The arguments of `subprocess.Popen`, checked as it checks them and turned into a `Call`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from subprocess import SubprocessError
from typing import IO, Any, TypeAlias, TypedDict

from jail.host.platform import fill_closed_streams
from jail.lifecycle.approval import Request
from jail.lifecycle.call import Call
from jail.lifecycle.run_context import absolute
from jail.policy import Policy
from jail.receipt import Event
from jail.stdio.streams import DEVNULL, PIPE, STDOUT
from jail.stdio.text_mode import TextMode

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Command: TypeAlias = Path | Sequence[Path]
File: TypeAlias = int | IO[Any] | None
Environment: TypeAlias = Mapping[str, Path] | Mapping[bytes, Path]

_NOT_IN_A_JAIL = {
    "preexec_fn": "nothing of the caller's runs in a jail; use Policy(rlimits=...), umask= or"
    " start_new_session=",
    "user": "a jail chooses an unprivileged user itself; run the caller as that user instead",
    "group": "a jail chooses an unprivileged group itself; run the caller as that group instead",
    "extra_groups": "a jail has one group; grant files with Policy(read=...) or Policy(write=...)",
}


class Options(TypedDict, total=False):
    """What every way of starting a program takes, apart from its streams and text mode."""

    bufsize: int
    executable: Path | None
    preexec_fn: None
    close_fds: bool
    shell: bool
    cwd: Path | None
    env: Environment | None
    startupinfo: None
    creationflags: int
    restore_signals: bool
    start_new_session: bool
    pass_fds: Collection[int]
    user: None
    group: None
    extra_groups: None
    umask: int
    pipesize: int
    process_group: int | None
    policy: Policy | None
    approve: Callable[[Request], bool] | None
    on_event: Callable[[Event], object] | None


_KNOWN = frozenset(Options.__annotations__)
_NEED_NO_CHECK = frozenset(("cwd", "env", "shell", "executable", "approve", "on_event"))


_POSITIONAL = (
    *("bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn", "close_fds", "shell"),
    *("cwd", "env", "universal_newlines", "startupinfo", "creationflags", "restore_signals"),
    *("start_new_session", "pass_fds"),
)


def with_positional(more: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    if len(more) > len(_POSITIONAL):
        raise TypeError(f"at most {len(_POSITIONAL) + 1} arguments can be given by position")
    return dict(**dict(zip(_POSITIONAL, more, strict=False)), **options) if more else options


def parse(args: Any, options: dict[str, Any], *, attended: bool, python: bool = False) -> Call:
    fill_closed_streams()
    if not options:
        return Call(_argv(args, False, None), attended=attended, python=python)
    if not options.keys() <= _NEED_NO_CHECK:
        _check(options)
    get = options.get
    executable, shell, cwd, env = get("executable"), get("shell", False), get("cwd"), get("env")
    executable = None if executable is None else _text(executable)
    return Call(
        _argv(args, shell, executable),
        None if shell else executable,
        None if cwd is None else absolute(_text(cwd)),
        None if env is None else _environment(env),
        get("umask", -1),
        bool(get("start_new_session")),
        get("process_group") == 0,
        python,
        attended,
        False,
        get("approve"),
        get("on_event"),
    )


def _check(options: dict[str, Any]) -> None:
    get = options.get
    if unknown := options.keys() - _KNOWN:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    for name, why in _NOT_IN_A_JAIL.items():
        if get(name) is not None:
            raise ValueError(f"{name} is not supported: {why}")
    if get("process_group") not in (None, 0, -1):
        raise ValueError("a jail cannot join a process group of the host's; use process_group=0")
    for name in ("startupinfo", "creationflags"):
        if get(name):
            raise ValueError(f"{name} is only supported on Windows platforms")
    for name in ("bufsize", "pipesize", "umask"):
        if not isinstance(get(name, -1), int | None) or (name == "umask" and get(name, 0) is None):
            raise TypeError(f"{name} must be an integer")
    if get("pass_fds") and not get("close_fds", True):
        warnings.warn("pass_fds overriding close_fds.", RuntimeWarning, stacklevel=4)


def _text(value: Path) -> str:
    text = os.fsdecode(value)
    if "\0" in text:
        raise ValueError("embedded null byte")
    return text


def _argv(args: Any, shell: bool, executable: str | None) -> list[str]:
    if isinstance(args, os.PathLike) and shell:
        raise TypeError("path-like args is not allowed when shell is true")
    words: Iterable[Path] = [args] if isinstance(args, str | bytes | os.PathLike) else args
    argv = [_text(word) for word in words]
    if shell:
        return [executable or "/bin/sh", "-c", *argv]
    if not argv:
        raise IndexError("args is empty, so there is no program to run")
    return argv


def _environment(env: Environment) -> dict[str, str]:
    result = {_text(name): _text(value) for name, value in env.items()}
    if any("=" in name or not name for name in result):
        raise ValueError("illegal environment variable name")
    return result


def descriptor(stream: File, number: int) -> int:
    """The caller's descriptor for standard stream `number`, or PIPE, STDOUT or DEVNULL."""
    if stream is None:
        return number
    if stream == STDOUT and number != 2:
        raise ValueError("STDOUT can only be used for stderr")
    fd = stream if isinstance(stream, int) else stream.fileno()
    if fd < 0 and fd not in (PIPE, STDOUT, DEVNULL):
        raise ValueError(f"{fd} is not a descriptor")
    return fd


def passed_fds(options: Mapping[str, Any]) -> list[int]:
    fds = sorted(set(map(int, options.get("pass_fds", ()))))
    if fds and fds[0] < 0:
        raise ValueError("bad value(s) in fds_to_keep")
    return fds


def take_text_mode(options: dict[str, Any]) -> TextMode | None:
    """Remove the four options that choose text mode. The result is None for bytes."""
    text, newlines = options.pop("text", None), options.pop("universal_newlines", None)
    encoding, errors = options.pop("encoding", None), options.pop("errors", None)
    if text is not None and newlines is not None and bool(text) != bool(newlines):
        raise SubprocessError("Cannot disambiguate when both text and universal_newlines differ")
    return TextMode(encoding, errors) if text or newlines or encoding or errors else None
