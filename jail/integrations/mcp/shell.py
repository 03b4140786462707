"""The shell behind `run_shell`, which keeps its folder and variables from call to call.

Each command is still a call of its own, `bash -c COMMAND`, scored with the kept folder and
variables. Bash first reads a prelude from its input, as `BASH_ENV`. The prelude sets the variables,
and a trap that prints what the command changed, as lines of `NUL pyjail KIND NAME=VALUE`. A command
can forge those lines, so they are bounded and are only ever used as data.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple

from jail import STDOUT
from jail.integrations.commands import Commands, Finished, printable, shell

MAX_KEPT = 64 << 10  # bytes of names and values
_MAX_RECORDS = 1000
_RECORD = re.compile(rb"\0pyjail (cd|export|set|unset) ([A-Za-z_]\w{0,255})=([^\0\n]*)\n")
# In a starting bash's environment, these would hide bash or make it skip the prelude.
_SET_LATE = ("PATH", "POSIXLY_CORRECT", "SSH_CLIENT", "SSH2_CLIENT")
_BASHS_OWN = (
    "_|_pyjail*|BASH*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID"
    "|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID"
)
_IS_BASHS_OWN = re.compile(_BASHS_OWN.replace("*", ".*")).fullmatch
_TRAP = r"""
_pyjail_list() {
    local _pyjail_name _pyjail_kind IFS=$'\n'
    for _pyjail_name in $(compgen -v); do
        case $_pyjail_name in BASHS_OWN|IFS) continue;; esac
        case ${!_pyjail_name@a} in *[aA]*) continue;; *x*) _pyjail_kind=export;;
            *) _pyjail_kind=set;; esac
        "$1" "$_pyjail_name" "$_pyjail_kind $_pyjail_name=${!_pyjail_name}"
    done
}
_pyjail_note() { _pyjail_before[$1]=$2; }
_pyjail_compare() {
    [[ ${_pyjail_before[$1]} == "$2" ]] || _pyjail_print "$2"
    unset "_pyjail_before[$1]"
}
_pyjail_print() {
    local _pyjail_line=${1//\\/\\\\}
    printf '\0pyjail %s\n' "${_pyjail_line//$'\n'/\\n}"
}
_pyjail_report() {
    # After `exec > log`, the report would land in that file.
    [[ $(command -p readlink /proc/$$/fd/1) == "$_pyjail_output" ]] || return 0
    [[ $PWD == "$_pyjail_folder" ]] || _pyjail_print "cd PWD=$PWD"
    _pyjail_list _pyjail_compare
    for _pyjail_name in "${!_pyjail_before[@]}"; do _pyjail_print "unset $_pyjail_name="; done
}
declare -A _pyjail_before
_pyjail_output=$(command -p readlink /proc/$$/fd/1) _pyjail_folder=$PWD
_pyjail_list _pyjail_note
trap '{ set +aeuvx; trap - DEBUG ERR RETURN; _pyjail_report; } 2>/dev/null' EXIT
""".replace("BASHS_OWN", _BASHS_OWN)


class _Variable(NamedTuple):
    kind: str  # export, set or unset
    value: str


class Shell:
    def __init__(self, commands: Commands, environment: dict[str, str]) -> None:
        self._commands = commands
        self._environment = {name: value for name, value in environment.items() if name != "PWD"}
        self._folder: str | None = None
        self._variables: dict[str, _Variable] = {}

    def reset(self) -> None:
        self._folder, self._variables = None, {}

    async def run(self, command: str, timeout: float) -> tuple[Finished, list[str]]:
        """The call, and remarks for the model."""
        argv = shell(command)
        if argv[0] != "bash" or "BASH_ENV" in self._environment:
            done = await self._commands.run_async(argv, stderr=STDOUT, timeout=timeout)
            return done, ["this shell cannot keep its folder or variables"]
        folder = self._folder
        try:
            done = await self._start(argv, folder, timeout)
        except OSError as error:
            if folder is None or error.filename != folder:
                raise
            self._folder = None
            # A command that was meant for that folder could do harm in another.
            raise ValueError(
                f"nothing was run: the shell's folder {folder} cannot be entered"
                f" ({error.strerror}); the next command starts in the workspace"
            ) from None
        parts = _RECORD.split(done.stdout, _MAX_RECORDS)
        said = self._keep(list(zip(parts[1::4], parts[2::4], parts[3::4], strict=True)))
        return done._replace(stdout=b"".join(parts[::4])), said

    async def _start(self, argv: list[str], folder: str | None, timeout: float) -> Finished:
        env = self._environment | {"BASH_ENV": "/dev/stdin"}
        lines = ["unset BASH_ENV"]
        for name, (kind, value) in self._variables.items():
            if kind == "unset":
                lines.append(f"unset {name}")
                continue
            if name not in _SET_LATE:
                env[name] = value  # so that the command is scored with it
            lines.append(f"export {'-n ' * (kind == 'set')}{name}={shlex.quote(value)}")
        if folder:
            env["PWD"] = folder  # which keeps a path through a symlink as it was spelled
        prelude = os.fsencode("\n".join(lines) + _TRAP)
        return await self._commands.run_async(
            argv, prelude, stderr=STDOUT, timeout=timeout, cwd=folder, env=env
        )

    def _keep(self, records: list[tuple[bytes, bytes, bytes]]) -> list[str]:
        """Only changes are taken, so calls that overlap do not undo each other's."""
        left_out = []
        for raw_kind, raw_name, escaped in records:
            kind, name = raw_kind.decode(), raw_name.decode()
            size = sum(len(key) + len(os.fsencode(v.value)) for key, v in self._variables.items())
            if len(name) + len(escaped) + (0 if kind == "cd" else size) > MAX_KEPT:
                self._variables.pop(name, None)
                left_out.append(name)
                continue
            pieces = (piece.replace(b"\\n", b"\n") for piece in escaped.split(b"\\\\"))
            value = os.fsdecode(b"\\".join(pieces))
            if kind == "cd":
                self._folder = value if value.startswith("/") else None
            elif not _IS_BASHS_OWN(name):
                self._variables[name] = _Variable(kind, value)
        names = printable(", ".join(left_out))
        return [f"over the 64K that the shell keeps, so not kept: {names:.200}"] if left_out else []
