"""Where pyjail keeps things between runs."""

from __future__ import annotations

import os

from jail.bounded_cache import BoundedCache

_last_path: tuple[tuple[bytes | None, ...], str] = (), ""


def home() -> str:
    """The caller's home folder, which need not exist."""
    path = os.environ.get("HOME") or os.path.expanduser("~")
    return os.path.normpath(path) if path.startswith("/") else "/"


def state_path() -> str:
    """The state folder. No jail ever sees it, so what it holds can be trusted."""
    global _last_path
    # A run asks four times, and decoding three variables costs as much as a system call or two.
    raw = getattr(os.environ, "_data", {}).get
    variables = raw(b"PYJAIL_HOME"), raw(b"XDG_STATE_HOME"), raw(b"HOME")
    known, path = _last_path
    if variables != known:
        path = _find_state_path()
        is_absolute = (variables[0] or variables[2] or b"").startswith(b"/")
        _last_path = variables if is_absolute else (), path
    return path


def _find_state_path() -> str:
    if chosen := os.environ.get("PYJAIL_HOME"):
        return os.path.abspath(chosen)
    base = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(base if base.startswith("/") else home() + "/.local/state", "pyjail")


def state_folder(name: str) -> str:
    """Make and return one private folder in the state folder. Raises OSError if it cannot."""
    root = state_path()
    os.makedirs(root, 0o700, exist_ok=True)
    status = os.stat(root)
    # Cached filters and kept changes are trusted, so nobody else may have put them there.
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{root} belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(root, 0o700)
    path = os.path.join(root, name)
    os.makedirs(path, 0o700, exist_ok=True)
    return path


_resolved: BoundedCache[tuple[str, int, int], str] = BoundedCache(1)


def real_state_path() -> str:
    """The state folder's real path. The folder is made now, as only what exists can be masked."""
    path = state_path()
    try:
        if not os.path.isdir(path):
            state_folder("cache")
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)  # nothing can be stored there either
    key = path, status.st_ino, status.st_ctime_ns
    if (real := _resolved.get(key)) is None:
        real = _resolved[key] = os.path.realpath(path)
    return real
