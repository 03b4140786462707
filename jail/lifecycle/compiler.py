"""Compiling a venv that has no bytecode, in a second jail, while a run keeps Python busy.

The compiler ends with the run, so nothing is left behind. The next such run takes up the rest.
"""

from __future__ import annotations

import _thread
import os

from jail import errors
from jail.host import bytecode
from jail.kernel import procfs
from jail.lifecycle.call import Call
from jail.lifecycle.run_context import RunContext
from jail.policy import Policy
from jail.runners.namespace import pool
from jail.stdio.streams import PIPE, Streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from jail.receipt import Receipt

    RunWhile = Callable[[Call, RunContext, Streams, Callable[[], bool]], Receipt]

_BUSY = 0.2  # seconds of CPU. A Python that uses less has compiled little.
_LONGEST_PAUSE = 5.0
_BATCH = 16 << 20  # bytes from one compiler, which the caller holds in memory
_MORE = 75  # the compiler's status when its batch is full

# The flags 3 make Python compare a hash of the source, so not even an edit that keeps the file's
# time and size runs stale code. Test suites are half of many packages, and are seldom imported.
_SCRIPT = f"""
import marshal, os, stat, sys
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
os.nice(10)
paths, room, tag = [], {_BATCH}, sys.implementation.cache_tag
for folder, inner, names in os.walk("."):
    inner[:] = [name for name in inner if name not in ("tests", "__pycache__")]
    paths += [folder + "/" + name for name in names if name.endswith(".py")]
for path in sorted(path for path in paths if path[1:] > sys.argv[1]):
    try:
        mode = os.lstat(path).st_mode
        if not stat.S_ISREG(mode) or os.path.exists(cache_from_source(path)):
            continue
        with open(path, "rb") as file:
            source = file.read()
        code = marshal.dumps(compile(source, os.path.abspath(path), "exec", dont_inherit=True))
    except Exception:
        continue
    data = MAGIC_NUMBER + bytes([3, 0, 0, 0]) + source_hash(source) + code
    sys.stdout.buffer.write(os.fsencode("%d %d %s %s" % (len(data), mode, tag, path[1:])))
    sys.stdout.buffer.write(bytes(1) + data)
    sys.stdout.buffer.flush()
    room -= len(data)
    if room < 0:
        sys.exit({_MORE})
"""


class Compiler:
    """A thread beside the run whose init is `init_pid`. No failure of it fails that run."""

    def __init__(self, entries: list[bytecode.Entry], init_pid: int, run: RunWhile) -> None:
        self._entries, self._init_pid, self._run = entries, init_pid, run
        self._owner = os.getpid()
        self._wanted, self._working = _thread.allocate_lock(), _thread.allocate_lock()
        self._wanted.acquire()
        try:
            _thread.start_new_thread(self._work, ())
        except RuntimeError:  # no thread is to be had
            pass

    def stop(self) -> None:
        if self._owner == os.getpid():
            self._owner = 0
            self._wanted.release()
            with self._working:
                pass

    def _work(self) -> None:
        pause = _BUSY
        while not self._wanted.acquire(timeout=pause):
            busy = [p for p in procfs.descendants(self._init_pid) if p.own_cpu >= _BUSY]
            if used := [e for e in self._entries if any(_may_use(p, e.site) for p in busy)]:
                with self._working:
                    self._compile_all(used)
                return
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _compile_all(self, entries: list[bytecode.Entry]) -> None:
        jails = pool.Pool(keep_spares=False)  # so that the caller's spares stay
        try:
            for entry in entries:
                try:
                    self._compile(entry, jails)
                except (OSError, ValueError, errors.JailError):
                    continue
        finally:
            jails.stop()
            pool.reap(0.1)

    def _compile(self, entry: bytecode.Entry, jails: pool.Pool) -> None:
        if not self._owner:
            return
        lock = entry.lock()
        try:
            bytecode.expire()
            while self._owner and not entry.is_finished() and self._compile_batch(entry, jails):
                pass
        finally:
            os.close(lock)

    def _compile_batch(self, entry: bytecode.Entry, jails: pool.Pool) -> bool:
        """Returns whether there is more to do."""
        policy = Policy(
            runner="jail",
            workspace=entry.site,
            workspace_mode="read-only",
            package_stores="none",
            audit="off",
            memory="1G",
            max_output=2 * _BATCH,
        )
        context, streams = RunContext(policy, jails), Streams([PIPE] * 3, b"")
        context.extras = context.extras._replace(pythons=(entry.python,))
        argv = [entry.python, "-I", "-S", "-Wignore", "-c", _SCRIPT, entry.progress()[0]]
        call = Call(argv, cwd=entry.site, env={}, ours=True, say=lambda _: None)
        receipt = self._run(call, context, streams, lambda: bool(self._owner))
        if receipt.cwd != entry.site:  # a symlink has been swapped in
            return False
        # After a crash, what was compiled has to do. Another try would crash again.
        has_more = receipt.reason == "interrupted" or receipt.returncode == _MORE
        entry.add(streams.captured[1].getvalue(), is_last=not has_more)
        return has_more


def _may_use(process: procfs.Process, site: str) -> bool:
    """A script's process is named for the script, but its first argument is the interpreter."""
    try:
        program = procfs.read(f"{process.folder}/cmdline").partition(b"\0")[0]
    except OSError:
        return False
    folder, name = os.path.split(os.fsdecode(program))
    is_elsewhere = folder[:1] == "/" and os.path.realpath(folder) != f"{site.rsplit('/', 3)[0]}/bin"
    return name.startswith("python") and not is_elsewhere
