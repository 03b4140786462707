"""The outermost helper of a run under the landlock runner.

    caller --- reaper ---- init ---- program
                  `--- supervisor

No PID namespace ends with its init here. Instead, orphans go to init, and to the reaper once init
is gone. Each of the two ends the run when the other dies.
"""

from __future__ import annotations

import _signal
import os
import select

from jail.kernel import handles, process, procfs
from jail.launcher import boot, cgroup, wire
from jail.launcher.landlock_only.init import LandlockInit, build
from jail.launcher.spec import Setup
from jail.launcher.steps import live_as, step
from jail.launcher.supervisor import fork_supervisor


def main(channel: wire.Socket) -> None:
    process.prctl(process.PR_SET_NAME, b"pyjail-reaper")
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    for number in (_signal.SIGINT, _signal.SIGCHLD):
        _signal.signal(number, _signal.SIG_DFL)
    # The program starts in init's process group, and a terminal signals whole groups.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    order, fds = wire.take_order(channel)
    if order[0] == "closed":
        return
    _, values, version, served = order
    setup, name = Setup(*values), f"{cgroup.prefix()}{os.getpid()}-1"
    to_caller, layer, own = wire.adopt(fds[0]), fds[1], handles.pidfd_open(os.getpid())

    def be_init() -> None:
        channel.close()
        LandlockInit(build(setup, name, version, layer), to_caller, own, served).run()

    supervisor = fork_supervisor()
    with step("start the helper processes"):
        pid = os.fork()
    if pid == 0:
        live_as(be_init, to_caller)
    to_caller.close()
    try:
        endings = [boot.CALLER_FD, channel.fileno(), handles.pidfd_open(pid)]
        if not _wait_for_any([*endings, handles.pidfd_open(supervisor)]) & {*endings}:
            # No limit holds without the supervisor. init is spared, to report the ending.
            procfs.send(procfs.descendants(pid), _signal.SIGKILL)
            _wait_for_any(endings)
    finally:
        procfs.kill_descendants(_reap)
    cgroup.remove(name, parents := [parent for _, parent, _ in setup.cgroups])
    cgroup.sweep(parents)


def _wait_for_any(fds: list[int]) -> set[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return {fd for fd, _ in poll.poll()}


def _reap() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
