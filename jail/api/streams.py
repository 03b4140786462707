"""Which descriptors a program gets.

A descriptor is more than a stream: with one, a program can chmod the file behind it, reopen it, or
type into a terminal. So only pipes and connected Unix sockets enter as they are. Input files enter
as sealed copies, terminals as a pty of the jail's own, and all else through a pipe.
"""

from __future__ import annotations

import _socket
import fcntl
import io
import os
import select
import stat

from jail.api.relay import Relay
from jail.kernel import handles
from jail.launcher.wire import MAX_FDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import BinaryIO

    from jail.api.terminal import Terminal
    from jail.runners.cell import Cell

PIPE, STDOUT, DEVNULL = -1, -2, -3  # as in `subprocess`. Here PIPE means that we collect it.
MAX_COPIED_INPUT = 64 << 20
_MAX_PEEKED = 4 << 20  # more than the risk score reads
_NULL_DEVICE = os.makedev(1, 3)


class Streams:
    """`standard` holds, for 0, 1 and 2, a descriptor of the caller's or one of the constants."""

    def __init__(
        self, standard: Sequence[int], feed: bytes | None = None, extra: Sequence[int] = ()
    ) -> None:
        self.feed = feed
        self.relays: list[Relay] = []
        self.terminal: Terminal | None = None
        self.captured: dict[int, io.BytesIO] = {}
        self.overflowed = False
        self.log_error: OSError | None = None
        self.given: dict[int, int] = {}  # the program's number: our descriptor
        self.standard, self._extra = standard, [fd for fd in extra if fd > 2]
        self._to_close: list[int] = []
        self._held: list[int] = []
        self._copies: list[tuple[int, int]] = []
        self._room: int | None = None
        self._logs: dict[int, BinaryIO] = {}
        self._other_user = False
        if len(self._extra) > MAX_FDS - 3:
            raise ValueError(f"pass_fds takes at most {MAX_FDS - 3} descriptors")
        kinds = [_status(fd).st_mode for fd in self._extra]
        self.passes_files = any(stat.S_ISREG(kind) for kind in kinds)  # which it could chmod

    def known_input(self) -> bytes | None:
        """The standard input, as far as it can be read without taking it away."""
        fd = self.standard[0]
        if fd < 0:
            return self.feed
        try:
            return os.pread(fd, _MAX_PEEKED, os.lseek(fd, 0, os.SEEK_CUR)) if _is_file(fd) else None
        except OSError:
            return None

    def connect(
        self, cell: Cell, limit: int | None, logs: dict[int, BinaryIO], attended: bool
    ) -> None:
        """`logs` take a copy of the standard streams. `attended`: the caller only waits for us."""
        self._room, self._logs = limit, logs
        self._other_user = cell.terms.setup.host_user is not None
        seen: dict[tuple[int, int], int] = {}
        for number, fd in enumerate(self.standard):
            if fd == PIPE:
                self._collect(number) if number else self._send(self.feed or b"")
            elif fd == STDOUT:
                self.given |= {2: self.given[1]} if 1 in self.given else {}
            elif fd != DEVNULL:
                status = _status(fd)
                identity = status.st_dev, status.st_ino
                if number == 2 and identity in seen and not logs:  # keeps their order
                    self.given[2] = self.given[seen[identity]]
                elif self._pass_standard(number, fd, status, cell, attended) and number:
                    seen[identity] = number
        for fd in self._extra:
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode) and _access(fd) == os.O_RDONLY:
                self._pass_input_file(fd, fd, status)
            else:
                self._pass_as_it_is(fd, fd, status)

    def _pass_standard(
        self, number: int, fd: int, status: os.stat_result, cell: Cell, attended: bool
    ) -> bool:
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == _NULL_DEVICE:
            return False  # the jail has its own
        if stat.S_ISCHR(status.st_mode) and os.isatty(fd):
            if self.terminal is None:
                from jail.api.terminal import Terminal

                outer = self._hold(fd), self._hold(fd)
                roles = number == 0, os.isatty(self.standard[1])
                self.terminal = Terminal(cell, outer, roles, attended, self._tap)
                self.relays += self.terminal.relays
                self._to_close.append(self.terminal.slave)
            if self.terminal.device == status.st_rdev:
                self.given[number] = self.terminal.slave
                return True
        if number == 0 and stat.S_ISREG(status.st_mode):
            self._pass_input_file(number, fd, status)
        elif self._logs or not _is_only_a_stream(fd, status):
            self._through_pipe(number, fd, outward=number > 0)
        elif fd > 2 or self._other_user or not _is_pipe(status):
            self._pass_as_it_is(number, fd, status)
        # A pipe's owner can reopen its other end, and the caller's own are shared with the host:
        # a program could add lines to the script that a shell is reading, or read others' output.
        elif number:
            self._through_pipe(number, fd, outward=True)
        else:
            from jail.api.lending import Loan

            self.relays.append(Loan(self._hold(fd), self._pipe(0, outward=False)))
        return True

    def _pass_as_it_is(self, number: int, fd: int, status: os.stat_result) -> None:
        if self._other_user and _is_pipe(status):
            # Or `> /dev/stdout` would fail: it reopens the pipe, which belongs to root.
            bit = stat.S_IROTH if _access(fd) == os.O_RDONLY else stat.S_IWOTH
            if not status.st_mode & bit:
                os.fchmod(fd, stat.S_IMODE(status.st_mode) | bit)
        self.given[number] = fd

    def _pass_input_file(self, number: int, fd: int, status: os.stat_result) -> None:
        """A copy can be sized, mapped and rewound as the file could, which a pipe cannot."""
        if not 0 < status.st_size <= MAX_COPIED_INPUT or _access(fd) == os.O_WRONLY:
            self._through_pipe(number, fd, outward=False)
            return
        copy = handles.memfd_create("input", sealable=True)
        self._copies.append((copy, self._hold(fd)))
        done, start = 0, os.lseek(fd, 0, os.SEEK_CUR)
        while done < status.st_size and (data := os.pread(fd, 1 << 20, done)):
            if tap := self._tap(number):
                tap(data[max(start - done, 0) :])
            done += os.write(copy, data)
        os.lseek(copy, start, os.SEEK_SET)
        fcntl.fcntl(copy, handles.F_ADD_SEALS, handles.ALL_SEALS)
        self.given[number] = copy

    def _hold(self, fd: int) -> int:
        """The caller may close its own descriptor as soon as the program has started."""
        self._held.append(os.dup(fd))
        return self._held[-1]

    def _pipe(self, number: int, *, outward: bool) -> int:
        """Give the program one end of a new pipe, and return the other."""
        read, write = os.pipe()
        ours, theirs = (read, write) if outward else (write, read)
        self._to_close.append(theirs)
        if self._other_user:
            os.fchmod(theirs, 0o602 if outward else 0o604)
        self.given[number] = theirs
        return ours

    def _through_pipe(self, number: int, fd: int, *, outward: bool) -> None:
        fd = self._hold(fd)  # first, since nothing would close our end if this failed
        ours = self._pipe(number, outward=outward)
        source, sink = (ours, fd) if outward else (fd, ours)
        self.relays.append(Relay(source, sink, ours, self._tap(number)))

    def _send(self, data: bytes) -> None:
        ours = self._pipe(0, outward=False)
        if tap := self._tap(0):
            tap(data)
        self.relays.append(relay := Relay(None, ours, ours, data=data))
        relay.step()

    def _collect(self, number: int) -> None:
        buffer, log = self.captured.setdefault(number, io.BytesIO()), self._tap(number)

        def keep(data: bytes) -> None:
            if self._room is not None:
                self.overflowed |= len(data) > self._room
                data = data[: self._room]
                self._room -= len(data)
            buffer.write(data)
            if log:
                log(data)

        ours = self._pipe(number, outward=True)
        self.relays.append(Relay(ours, None, ours, keep))

    def _tap(self, number: int) -> Callable[[bytes], None] | None:
        """What is stored for the audit is collected output too, and has the same limit."""
        log, limit = self._logs.get(number), self._room
        if log is None:
            return None

        def record(data: bytes) -> None:
            room = len(data) if limit is None else max(limit - log.tell(), 0)
            self.overflowed |= number > 0 and len(data) > room
            try:
                log.write(data[:room])
            except OSError as error:
                self.log_error = error

        return record

    def handed_over(self) -> None:
        """The program has its ends. While we hold them too, no pipe can report its end."""
        while self._to_close:
            os.close(self._to_close.pop())

    def register(self, poll: select.poll) -> dict[int, Relay]:
        waiting = {}
        for relay in self.relays:
            if interest := relay.interest():
                poll.register(*interest)
                waiting[interest[0]] = relay
        return waiting

    def drain(self, patience: float | None) -> list[int]:
        """Pass on the last output. Returns the pipes that something in the jail still holds."""
        for relay in self.relays:
            relay.drain(patience)
        return [relay.ours for relay in self.relays if relay.is_output and relay.source is not None]

    def close(self) -> None:
        self.handed_over()
        if self.terminal:
            self.terminal.release()
        for relay in self.relays:
            relay.close()
        while self._copies:
            copy, original = self._copies.pop()
            # As a shared descriptor would have moved, so that the next reader goes on from here.
            os.lseek(original, os.lseek(copy, 0, os.SEEK_CUR), os.SEEK_SET)
            os.close(copy)
        while self._held:
            os.close(self._held.pop())


def _status(fd: int) -> os.stat_result:
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode) or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
        raise ValueError(
            f"descriptor {fd} is a directory or a bare path, which would lead out of the jail;"
            " grant the path with Policy(read=...) or Policy(write=...)"
        )
    return status


def _is_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode)


def _access(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


_pipe_device: list[int] = []


def _is_pipe(status: os.stat_result) -> bool:
    """A pipe without a name, unlike a FIFO, is no file of the host's."""
    if not _pipe_device:
        ends = os.pipe()
        _pipe_device.append(os.fstat(ends[0]).st_dev)
        for end in ends:
            os.close(end)
    return status.st_dev == _pipe_device[0]


def _is_only_a_stream(fd: int, status: os.stat_result) -> bool:
    """Any other socket could be pointed at a new peer, on the host's network."""
    if not stat.S_ISSOCK(status.st_mode):
        return _is_pipe(status)
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    try:
        probe.getpeername()
        options = _socket.SO_DOMAIN, _socket.SO_TYPE
        found = [probe.getsockopt(_socket.SOL_SOCKET, option) for option in options]
        return found == [_socket.AF_UNIX, _socket.SOCK_STREAM]
    except OSError:
        return False
    finally:
        probe.detach()
