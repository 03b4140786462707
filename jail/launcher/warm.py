"""The last step of a warm jail: behave as a new `python -c CODE` or `python FILE` would."""

from __future__ import annotations

import _signal
import atexit
import builtins
import gc
import io
import os
import sys
import time
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType

from jail.kernel import libc, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from jail.launcher.spec import Job
    from jail.launcher.wire import Socket

_FLUSH_FAILED = 120  # CPython's own status for it
_preload_fds: set[int] = set()
_preloaded_count = 0
_flush_c_streams = libc.library.fflush


def prepare(fds: set[int]) -> None:
    """Called once, in the launcher, with the descriptors that the imports left open."""
    global _preloaded_count
    _preload_fds.update(fds)
    _preloaded_count = len(sys.modules)


def run(job: Job, caller: Socket) -> NoReturn:
    argv = [os.fsdecode(argument) for argument in job.argv]
    caller.close()  # as execve would: the caller now knows that the program has started
    _become_a_new_process(job)
    _open_streams()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    sys.orig_argv = argv
    status = _guarded(argv, main)
    _exit(status, main)


def _become_a_new_process(job: Job) -> None:
    process.prctl(process.PR_SET_NAME, os.path.basename(job.argv[0])[:15])
    process.prctl(process.PR_SET_DUMPABLE, 1)
    # A preloaded module may close its descriptor some day. It must not hit one of the program's.
    for fd in _preload_fds.difference(job.fds):
        if (null := os.open("/dev/null", os.O_RDWR)) != fd:
            os.dup2(null, fd, inheritable=False)
            os.close(null)
    for name in [name for name in os.environb if name not in job.env]:
        del os.environb[name]
    os.environb.update({n: value for n, value in job.env.items() if os.environb.get(n) != value})
    if b"TZ" in job.env:
        time.tzset()
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_IGN)
    sys.dont_write_bytecode = bool(job.env.get(b"PYTHONDONTWRITEBYTECODE"))
    if extra := os.environ.get("PYTHONPATH"):
        sys.path[:0] = map(os.path.abspath, extra.split(":"))
    # `random` reseeds itself after a fork. These do not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


def _open_streams() -> None:
    """Reconfigure the launcher's streams, since preloaded modules may hold on to them."""
    encoding, _, errors = os.environ.get("PYTHONIOENCODING", "").partition(":")
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, f"__{name}__")
        raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
        raw.name = f"<{name}>"
        buffered: Any = io.BufferedWriter if fd else io.BufferedReader
        old.__init__(
            raw if fd and unbuffered else buffered(raw),
            encoding or old.encoding,
            "backslashreplace" if fd == 2 else errors or ("strict" if encoding else old.errors),
            "\n",
            line_buffering=not unbuffered and (fd == 2 or raw.isatty()),
            write_through=unbuffered,
        )
        old.mode = raw.mode[0]


def _guarded(argv: list[str], main: ModuleType) -> int:
    """Run the program, and turn the way it ended into an exit status or a signal's negative."""
    try:
        source, filename = _load(argv, main)
        exec(compile(source, filename, "exec", dont_inherit=True), vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        uncaught = error
    else:
        return 0
    trace = uncaught.__traceback__ and uncaught.__traceback__.tb_next  # without this frame
    sys.last_type, sys.last_value, sys.last_traceback = type(uncaught), uncaught, trace
    sys.excepthook(type(uncaught), uncaught.with_traceback(trace), trace)
    return -_signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1


def _load(argv: list[str], main: ModuleType) -> tuple[str | bytes, str]:
    if argv[1] == "-c":
        sys.argv[:] = ["-c", *argv[3:]]
        sys.path.insert(0, "")
        if sys.version_info >= (3, 13):  # which shows these lines in tracebacks
            import linecache

            lines = [line + "\n" for line in argv[2].splitlines()]
            linecache.cache["<string>"] = len(argv[2]), None, lines, "<string>"
        return argv[2], "<string>"
    sys.argv[:] = argv[1:]
    path = os.path.join(os.getcwd(), argv[1])
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        problem = f"[Errno {error.errno}] {error.strerror}"
        print(f"{argv[0]}: can't open file {path!r}: {problem}", file=sys.stderr)
        raise SystemExit(2) from None
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return source, path


def _exit(status: int, main: ModuleType) -> NoReturn:
    """CPython's shutdown, less the tearing down of the preloaded modules."""
    try:
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        if not _flush():
            status = _FLUSH_FAILED
        # Files that the program never closed are flushed by their destructors. Data goes first,
        # so that a destructor still finds the modules, classes and functions that it uses.
        sys.last_value = sys.last_traceback = None
        for module in (main, *_imported_since(main)):
            names = vars(module)
            for name, value in list(names.items()):
                if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType)):
                    del value
                    names[name] = None
        gc.collect()
        _flush()
        _flush_c_streams(None)
        if status < 0:
            _signal.signal(-status, _signal.SIG_DFL)
            os.kill(os.getpid(), -status)
    finally:
        os._exit(status & 0xFF)


def _imported_since(main: ModuleType) -> list[ModuleType]:
    """The program's own modules, latest first: those that lie outside the Python installation."""
    installed = (sys.prefix + "/lib", sys.base_prefix + "/lib")
    modules = list(sys.modules.values())[_preloaded_count:]
    return [
        module
        for module in reversed(modules)
        if type(module) is ModuleType
        and module is not main
        and not (vars(module).get("__file__") or installed[0]).startswith(installed)
    ]


def _flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = flushed and stream is not sys.stdout
    return flushed
