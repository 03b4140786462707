"""Whether this is a system that pyjail can run on at all. Safe to import anywhere."""

import os
import sys


def is_supported() -> bool:
    return sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")


def require() -> None:
    """Call it before importing anything that only Linux has."""
    if not is_supported():
        from jail.host.restrictions import require_platform

        require_platform()
