"""One thing that a command could not have."""

from __future__ import annotations

import shlex
from typing import NamedTuple

KEYS = {"read": "read", "write": "write", "host": "allow_hosts"}  # the policy's key for each kind
_FLAGS = {"read": "--read", "write": "--write", "host": "--allow-host"}


class Suggestion(NamedTuple):
    """`target` and `note` hold text that the jail chose. Only what is `grantable` is offered."""

    kind: str
    target: str
    note: str = ""
    grantable: bool = True

    def flag(self) -> str:
        return f"{_FLAGS[self.kind]} {shlex.quote(self.target)}"
