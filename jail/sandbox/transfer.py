"""A sandbox's `read_file` and `write_file`.

Both run a fixed command in the jail, so a path means there just what it means to a program.
"""

from __future__ import annotations

import errno
import os

from jail.api.calls import run_in
from jail.lifecycle.call import Call
from jail.lifecycle.run_context import RunContext

_PLAIN = (
    f'export PATH=/usr/bin:/bin LC_ALL=C; test -d "$1" && exit {errno.EISDIR};'
    f' test -e "$1" && ! test -f "$1" && exit {errno.EINVAL}; '
)
_READ = _PLAIN + 'exec cat -- "$1"'
_WRITE = _PLAIN + ('case $1 in */*) mkdir -p -- "${1%/*}/";; esac && exec cat > "$1"')
_CODES = {os.strerror(code): code for code in errno.errorcode}
_CODES["Directory nonexistent"] = errno.ENOENT  # as dash says it


def read(context: RunContext, name: str) -> bytes:
    return _transfer(context, _READ, name, b"")


def write(context: RunContext, name: str, data: bytes) -> None:
    _transfer(context, _WRITE, name, data)


def written_by(call: Call) -> str | None:
    """The file that a call of `write` replaces. None for any other call."""
    return call.argv[-1] if call.ours and _WRITE in call.argv else None


def _transfer(context: RunContext, script: str, name: str, data: bytes) -> bytes:
    options = {"input": data, "capture_output": True, "env": {}}
    argv = ["/bin/sh", "-c", script, "sh", "./-" if name == "-" else name]  # not the input
    done = run_in(context, argv, options, ours=True)
    if done.returncode == 0:
        return bytes(done.stdout)
    if done.receipt.reason == "output":
        raise OSError(errno.EFBIG, "the file is larger than max_output", name)
    if done.returncode < 0:
        raise OSError(errno.EIO, f"the transfer was ended ({done.receipt.reason})", name)
    said = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
    code = _CODES.get(said, errno.EIO) if said else done.returncode
    raise OSError(code, os.strerror(code), name)
