"""User namespaces: who the launcher and the program are, inside and outside."""

from __future__ import annotations

import os

from jail.kernel import process
from jail.launcher import wire
from jail.launcher.steps import live_as

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def write(folder: int, name: str, text: str) -> None:
    """Write one of the kernel's control files, which must be given its text in one piece."""
    fd = os.open(name, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def enter_user_namespace(proc: int, inside: tuple[int, int]) -> None:
    """Enter a new user namespace in which our one uid and gid are called `inside`."""
    outside = os.geteuid(), os.getegid()
    process.unshare(process.CLONE_NEWUSER)
    # The files under /proc/self belong to root for as long as we are not dumpable.
    process.prctl(process.PR_SET_DUMPABLE, 1)
    if os.access("self/setgroups", os.F_OK, dir_fd=proc):  # gVisor has none
        write(proc, "self/setgroups", "deny")
    write(proc, "self/uid_map", f"{inside[0]} {outside[0]} 1")
    write(proc, "self/gid_map", f"{inside[1]} {outside[1]} 1")


def leave_root(host_user: int | None) -> None:
    """Become `host_user` on the host, if there is one, keeping what `unshare` may ask for."""
    if host_user is None:
        return
    process.prctl(process.PR_SET_KEEPCAPS, 1)
    os.setgroups([])
    os.setresgid(host_user, host_user, host_user)
    os.setresuid(host_user, host_user, host_user)
    # Hosts that deny user namespaces to ordinary users still grant them to CAP_SYS_ADMIN, and
    # mapping uid 0, where we have to stay root, takes CAP_SETFCAP.
    process.set_capabilities(*[1 << process.CAP_SYS_ADMIN | 1 << process.CAP_SETFCAP] * 2)


def shared_namespace(proc: int, inside: tuple[int, int], host_user: int | None) -> int:
    """One user namespace for all the programs of a sandbox."""

    def enter() -> None:
        leave_root(host_user)
        enter_user_namespace(proc, inside)

    return _namespace_of_child(proc, enter, {})


def id_mapping(proc: int, owner: tuple[int, int], host_user: int) -> int:
    """A user namespace that, put on a mount, shows `owner`'s files as `host_user`'s."""
    maps = {"uid_map": f"{owner[0]} {host_user} 1", "gid_map": f"{owner[1]} {host_user} 1"}
    return _namespace_of_child(proc, lambda: process.unshare(process.CLONE_NEWUSER), maps)


def _namespace_of_child(proc: int, enter: Callable[[], None], maps: dict[str, str]) -> int:
    """A namespace can only be made by entering it, so a child does that and then leaves."""
    near, far = wire.pair()

    def child() -> None:
        near.close()
        enter()
        wire.report(far, "entered", fds=[os.open("self", os.O_PATH, dir_fd=proc)])
        wire.take_order(far)

    pid = process.fork_into(0)
    if pid == 0:
        live_as(child, far)
    far.close()
    fds = wire.take_fds(near)
    try:
        if not fds:
            raise PermissionError(1, "no user namespace")
        for name, text in maps.items():
            write(fds[0], name, text)
        return os.open("ns/user", os.O_RDONLY, dir_fd=fds[0])
    finally:
        near.close()
        os.waitpid(pid, 0)
        for fd in fds:
            os.close(fd)
