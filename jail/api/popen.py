"""`Popen`: a jailed program that runs while the caller goes on."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import select
import signal
import subprocess
import time
import warnings
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, AnyStr, Unpack, overload

from jail.api import arguments
from jail.api.arguments import Command, TextMode
from jail.api.background import Background
from jail.api.collect import Collector, was_cut
from jail.api.results import TimeoutExpired, with_receipt
from jail.forks import fork_lock
from jail.lifecycle.run import Run
from jail.lifecycle.run_context import RunContext
from jail.stdio.relay import CHUNK
from jail.stdio.streams import PIPE, Streams

if TYPE_CHECKING:
    from jail.api.signatures import Flag, Name, Off, On, Spawn
    from jail.receipt import Receipt
    from jail.workspace.changes import Changes

_lent: set[int] = set()  # the programs' ends of pipes, while their jails are starting


class Popen(subprocess.Popen[AnyStr]):
    """Like `subprocess.Popen`, in a jail. It inherits the name, and none of the workings."""

    # fmt: off
    @overload
    def __init__(self: Popen[bytes], args: Command, *, text: Off = ..., universal_newlines: Off = ..., encoding: None = ..., errors: None = ..., **options: Unpack[Spawn]) -> None: ...
    @overload
    def __init__(self: Popen[str], args: Command, *, text: On, universal_newlines: Flag = ..., encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> None: ...
    @overload
    def __init__(self: Popen[str], args: Command, *, text: Flag = ..., universal_newlines: On, encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> None: ...
    @overload
    def __init__(self: Popen[str], args: Command, *, text: Flag = ..., universal_newlines: Flag = ..., encoding: str, errors: Name = ..., **options: Unpack[Spawn]) -> None: ...
    @overload
    def __init__(self: Popen[str], args: Command, *, text: Flag = ..., universal_newlines: Flag = ..., encoding: Name = ..., errors: str, **options: Unpack[Spawn]) -> None: ...
    @overload
    def __init__(self: Popen[Any], args: Command, *more: Any, text: Flag = ..., universal_newlines: Flag = ..., encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> None: ...
    # fmt: on
    def __init__(self, args: Command, *more: Any, **options: Any) -> None:
        options = arguments.with_positional(more, options)
        self._open(RunContext(options.pop("policy", None)), args, options)

    def _open(self, context: RunContext, args: Command, options: dict[str, Any]) -> None:
        self.args, self.returncode = args, None
        self.stdin = self.stdout = self.stderr = None
        text = TextMode.take(options)
        self._text: TextMode | None = text
        self.text_mode: bool = text is not None
        self.encoding: str | None = text.encoding if text else None
        self.errors: str | None = text.errors if text else None
        self.pipesize: int = options.get("pipesize") or -1
        self._unsent: memoryview | None = None
        self._results: tuple[Any, Any] | None = None
        given = [options.pop(name, None) for name in ("stdin", "stdout", "stderr")]
        standard = [arguments.descriptor(stream, number) for number, stream in enumerate(given)]
        call = arguments.parse(args, options, attended=False)
        if options.get("bufsize") == 1 and not text and PIPE in standard:
            message = "line buffering (buffering=1) isn't supported in binary mode"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pipes: list[Any] = [None, None, None]
            for number in (n for n, fd in enumerate(standard) if fd == PIPE):
                standard[number], fd = theirs.enter_context(_pipe(outward=number > 0))
                pipes[number] = ours.enter_context(self._file(number, fd, options.get("bufsize")))
                if self.pipesize > 0:
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, self.pipesize)
            streams = Streams(standard, None, arguments.passed_fds(options))
            self._background = Background(Run(call, context, streams))
            ours.pop_all()
        self.stdin, self.stdout, self.stderr = pipes
        self._run = self._background.run
        self._collector = Collector(self._run)
        self.pid = self._run.jailed.pid

    def _file(self, number: int, fd: int, bufsize: int | None) -> IO[Any]:
        lines, feeds = bufsize == 1, number == 0
        file = open(fd, "wb" if feeds else "rb", -1 if bufsize is None or lines else bufsize)
        if self._text:
            return io.TextIOWrapper(file, self.encoding, self.errors, None, lines and feeds, feeds)
        return file

    @property
    def receipt(self) -> Receipt | None:
        """None until the run has ended."""
        return self._run.receipt if self._background.done else None

    @property
    def changes(self) -> Changes | None:
        """None until the run has ended."""
        return self._run.changes if self._background.done else None

    def poll(self) -> int | None:
        return self.wait() if self._background.wait(0) else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._background.wait(timeout):
            raise with_receipt(TimeoutExpired(self.args, timeout or 0), self._run)
        self.returncode = self._background.returncode()
        self._background.raise_error()
        return self.returncode

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[AnyStr, AnyStr]:
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._unsent is None:
            data = self._text.encode(input) if self._text and input else input or b""
            self._unsent = memoryview(data).cast("B")
            with contextlib.suppress(BrokenPipeError):
                if self.stdin and not self.stdin.closed:
                    self.stdin.flush()
        elif input:
            raise ValueError("Cannot send input after starting communication")
        if not (self._exchange(deadline) and self._background.wait(_left(deadline))):
            partial = (self._collector.output(number) or None for number in (1, 2))
            raise with_receipt(TimeoutExpired(self.args, timeout or 0, *partial), self._run)
        if self._results is None:
            with contextlib.ExitStack() as files:
                for file in filter(None, (self.stdout, self.stderr)):
                    files.callback(file.close)
                self.returncode = self._background.returncode()
                self._results = self._result(1, self.stdout), self._result(2, self.stderr)
        self.wait()
        self._collector.check_whole(*self._results)
        return self._results

    def _exchange(self, deadline: float | None) -> bool:
        """Feed the input and collect the output, until every pipe has closed."""
        if not self._unsent:
            self._close_input()
        streams = enumerate((self.stdin, self.stdout, self.stderr))
        pipes = {file.fileno(): (n, file) for n, file in streams if file and not file.closed}
        poll = select.poll()
        for fd, (number, file) in pipes.items():
            poll.register(fd, select.POLLIN if number else select.POLLOUT)
            if number:
                self._take_buffered(number, file)
        while pipes:
            left = _left(deadline)
            if left == 0:
                return False
            for fd, _ in poll.poll(left and left * 1000):
                number, file = pipes[fd]
                if number:
                    data = os.read(fd, CHUNK)
                    more = bool(data) and self._collector.add(number, data)
                else:
                    more = self._feed(fd)
                if not more:
                    poll.unregister(fd)
                    del pipes[fd]
                    if number == 0:
                        self._close_input()
        return True

    def _take_buffered(self, number: int, file: IO[Any]) -> None:
        """An earlier `readline` may have read ahead."""
        buffer = getattr(file, "buffer", file)
        if isinstance(buffer, io.BufferedReader):
            os.set_blocking(file.fileno(), False)
            self._collector.add(number, buffer.read1())
            os.set_blocking(file.fileno(), True)

    def _feed(self, fd: int) -> bool:
        assert self._unsent is not None
        try:
            self._unsent = self._unsent[os.write(fd, self._unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            return False
        return bool(self._unsent)

    def _close_input(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self.stdin:
                self.stdin.close()

    def _result(self, number: int, file: IO[Any] | None) -> Any:
        data = None if file is None else self._collector.output(number)
        if data is None or not self._text:
            return data
        if isinstance(file, io.TextIOWrapper) and not file.closed:
            # An earlier `readline` may have decoded ahead, so the rest goes the same way.
            buffer: Any = file.buffer
            buffer.read = lambda: data
            with contextlib.suppress(UnicodeDecodeError):
                return file.read()
        return self._text.decode(data, was_cut=was_cut(self._run))

    def send_signal(self, sig: int) -> None:
        if sig == signal.SIGKILL:
            self._run.jailed.kill()
        else:
            self._run.jailed.signal(sig)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for file in (self.stdout, self.stderr):
            if file:
                file.close()
        try:
            if self.stdin:
                self.stdin.close()
        finally:
            if kind is KeyboardInterrupt:  # Ctrl-C would have reached an unjailed child too
                self._run.jailed.signal_group(signal.SIGINT)
                if not self._background.wait(0.25):
                    self.kill()
            self.wait()

    def __del__(self) -> None:
        """The standard class has a zombie to worry about here. Ours is finished by its thread."""


def popen_in(context: RunContext, args: Command, options: dict[str, Any]) -> Popen[Any]:
    process: Popen[Any] = Popen.__new__(Popen)
    process._open(context, args, options)
    return process


@contextlib.contextmanager
def _pipe(*, outward: bool) -> Iterator[tuple[int, int]]:
    """The program's end, which is closed afterwards, and ours."""
    with fork_lock:
        read, write = os.pipe()
        theirs, ours = (write, read) if outward else (read, write)
        _lent.add(theirs)
    try:
        yield theirs, ours
    finally:
        with fork_lock:
            if theirs in _lent:
                _lent.remove(theirs)
                os.close(theirs)


def _close_lent() -> None:
    """A child that another thread forked meanwhile would keep those pipes from ever ending."""
    while _lent:
        os.close(_lent.pop())


os.register_at_fork(after_in_child=_close_lent)


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)
