"""What a caller's `os.fork` waits for, so that the child inherits no lock that it would need."""

import _thread
import os
import sys
import time

_MAX_WAIT = 5.0  # seconds. The import may itself be waiting for something of the forking thread's.

# Held while a socket is handed over, so that no child inherits its far end.
fork_lock = _thread.RLock()


def _await_imports() -> None:
    """Wait for other threads' imports of pyjail, whose locks would stay held in the child."""
    deadline = time.monotonic() + _MAX_WAIT
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_importing_elsewhere() -> bool:
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    for frame in frames.values():
        is_importing = False
        while frame.f_back:
            is_importing |= frame.f_code.co_name == "_find_and_load"
            frame = frame.f_back
            if is_importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "jail":
                return True
    return False


if hasattr(os, "register_at_fork"):  # `import jail` works on any system
    # These run last to first. Another import could begin while we waited for the lock.
    os.register_at_fork(before=_await_imports)
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
