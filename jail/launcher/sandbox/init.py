"""Init of a sandbox: a jail that stays, with one supervisor for each call.

    init --- warden --- supervisor --- program

The warden puts the Landlock rules on itself, so that all calls share one domain: in separate ones,
a call could not see the server that another had started. Init stays outside that domain, because
a container runtime, whose supervisor it forks itself, has to mount.
"""

from __future__ import annotations

import _signal
import os
import select
import time

from jail.kernel import handles, process
from jail.launcher import wire
from jail.launcher.steps import live_as, report_failure, step
from jail.launcher.supervisor import Supervisor, children, cpu_spent, signal_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.init import Jail

_CPU_TICK_MS = 500  # slower than a supervisor's, which can name the reason to its own call


class _Brood:
    """The helpers that this process has forked. It also inherits the orphans beneath them."""

    def __init__(self) -> None:
        self.pids: set[int] = set()

    def reap(self, flags: int = os.WNOHANG) -> None:
        """A helper that was killed, as by `pyjail kill`, takes all that ran under it along."""
        if self._collect(flags):
            while orphans := set(children()) - self.pids:  # each round reaches deeper
                for pid in orphans:
                    os.kill(pid, _signal.SIGKILL)
                time.sleep(0.001)
                self._collect(os.WNOHANG)

    def _collect(self, flags: int) -> bool:
        was_killed = False
        try:
            while (ended := os.waitpid(-1, flags))[0]:
                was_killed |= ended[0] in self.pids and os.WIFSIGNALED(ended[1])
                self.pids.discard(ended[0])
        except ChildProcessError:
            pass
        return was_killed


class Lasting:
    def __init__(self, jail: Jail, channel: wire.Socket) -> None:
        self._jail, self._channel = jail, channel
        self._warden: tuple[int, wire.Socket] | None = None
        self._brood = _Brood()

    def run(self) -> None:
        jail = self._jail
        wire.report(
            self._channel, "ready", fds=[handles.pidfd_open(1), jail.root.layer, jail.root.disk]
        )
        signals = process.child_signals()
        poll = select.poll()
        for fd in (self._channel.fileno(), jail.outside.caller, signals):
            poll.register(fd, select.POLLIN)
        limit = jail.setup.cpu_time
        kill_at = (limit or 0) + 1
        while True:
            for fd, _ in poll.poll(_CPU_TICK_MS if limit else None):
                if fd == signals:
                    os.read(signals, 4096)
                    self._reap(os.WNOHANG)
                elif fd == jail.outside.caller or not self._obey():
                    return
            if limit and (used := jail.group.cpu_time()) >= kill_at:
                signal_all(_signal.SIGKILL)
                kill_at = used + 1  # a later call must get far enough to be told why it ends

    def _obey(self) -> bool:
        order, fds = wire.take_order(self._channel)
        match order:
            case "call", False:
                self._reap(os.WNOHANG)
                self._pass_to_warden(wire.adopt(fds[0]))
            case "call", True:
                self._jail.hosts_runtime = True
                _fork_supervisor(self._jail, self._channel, wire.adopt(fds[0]), self._brood)
                self._jail.hosts_runtime = False
            case "signal all", number:
                signal_all(number)
            case ("clear",):
                self._clear(fds[0])
            case _:
                self._jail.serve(self._channel, order, fds)
        return bool(order[0] != "closed")

    def _clear(self, answer: int) -> None:
        """End every process, then tell the CPU time used so far."""
        signal_all(_signal.SIGKILL)
        self._reap(0)
        try:
            os.write(answer, b"%f" % cpu_spent(self._jail))
        except BrokenPipeError:
            pass  # the caller was interrupted
        os.close(answer)

    def _pass_to_warden(self, call: wire.Socket) -> None:
        try:
            self._warden = self._warden or self._fork_warden(call)
            pid, channel = self._warden
            os.kill(pid, _signal.SIGCONT)  # programs of an ordinary user share its uid
            wire.order(channel, "call", fds=[call.fileno()])
        except OSError as error:
            report_failure(call, error)
        call.close()

    def _fork_warden(self, inherited: wire.Socket) -> tuple[int, wire.Socket]:
        ours, theirs = wire.pair()
        pid = os.fork()
        if pid == 0:
            for channel in (ours, self._channel, inherited):
                channel.close()
            live_as(lambda: _be_warden(self._jail, theirs), theirs)
        theirs.close()
        self._brood.pids.add(pid)
        return pid, ours

    def _reap(self, flags: int) -> None:
        self._brood.reap(flags)
        if self._warden and self._warden[0] not in self._brood.pids:
            self._warden[1].close()
            self._warden = None


def _be_warden(jail: Jail, channel: wire.Socket) -> None:
    _block_signals()
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    if jail.root.ruleset:
        with step("enforce the Landlock rules"):
            jail.root.ruleset.enforce()
    brood, signals = _Brood(), process.child_signals()
    poll = select.poll()
    for fd in (channel.fileno(), signals):
        poll.register(fd, select.POLLIN)
    while True:
        for fd, _ in poll.poll():
            if fd == signals:
                os.read(signals, 4096)
                brood.reap()
            elif fds := wire.take_order(channel)[1]:
                _fork_supervisor(jail, channel, wire.adopt(fds[0]), brood)
            else:
                return


def _fork_supervisor(jail: Jail, own: wire.Socket, call: wire.Socket, brood: _Brood) -> None:
    def supervise() -> None:
        own.close()
        os.setsid()
        process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
        _block_signals()
        Supervisor(jail, call).run()

    try:
        if (pid := os.fork()) == 0:
            live_as(supervise, call)
        brood.pids.add(pid)
    except OSError as error:
        report_failure(call, error)
    call.close()


def _block_signals() -> None:
    """Only init is spared the signals that a terminal or a `kill -1` sends."""
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
