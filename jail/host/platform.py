"""What pyjail needs of any process that it runs in. Safe to import anywhere."""

import os
import sys


def is_supported() -> bool:
    return sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")


def require() -> None:
    """Refuse an unsupported system. Call this before importing anything that only Linux has."""
    if not is_supported():
        from jail.host.restrictions import require_platform

        require_platform()


def fill_closed_streams() -> None:
    """Open /dev/null on a closed 0, 1 or 2, or a program would get one of pyjail's files there."""
    for fd in (0, 1, 2):
        try:
            os.get_inheritable(fd)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # takes the lowest free number, which is this one
