"""Finding and reading the text of a profile."""

from __future__ import annotations

import os
import stat

from jail import errors
from jail.text import printable, size

BUILTIN = ("default", "strict")
MAX_PROFILE_BYTES = 1 << 20  # Docker's own profile has under 20 KiB


def read(profile: str) -> bytes:
    """The text of a profile."""
    path = _builtin_path(profile) if profile in BUILTIN else profile
    if not path.startswith("/") or "\0" in path:
        raise refusal(profile, 'no such profile; use "default", "strict" or an absolute path')
    try:
        # O_NONBLOCK, or a FIFO would hang here before it could be refused.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise refusal(profile, "not a regular file; give the path of a JSON file")
            if status.st_size > MAX_PROFILE_BYTES:
                raise refusal(profile, f"larger than {size(MAX_PROFILE_BYTES)}; shorten it")
            return file.read(status.st_size)
    except OSError as error:
        raise refusal(profile, f"{error.strerror}; give the path of a JSON file") from None


def refusal(profile: str, why: str) -> Exception:
    """The error for a profile that cannot be used."""
    return errors.PolicyError(printable(f"seccomp profile {profile}: {why}"))


def _builtin_path(name: str) -> str:
    package = os.path.abspath(__file__).rsplit("/", 2)[0]
    installed = f"{package}/seccomp_profiles"
    in_checkout = f"{os.path.dirname(package)}/seccomp_profiles"
    return f"{installed if os.path.isdir(installed) else in_checkout}/{name}.json"
