"""`Popen`: a jailed program that runs while the caller goes on."""

from __future__ import annotations

import signal
import subprocess
import warnings
from typing import TYPE_CHECKING, Any, AnyStr, Protocol, Unpack, overload

from jail.api import arguments
from jail.api.arguments import Command
from jail.api.results import TimeoutExpired, with_receipt
from jail.lifecycle.pipes import Pipes
from jail.lifecycle.run_context import RunContext
from jail.stdio.streams import PIPE

if TYPE_CHECKING:
    from jail.api.signatures import Flag, Name, Off, On, Spawn
    from jail.receipt import Receipt
    from jail.workspace.changes import Changes


class Popen(subprocess.Popen[AnyStr]):
    """Like `subprocess.Popen`, in a jail. It is a subclass only so that `isinstance` holds."""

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
        text = arguments.take_text_mode(options)
        self.text_mode: bool = text is not None
        self.encoding: str | None = text.encoding if text else None
        self.errors: str | None = text.errors if text else None
        self.pipesize: int = options.get("pipesize") or -1
        given = [options.pop(name, None) for name in ("stdin", "stdout", "stderr")]
        standard = [arguments.descriptor(stream, number) for number, stream in enumerate(given)]
        call = arguments.parse(args, options, attended=False)
        if options.get("bufsize") == 1 and not text and PIPE in standard:
            message = "line buffering (buffering=1) isn't supported in binary mode"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._pipes = pipes = Pipes(text, options.get("bufsize"), self.pipesize)
        self._background = pipes.start(call, context, standard, arguments.passed_fds(options))
        self.stdin, self.stdout, self.stderr = pipes.files
        self._run = self._background.run
        self.pid = self._run.jailed.pid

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
        if error := self._background.take_error():
            raise with_receipt(error, self._run)
        return self.returncode

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[AnyStr, AnyStr]:
        pipes, files = self._pipes, [self.stdin, self.stdout, self.stderr]
        if not pipes.communicate(files, input, timeout):
            partial = (pipes.collector.output(number) or None for number in (1, 2))
            raise with_receipt(TimeoutExpired(self.args, timeout or 0, *partial), self._run)
        self.returncode = self._background.returncode()
        results = pipes.results()
        self.wait()
        pipes.collector.check_whole(*results)
        return results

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

    # The base class would reap a zombie here, but a jailed run is finished by its own thread. This
    # built-in does nothing, and unlike an empty method it cannot swallow a Ctrl-C.
    __del__ = object.__init__


def popen_in(context: RunContext, args: Command, options: dict[str, Any]) -> Popen[Any]:
    """A `Popen` that runs in `context`, such as a sandbox's."""
    process: Popen[Any] = Popen.__new__(Popen)
    process._open(context, args, options)
    return process


# fmt: off
class PopenFunction(Protocol):
    """The type of `Sandbox.Popen`."""

    @overload
    def __call__(self, args: Command, *, text: Off = ..., universal_newlines: Off = ..., encoding: None = ..., errors: None = ..., **options: Unpack[Spawn]) -> Popen[bytes]: ...
    @overload
    def __call__(self, args: Command, *, text: On, universal_newlines: Flag = ..., encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> Popen[str]: ...
    @overload
    def __call__(self, args: Command, *, text: Flag = ..., universal_newlines: On, encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> Popen[str]: ...
    @overload
    def __call__(self, args: Command, *, text: Flag = ..., universal_newlines: Flag = ..., encoding: str, errors: Name = ..., **options: Unpack[Spawn]) -> Popen[str]: ...
    @overload
    def __call__(self, args: Command, *, text: Flag = ..., universal_newlines: Flag = ..., encoding: Name = ..., errors: str, **options: Unpack[Spawn]) -> Popen[str]: ...
    @overload
    def __call__(self, args: Command, *, text: Flag = ..., universal_newlines: Flag = ..., encoding: Name = ..., errors: Name = ..., **options: Unpack[Spawn]) -> Popen[Any]: ...
