"""The caller's terminal, relayed through a pty of the jail's own.

Keys are taken from the terminal only while the program wants them. Unless it is plainly
interactive, the program starts in the background of its pty. Its first read then stops it with
SIGTTIN, which tells us that it wants keys.
"""

from __future__ import annotations

import _signal
import _thread
import fcntl
import os
import termios
from io import FileIO

from jail.kernel import descriptors
from jail.kernel.waiting import is_readable
from jail.stdio.escapes import EscapeFilter
from jail.stdio.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from jail.stdio.program import Program

INTERVAL = 0.1  # seconds between polls of size and foreground; a library may not catch signals
_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6

_lock = _thread.RLock()  # held while the controlling terminal is read, or changes hands
_holder: list[Terminal] = []  # the run, if any, that has the controlling terminal in raw mode
_questions: list[object] = []  # open questions to the user, during which no run may take it


class borrowed:
    """Takes the terminal from all runs, so that none can read or forge the answer to a question."""

    def __enter__(self) -> None:
        with _lock:
            _questions.append(self)
            for terminal in _holder[:]:
                terminal.give_back()

    def __exit__(self, *error: object) -> None:
        _questions.remove(self)


class FilteredOutput(Relay):
    """The one way by which a jail's bytes reach a terminal."""

    def __init__(
        self, ours: FileIO, sink: int | None, tap: Callable[[bytes], None] | None, may_ask: bool
    ) -> None:
        super().__init__(ours.fileno(), sink, ours, tap)
        self._filter = EscapeFilter(may_ask=may_ask)

    def interest(self) -> tuple[int, int] | None:
        return None if _questions else super().interest()  # output could hide a question

    def convert(self, data: bytes) -> bytes:
        return self._filter.feed(data)

    def finish(self, patience: float | None) -> None:
        super().finish(patience)
        if not self._pending and self.sink is not None:
            self._pending = memoryview(self._filter.end())
            self._flush(patience)


class _Screen(FilteredOutput):
    def convert(self, data: bytes) -> bytes:
        """The pty has turned LF into CR LF. Undo that if our terminal would do it again."""
        assert self.sink is not None
        data, flags = super().convert(data), _attributes(self.sink)[_OFLAG]
        return (
            data.replace(b"\r\n", b"\n")
            if flags & termios.OPOST and flags & termios.ONLCR
            else data
        )


class _Keys(Relay):
    wanted = False

    def __init__(
        self, jailed: Program, outer: int, master: FileIO, tap: Callable[[bytes], None]
    ) -> None:
        super().__init__(outer, master.fileno(), master, tap)
        self._jailed = jailed

    def interest(self) -> tuple[int, int] | None:
        # Until the program is in the foreground, Ctrl-C and Ctrl-Z would go to init and be lost.
        return super().interest() if self.wanted and not self._jailed.is_handing_over() else None

    def step(self) -> None:
        with _lock:
            if self.wanted:
                super().step()


class Terminal:
    def __init__(
        self,
        jailed: Program,
        outers: tuple[int, int],
        roles: tuple[bool, bool],
        attended: bool,
        tap_for: Callable[[int], Callable[[bytes], None] | None],
    ) -> None:
        """`outers` are two descriptors of the caller's terminal: one to read, one to write.

        `roles` says whether it is the program's standard input, and whether its standard output.
        """
        outer, display = outers
        self._jailed, self._outer = jailed, outer
        self.device = os.fstat(outer).st_rdev
        self.is_input, self.is_output = is_input, is_output = roles
        self._is_ours = self._foreground() is not None  # our controlling terminal
        self.wanted = is_input and ((attended and is_output) or not self._is_ours)
        self._saved: list[Any] | None = None
        self._size = b""
        self._last_keys = b""
        self._log = tap_for(0)

        self._master, self.slave = jailed.open_terminal(is_input)
        termios.tcsetattr(self.slave, termios.TCSANOW, _attributes(outer))
        self._copy_size()
        writable = fcntl.fcntl(display, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        screen = descriptors.dup(self._master.fileno())
        self._keys = _Keys(jailed, outer, descriptors.dup(self._master.fileno()), self._typed)
        self.relays = [
            _Screen(screen, display if writable else None, tap_for(1), is_input),
            self._keys,
        ]

    def look(self) -> None:
        if self._copy_size() and not self.is_input:
            self._jailed.signal(_signal.SIGWINCH)  # the pty signals only a session of its own
        with _lock:
            if self.wanted and self._saved is None and self._may_take():
                self._take()

    def stopped(self, number: int) -> None:
        """Follow a stop of the program. We stop too only if the user typed Ctrl-Z."""
        if not self.is_input:
            return
        if number in (_signal.SIGTTIN, _signal.SIGTTOU):
            self.wanted = True
            self.look()
            self._jailed.hand_over_terminal()
        elif self._was_typed(termios.VSUSP):
            self._last_keys = b""
            self.relays[0].drain(INTERVAL)
            self.give_back()
            os.kill(0, _signal.SIGTSTP)  # as the terminal would have; returns at `fg` or `bg`
            self.look()
            self._jailed.signal_group(_signal.SIGCONT)

    def pass_on_interrupt(self, returncode: int) -> None:
        """Ctrl-C went to the pty alone. If it ended the program, it is meant for us as well."""
        if returncode == -_signal.SIGINT and self._was_typed(termios.VINTR):
            os.kill(0, _signal.SIGINT)

    def give_back(self) -> None:
        with _lock:
            saved, self._saved = self._saved, None
            self._keys.wanted = False
            _holder[:] = [terminal for terminal in _holder if terminal is not self]
            try:
                if saved is not None:
                    termios.tcsetattr(self._outer, termios.TCSANOW, saved)
            except termios.error:
                pass  # the terminal has hung up

    def release(self) -> None:
        self.give_back()
        self._master.close()

    def _may_take(self) -> bool:
        return not self._is_ours or (
            self._foreground() == os.getpgrp() and not _holder + _questions
        )

    def _take(self) -> None:
        """Make our terminal raw, so that the pty does the echoing, the editing and the signals."""
        self._saved = self._before = _attributes(self._outer)
        _holder.extend([self] if self._is_ours else [])
        raw = _attributes(self._outer)
        raw[_IFLAG] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON)
        if self.is_output:  # otherwise the rest of a pipeline may be printing here
            raw[_OFLAG] &= ~termios.OPOST
        raw[_LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
        raw[_CC][termios.VMIN], raw[_CC][termios.VTIME] = 1, 0
        self._forward_typeahead()
        try:
            termios.tcsetattr(self._outer, termios.TCSANOW, raw)
        except termios.error:
            return
        self._keys.wanted = True

    def _forward_typeahead(self) -> None:
        """A Ctrl-D that is already queued would come out of a raw terminal as a NUL."""
        for _ in range(64):
            if not self._before[_LFLAG] & termios.ICANON or not is_readable(self._outer):
                return
            try:
                line = os.read(self._outer, 4096)
                self._typed(line)
                os.write(
                    self._master.fileno(),
                    line if line[-1:] == b"\n" else line + self._before[_CC][termios.VEOF],
                )
            except OSError:
                return

    def _typed(self, keys: bytes) -> None:
        self._copy_size()
        self._last_keys = keys
        if self._log:
            self._log(keys)

    def _was_typed(self, key: int) -> bool:
        return self._is_ours and bool(self._last_keys) and self._before[_CC][key] in self._last_keys

    def _copy_size(self) -> bool:
        try:
            size = fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
        except OSError:
            return False
        changed, self._size = size != self._size, size
        if changed:
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)
        return changed

    def _foreground(self) -> int | None:
        try:
            return os.tcgetpgrp(self._outer)
        except OSError:
            return None


def _attributes(fd: int) -> list[Any]:
    try:
        return termios.tcgetattr(fd)
    except termios.error:  # the terminal has hung up
        return [0, 0, 0, 0, 0, 0, [b"\0"] * termios.NCCS]
