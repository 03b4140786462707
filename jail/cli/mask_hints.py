"""Telling a person that a mask may be why a command failed.

The program's own message is "Read-only file system" or "Device or resource busy", or there is none.
pyjail does not read the program's output, so the command's words are all there is to go by.
"""

from __future__ import annotations

import os

from jail.cli.output import shell_quote
from jail.host.state import real_state_path
from jail.plan.masks import NEVER_SHOWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.plan.model import Plan

_MOST_WORDS = 1000
_SEPARATORS = str.maketrans(dict.fromkeys("\"'`;&|<>()=,", " "))
_REMOVERS = {"rm", "mv", "shutil.rmtree", "rimraf"}


def hint(plan: Plan, argv: list[str]) -> str | None:
    ungrantable = (*NEVER_SHOWN, real_state_path())
    masks = {
        m.target for m in plan.run_mounts if m.source == "masked" and m.target not in ungrantable
    }
    if not masks:
        return None
    # An argument may be one path with spaces in it, or a whole script.
    words = " ".join(argv).translate(_SEPARATORS).split()[:_MOST_WORDS]
    paths = [os.path.normpath(os.path.join(plan.cwd, word)) for word in (*argv[1:], *words[1:])]
    cleans = "git" in words and "clean" in words
    if cleans or _REMOVERS.intersection(map(os.path.basename, words)):
        starts = tuple(f"{path}/" for path in (*paths, *[plan.cwd] * cleans))
        # Git's own files are masked too, and `git clean` leaves those alone.
        held = [mask for mask in masks if f"{mask}/".startswith(starts) and "/.git/" not in mask]
        if held:
            name = shell_quote(min(held))
            return f"{name} is masked, so the jail cannot remove or move it; do that on the host"
    for path in paths:
        while path not in masks and path != os.path.dirname(path):
            path = os.path.dirname(path)
        if path in masks:
            name = shell_quote(path)
            unhide = ", and take it out of --hide if it is there" if plan.policy.hide else ""
            return (
                f"{name} is masked and read-only in the jail; to show it, add --read {name}{unhide}"
            )
    return None
