"""Landlock: a process gives up, for good, all file access but what its rules grant."""

from __future__ import annotations

import os
import stat
from struct import pack

from jail.kernel.libc import call

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_DIR = 1 << 3
MAKE_CHAR = 1 << 6
MAKE_BLOCK = 1 << 11
TRUNCATE = 1 << 14
IOCTL_DEV = 1 << 15
RESOLVE_UNIX = 1 << 16  # connecting to a socket that was made outside the domain

SCOPE_ABSTRACT_UNIX_SOCKET = 1 << 0
SCOPE_SIGNAL = 1 << 1

READ = EXECUTE | READ_FILE | READ_DIR
DEVICES = READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE | IOCTL_DEV
WRITE = (RESOLVE_UNIX - 1) & ~(MAKE_CHAR | MAKE_BLOCK)
_ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX

_RIGHTS_SINCE = {2: 14, 3: 15, 5: 16, 9: 17}  # ABI version: how many rights it knows
SCOPES_SINCE = 6
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1


def abi() -> int:
    """The kernel's Landlock version, or 0 if it has none that is of use."""
    try:
        version = call("landlock_create_ruleset", 0, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0
    return version if version > 1 else 0  # the first forbids every rename between folders


class Ruleset:
    """Denies every right this kernel knows, until `allow` grants it."""

    def __init__(self, version: int, scopes: int) -> None:
        self._known = (1 << max(n for since, n in _RIGHTS_SINCE.items() if since <= version)) - 1
        request = pack("3Q", self._known, 0, scopes if version >= SCOPES_SINCE else 0)
        self.fd = call("landlock_create_ruleset", request, len(request), 0)

    @classmethod
    def adopt(cls, fd: int) -> Ruleset:
        """One that another process made."""
        ruleset = cls.__new__(cls)
        ruleset.fd = fd
        return ruleset

    def allow(self, beneath: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(beneath).st_mode):
            rights &= _ON_FILES
        if rights & self._known:
            rule = pack("=Qi", rights & self._known, beneath)
            call("landlock_add_rule", self.fd, _RULE_PATH_BENEATH, rule, 0)

    def enforce(self) -> None:
        call("landlock_restrict_self", self.fd, 0)
