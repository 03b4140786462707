"""Results that are worth keeping from one command to the next, in the state folder.

An entry is MAGIC, a checksum, and the marshalled tuple (key, stamps of files, value). It holds its
whole key, so a clash of file names is only a miss. The folder is private, so the checksum has to
detect damage but not forgery.
"""

from __future__ import annotations

import marshal
import os

from jail.host.state import state_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAGIC = b"pyjail cache 2\n"
MAX_ENTRIES = 64  # of each kind
_PRIME = (1 << 30) - 35  # one digit of Python's integers, which makes the division quick

# An upgrade may change what is worked out, and it replaces these files.
_HERE = os.path.dirname(__file__)
_CODE = os.stat(_HERE).st_ctime_ns, os.stat(f"{_HERE}/credentials.txt").st_ctime_ns


def fetch(kind: str, key: object) -> Any:
    """The stored value, or None if it is missing, damaged or outdated."""
    try:
        with open(_path(kind, key), "rb") as file:
            entry = file.read()
        body = entry[len(MAGIC) + 4 :]
        if not entry.startswith(MAGIC + _checksum(body)):
            return None
        stored_key, stamps, value = marshal.loads(body)
        if any(stamp(path) != known for path, known in stamps.items()):
            return None
    except (OSError, EOFError, ValueError, TypeError):
        return None
    return value if stored_key == (key, _CODE) else None


def store(kind: str, key: Any, value: Any, files: tuple[str, ...] = ()) -> None:
    """Keep a value until one of `files` changes. A failure only costs the next command time."""
    try:
        body = marshal.dumps(((key, _CODE), {file: stamp(file) for file in files}, value))
        _write(path := _path(kind, key), MAGIC + _checksum(body) + body)
        _prune(os.path.dirname(path), kind)
    except OSError:
        pass


def store_file(kind: str, key: object, data: bytes) -> str:
    """The path of a file of `data`, which replaces the key's earlier one. Empty after a failure.

    It is named by its content, so whoever still has an older path finds nothing else there.
    """
    import hashlib

    try:
        path = f"{(start := _path(kind, key))}-{hashlib.sha256(data).hexdigest()}"
        folder, name = os.path.split(start)
        for earlier in os.listdir(folder):
            if earlier.startswith(f"{name}-") and "." not in earlier:
                os.unlink(f"{folder}/{earlier}")
        _write(path, data)
        _prune(folder, kind)
    except OSError:
        return ""
    return path


def _write(path: str, data: bytes) -> None:
    draft = f"{path}.{os.urandom(8).hex()}"
    with open(draft, "xb") as file:
        try:
            file.write(data)
            file.flush()
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise


def stamp(path: str) -> tuple[int, int, int]:
    """A value that changes when the file is edited or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_ctime_ns


def _prune(folder: str, kind: str) -> None:
    paths = [f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(f"{kind}-")]
    if len(paths) > MAX_ENTRIES:
        for path in sorted(paths, key=os.path.getmtime)[:-MAX_ENTRIES]:
            os.unlink(path)


def _path(kind: str, key: object) -> str:
    return f"{state_folder('cache')}/{kind}-{_checksum(ascii(key).encode()).hex()}"


def _checksum(data: bytes) -> bytes:
    """A remainder, since hashlib and zlib would each be one more library to load."""
    return (int.from_bytes(b"\1" + data) % _PRIME).to_bytes(4)
