"""The parts of scripts/guest.py.

On the host, `debian` fetches packages, `images` makes bootable things of them, `session` writes
down what to run, and `machine` drives QEMU. In the guest, `init.sh` builds the root and `jobs.sh`
runs the commands.
"""

import os
import shutil
import subprocess


class GuestError(Exception):
    def __init__(self, message: str, status: int = 125) -> None:
        super().__init__(message)
        self.status = status


def find(program: str) -> str:
    """Look in sbin too, which an ordinary user's PATH leaves out."""
    path = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise GuestError(
            f"{program} is not installed; see docs/testing.md for what the guest needs"
        )
    return path


def call(program: str, *arguments: object, cwd: os.PathLike[str] | None = None) -> str:
    """Run a tool quietly and return its output."""
    try:
        done = subprocess.run(
            [find(program), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=cwd,
            timeout=600,
        )
    except subprocess.TimeoutExpired:
        raise GuestError(f"{program} did not finish in 10 minutes; check the network") from None
    if done.returncode:
        raise GuestError(f"{program} failed: {' '.join(done.stderr.split())}")
    return done.stdout
