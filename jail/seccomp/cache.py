"""Compiled filters on disk, because importing pyseccomp costs more than a whole jail.

An entry is MAGIC, an 8-byte checksum, and the marshalled tuple (key, libseccomp's path, that
file's stamp, value). It holds its whole key, so a clash of file names is only a miss. The state
folder is private: the checksum is against damage, not against forgery.
"""

from __future__ import annotations

import marshal
import os

from jail.host.state import state_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAGIC = b"pyjail seccomp 1\n"
MAX_ENTRIES = 64
_PREFIX = "seccomp-"
_PRIME = (1 << 64) - 59


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_ctime_ns


# Taken at import, or a process that outlives an upgrade would file its old code's work as new.
_HERE = os.path.dirname(__file__)
_COMPILER = [_stamp(f"{_HERE}/{name}") for name in sorted(os.listdir(_HERE)) if name[-3:] == ".py"]


def key(text: bytes, *options: object) -> bytes:
    """Everything but libseccomp that a filter depends on, this package's own source included."""
    return repr((options, _COMPILER)).encode() + text


def fetch(key: bytes) -> Any:
    """The stored value, or None if it is missing, damaged or from another libseccomp."""
    try:
        with open(_path(key), "rb") as file:
            entry = file.read()
        body = entry[len(MAGIC) + 8 :]
        if entry != _seal(body):
            return None
        stored_key, library, stamp, value = marshal.loads(body)
        # Asking libseccomp for its version would mean loading it. An upgrade replaces the file.
        return value if stored_key == key and _stamp(library) == stamp else None
    except (OSError, EOFError, ValueError, TypeError):
        return None


def store(key: bytes, value: Any, library: str) -> None:
    """Keep a value if that is possible. If it is not, the next process compiles again."""
    try:
        path = _path(key)
        entry = _seal(marshal.dumps((key, library, _stamp(library), value)))
        draft = f"{path}.{os.urandom(8).hex()}"
        with open(draft, "xb") as file:
            try:
                file.write(entry)
                file.flush()
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
                raise
        _prune(os.path.dirname(path))
    except OSError:
        pass


def _prune(folder: str) -> None:
    """Every edit of a profile and every upgrade leaves an entry that nothing will ask for."""
    paths = [f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(_PREFIX)]
    for path in sorted(paths, key=os.path.getmtime)[:-MAX_ENTRIES]:
        os.unlink(path)


def _path(key: bytes) -> str:
    return f"{state_folder('cache')}/{_PREFIX}{_checksum(key).hex()}"


def _seal(body: bytes) -> bytes:
    return MAGIC + _checksum(body) + body


def _checksum(data: bytes) -> bytes:
    """A remainder, since hashlib and zlib would each be one more library to load."""
    return (int.from_bytes(b"\1" + data) % _PRIME).to_bytes(8)
