"""The bytecode that pyjail keeps, in the state folder, for venvs that have none.

An entry holds `tree`, an overlay layer of `__pycache__` folders, and the marshalled files
`progress` and `finished`. The last is written when the whole venv is compiled, and only then is the
entry shown.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import time

from jail.host.state import real_state_path, state_folder

MAX_BYTES = 128 << 20  # of one entry
MAX_ENTRIES = 8
MAX_AGE = 30 * 86400
_BLOCK = 4096


class Entry:
    """For the folder `site`, compiled by `python`, as a layer of the overlay on `top`."""

    def __init__(self, site: str, python: str, top: str) -> None:
        self.site, self.python = site, python
        status = os.lstat(site)  # whatever is installed or removed changes this folder
        self._key = site, python, top, status.st_ino, status.st_ctime_ns
        number = int.from_bytes(ascii(self._key).encode()) % ((1 << 61) - 1)
        self._folder = f"{real_state_path()}/bytecode/1-{number:x}"  # the format's version first
        self.tree = f"{self._folder}/tree"
        self._copy = self.tree + site[len(top) :]

    def is_finished(self) -> bool:
        # A layer's folder would still show after the host's has gone, and could be imported.
        folders = self._read("finished")
        return folders is not None and all(os.access(self.site + f, os.F_OK) for f in folders)

    def lock(self) -> int:
        """Returns the descriptor that holds the lock. Raises OSError if another caller has it."""
        state_folder("bytecode")
        if os.path.exists(f"{self._folder}/finished") and not self.is_finished():
            _remove(self._folder)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        return _lock(self._folder)

    def progress(self) -> tuple[str, int]:
        """The last source file that was compiled, and the bytes stored so far."""
        last, size = self._read("progress") or ("", "0")
        return last, int(size)

    def add(self, output: bytes, *, is_last: bool) -> None:
        """Store a compiler's records. If this is cut short, the next compiler repeats them."""
        (last, size), start = self.progress(), 0
        while (end := output.find(b"\0", start)) > 0:
            length, mode, tag, source = os.fsdecode(output[start:end]).split(" ", 3)
            if (start := end + 1 + abs(int(length))) > len(output):
                break
            if not source.startswith("/") or "/../" in source or "/" in tag:
                raise ValueError(source)
            if (size := size + start - end + 2 * _BLOCK) > MAX_BYTES:  # with room for its folders
                is_last = True
                break
            folder, name = os.path.split(self._copy + (last := source))
            os.makedirs(f"{folder}/__pycache__", exist_ok=True)
            with open(f"{folder}/__pycache__/{name[:-3]}.{tag}.pyc", "wb") as file:
                os.fchmod(file.fileno(), int(mode) & 0o644 | 0o600)
                file.write(output[end + 1 : start])
        self._write("progress", [last, str(size)])
        if is_last:
            os.makedirs(self._copy, exist_ok=True)
            leaves = []
            for folder, inner, _ in os.walk(self.tree):
                os.chmod(folder, 0o755)  # whatever the umask is
                if inner == ["__pycache__"]:
                    leaves.append(folder[len(self._copy) :])
            self._write("finished", leaves)

    def _read(self, name: str) -> list[str] | None:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                key, value = marshal.loads(file.read())
        except (OSError, EOFError, ValueError, TypeError):
            return None
        return value if key == self._key else None

    def _write(self, name: str, value: list[str]) -> None:
        with open(draft := f"{self._folder}/draft", "wb") as file:
            marshal.dump((self._key, value), file)
        os.replace(draft, f"{self._folder}/{name}")


def expire(age: float = MAX_AGE) -> None:
    """Remove the entries that are older than `age` seconds or too many, unless being written."""
    try:
        with os.scandir(f"{real_state_path()}/bytecode") as listing:
            entries = sorted((-entry.stat().st_mtime, entry.path) for entry in listing)
    except OSError:
        return
    for number, (negated_time, folder) in enumerate(entries):
        if number >= MAX_ENTRIES or time.time() + negated_time >= age:
            try:
                _remove(folder)
            except OSError:
                continue


def _remove(folder: str) -> None:
    from jail.host.removal import remove_tree

    lock = _lock(folder)
    try:
        for name in ("progress", "finished"):  # first, so that what a kill leaves is never shown
            remove_tree(f"{folder}/{name}")
        remove_tree(folder)
    finally:
        os.close(lock)


def _lock(folder: str) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(fd), os.stat(folder)):
            raise FileNotFoundError(folder)
    except OSError:
        os.close(fd)
        raise
    return fd
