"""Who the caller is, and so who a jailed program can be."""

from __future__ import annotations

import os

from jail.record import Record

# Far above real accounts and subordinate ranges, and in no range that systemd hands out.
UNPRIVILEGED_ID = 2_146_435_072
# Told that they are root, programs such as tar try to chown, and fail without capabilities.
_ID_INSIDE_FOR_ROOT = 1000
_NEEDED_CAPABILITIES = 1 << 21 | 1 << 18 | 1 << 8 | 1 << 7 | 1 << 6 | 1 << 5 | 1 << 1 | 1 << 0


class User(Record):
    ids: tuple[int, int]
    privileged: bool  # the host's real root, able to map mounts and to change uid
    exempt: bool  # the kernel sees uid 0, which it does not hold to RLIMIT_NPROC
    inside: tuple[int, int]  # the program's uid and gid, as it sees them


_known: dict[tuple[int, int], User] = {}


def current() -> User:
    ids = os.geteuid(), os.getegid()
    if ids not in _known:
        # Whatever the user namespace calls it, the owner of /proc's own files is the real root.
        exempt = os.stat("/proc/version").st_uid == ids[0] and ids[0] != _overflow_id()
        inside = (_ID_INSIDE_FOR_ROOT,) * 2 if ids[0] == 0 else ids
        _known[ids] = User(ids, ids[0] == 0 and _is_privileged(), exempt, inside)
    return _known[ids]


def _overflow_id() -> int:
    return int(read("/proc/sys/kernel/overflowuid") or 65534)


def _is_privileged() -> bool:
    if read("/proc/self/uid_map").split() != ["0", "0", "4294967295"]:
        return False
    held = int(status_field("CapEff"), 16)
    return held & _NEEDED_CAPABILITIES == _NEEDED_CAPABILITIES


def status_field(name: str) -> str:
    return read("/proc/self/status").partition(f"\n{name}:")[2].partition("\n")[0].strip()


def read(path: str) -> str:
    """A small kernel file, or nothing if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, PermissionError):
        return ""


def kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.partition("-")[0].split(".")[:2])
