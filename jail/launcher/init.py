"""PID 1 of a jail. To audit the boundary, start at `build`, then read `program.confine`."""

from __future__ import annotations

import _socket
import fcntl
import os
from struct import pack

from jail.kernel import process
from jail.launcher import identity, wire
from jail.launcher.cgroup import Group
from jail.launcher.root import Root
from jail.launcher.spec import TOOLS_SOCKET, Setup, unpack_mounts
from jail.launcher.steps import report_failure, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.launcher.host_mounts import HostMounts
    from jail.launcher.root import Template

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_TIOCSPTLCK = 0x40045431
_TIOCGPTPEER = 0x5441


class Jail:
    """What init has built."""

    def __init__(self, outside: HostMounts, setup: Setup, group: Group, root: Root) -> None:
        self.outside, self.setup, self.group, self.root = outside, setup, group, root
        self.users: int | None = None  # a user namespace that programs share, in a sandbox
        self.hosts_runtime = setup.runtime
        self.has_time = False  # whether its job is some way off
        self.terminal = -1

    def serve(self, channel: wire.Socket, order: tuple[Any, ...], fds: list[int]) -> None:
        """Carry out an order that is about the jail, not about one program."""
        match order:
            case "mount", mounts:
                self.mount(mounts, complete=True)
                wire.report(channel, "mounted")
            case "socket", family, kind:
                # On a socket of its own, since the gateway asks from another thread.
                answer = wire.adopt(fds[0])
                try:
                    made = self._make_socket(family, kind)
                    wire.report(answer, "socket", fds=[made.fileno()])
                    made.close()
                except OSError as error:
                    report_failure(answer, error)
                answer.close()

    def mount(self, mounts: list[tuple[Any, ...]], *, complete: bool) -> None:
        self.root.add(unpack_mounts(mounts))
        if complete:
            self.root.seal()

    def _make_socket(self, family: int, kind: int) -> wire.Socket:
        made = _socket.socket(family, kind, _socket.IPPROTO_TCP if kind == _socket.SOCK_RAW else 0)
        if family == _socket.AF_UNIX:
            self.root.bind_socket(made, TOOLS_SOCKET)
        return made

    def open_terminal(self, controlling: bool) -> tuple[int, int]:
        master = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
        fcntl.ioctl(master, _TIOCSPTLCK, pack("i", 0))
        slave = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY)
        if user := self.setup.host_user:
            os.fchown(slave, user, user)
        if controlling:
            # We lead the session, as a shell would. If the program did, the kernel would count
            # its process group as orphaned and discard Ctrl-Z.
            process.take_terminal(slave)
        self.terminal = slave
        return master, slave


def build(outside: HostMounts, template: Template, setup: Setup, name: str) -> Jail:
    """Build a jail around this process, which was forked into a new PID namespace.

    Its root holds the system's files alone. `Jail.mount` adds the plan's, before any job arrives.
    """
    process.prctl(process.PR_SET_NAME, b"pyjail-init")
    os.setsid()  # or kill(0) from the jail would reach the launcher
    with step("create the namespaces", "namespaces"):
        process.unshare(process.CLONE_NEWIPC | process.CLONE_NEWUTS)
        _socket.sethostname("pyjail")
        if not setup.host_network:
            process.unshare(process.CLONE_NEWNET)
            _raise_loopback()
    jail = Jail(outside, setup, Group(name, setup), Root(outside, template, setup))
    if setup.lasting:
        with step("create a user namespace", "namespaces"):
            jail.users = identity.shared_namespace(outside.proc, setup.user, setup.host_user)
    process.prctl(process.PR_SET_DUMPABLE, 0)
    return jail


def _raise_loopback() -> None:
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(probe.fileno(), _SIOCSIFFLAGS, pack("16sH22x", b"lo", _IFF_UP))
    probe.close()
