"""Following every system call of a program with ptrace. It only looks, and is no boundary.

A seccomp notification would not do. It comes before the call and so has no result, and a signal
can turn it into EINTR, even for calls such as `close` and `rt_sigreturn` that no program retries.
"""

from __future__ import annotations

import _signal
import ctypes
import os
import time
from struct import unpack_from

from jail.kernel.process import ptrace
from jail.kernel.seccomp import Notification
from jail.launcher import wire
from jail.launcher.tracing.arguments import target

_DETACH, _SYSCALL, _GETEVENTMSG, _SEIZE = 17, 24, 0x4201, 0x4206
_INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 0x4207, 0x4208, 0x420E
_OPTIONS = 0x1F  # PTRACE_O_TRACE{SYSGOOD,FORK,VFORK,CLONE,EXEC}
_SYSCALL_STOP = _signal.SIGTRAP | 0x80
_EVENT_EXEC, _EVENT_STOP = 4, 128
_INFO_ENTRY, _INFO_EXIT = 1, 2
_AT_FDCWD = -100
_BATCH = 32_000  # bytes. One more call, with two long paths, still fits in a report
_LONGEST_WAIT = 0.2  # seconds for which a call may stay unreported

# For a call's number: each argument that names something, as its kind for `arguments.target`, its
# index, and the index of the folder descriptor that it starts from, or -1.
Named = dict[int, tuple[tuple[str, int, int], ...]]


class Tracer:
    """Reports each call when it returns, as time, thread, number, arguments, result and two names.

    It waits for a slow caller, and so does the program. The supervisor keeps the deadline.
    """

    def __init__(
        self, channel: wire.Socket, pid: int, named: Named, only_named: bool, first: int | None
    ) -> None:
        """Calls before the one numbered `first` are pyjail's own, and are left out."""
        self._channel, self._named, self._only_named = channel, named, only_named
        self._first = first
        self._info = ctypes.create_string_buffer(88)
        self._under_way: dict[int, tuple[str, str]] = {}  # the fields before and after the result
        self._stops: list[tuple[int, int, int]] = []  # thread, request, signal
        self._batch: list[str] = []
        self._size = 0
        self._due: float | None = None
        self._is_on = True
        ptrace(_SEIZE, pid, 0, _OPTIONS)
        ptrace(_INTERRUPT, pid)

    def see(self, thread: int, status: int) -> bool:
        """Take a status from `waitpid`. False if it is only a stop that tracing has caused."""
        if not os.WIFSTOPPED(status):
            self._returned(thread, "")
            return True
        event, number = status >> 16, os.WSTOPSIG(status)
        is_suspended = event == _EVENT_STOP and number != _signal.SIGTRAP
        try:
            if self._is_on and number == _SYSCALL_STOP:
                self._at_call(thread)
            elif event == _EVENT_EXEC:
                self._after_exec(thread)
        except ProcessLookupError:
            return False  # killed meanwhile
        request = _DETACH if not self._is_on else _LISTEN if is_suspended else _SYSCALL
        self._stops.append((thread, request, 0 if event or number == _SYSCALL_STOP else number))
        return is_suspended

    def resume(self) -> None:
        """Only once all stops are collected, or one busy thread would keep init from the rest."""
        stops, self._stops = self._stops, []
        for thread, request, number in stops:
            try:
                ptrace(request, thread, 0, number)
            except ProcessLookupError:
                pass

    def rest(self) -> float | None:
        """Milliseconds until `tick` is due. None means never."""
        return self._due and max(self._due - time.monotonic(), 0) * 1000

    def tick(self) -> None:
        if self._due and time.monotonic() >= self._due:
            self._flush()

    def finish(self) -> None:
        """Report what is left, and from now on let go of each thread at its next stop."""
        for thread in list(self._under_way):
            self._returned(thread, "")
        self._flush()
        self._is_on = False

    def _at_call(self, thread: int) -> None:
        ptrace(_GET_SYSCALL_INFO, thread, len(self._info), ctypes.addressof(self._info))
        (stage,) = unpack_from("B", self._info)
        if stage == _INFO_EXIT:
            self._returned(thread, str(unpack_from("q", self._info, 24)[0]))
        elif stage == _INFO_ENTRY:
            self._entered(thread, unpack_from("i", self._info, 24)[0])

    def _entered(self, thread: int, number: int) -> None:
        if self._first not in (None, number) or (self._only_named and number not in self._named):
            return
        self._first = None
        args = unpack_from("6Q", self._info, 32)
        names = ["", ""]
        for place, (kind, index, at) in enumerate(self._named.get(number, ())):
            if args[index]:
                wanted = (args[at] if at >= 0 else _AT_FDCWD & 0xFFFFFFFF, *args[index:])
                names[place] = target(Notification(0, thread, number, wanted), kind, 1)
        numbers = ",".join(map(str, args))
        before = f"{time.time():.6f}\0{thread}\0{number}\0{numbers}"
        self._under_way[thread] = before, "\0".join(names)

    def _after_exec(self, leader: int) -> None:
        """A thread that calls `execve` takes over the id of its process."""
        former = ctypes.c_ulong()
        ptrace(_GETEVENTMSG, leader, 0, ctypes.addressof(former))
        if former.value != leader and (call := self._under_way.pop(former.value, None)):
            self._returned(leader, "")
            self._under_way[leader] = call

    def _returned(self, thread: int, result: str) -> None:
        if call := self._under_way.pop(thread, None):
            self._batch.append(fields := f"{call[0]}\0{result}\0{call[1]}")
            self._size += len(fields.encode("utf-8", "surrogateescape")) + 1
            self._due = self._due or time.monotonic() + _LONGEST_WAIT
            if self._size > _BATCH:
                self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._size, self._due = self._batch, [], 0, None
        try:
            if batch:
                wire.report(self._channel, "calls", *batch)
        except OSError:
            self._is_on = False  # the caller has gone
