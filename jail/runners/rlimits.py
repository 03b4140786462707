"""The rlimits that a process of a run has met, though its parent may have ignored its status."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping

from jail.runners.jailed_process import JailedProcess, Outcome

_WRITTEN = (".", "../tmp", "../vartmp", "../shm", "../home")  # as seen from the layer
_CLOCK_STEP = 0.02  # seconds by which a file's time stamp can lag
_CPU_ROUNDING = 0.9  # the kernel enforces RLIMIT_CPU by ticks, and reports more exactly


def rlimits_met(
    rlimits: Mapping[str, int | None], jailed: JailedProcess, outcome: Outcome, started: float
) -> Iterator[str]:
    """Judged from what the run left behind. In doubt, a limit counts as met."""
    if (size := rlimits.get("fsize")) is not None:
        if any(_has_file_of(size, jailed.layer, top, started) for top in _WRITTEN):
            yield "fsize"
    # Only the sum over all processes is known.
    if (seconds := rlimits.get("cpu")) and outcome.cpu_time >= seconds * _CPU_ROUNDING:
        yield "cpu"


def _has_file_of(size: int, layer: int, top: str, since: float) -> bool:
    """The kernel cuts a write short at the limit, so such a file has exactly that size."""
    try:
        for _, _, names, folder in os.fwalk(top, dir_fd=layer):
            for name in names:
                try:
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                except OSError:
                    continue
                is_new = status.st_mtime >= since - _CLOCK_STEP
                if status.st_size == size and is_new and stat.S_ISREG(status.st_mode):
                    return True
    except (FileNotFoundError, PermissionError):
        return False
    except (OSError, RecursionError):
        return True  # too deep to search
    return False
