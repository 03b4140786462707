"""The launcher: one small thread that forks jails and workers, and removes their cgroups."""

from __future__ import annotations

import os
import select

from jail.kernel import process
from jail.launcher import boot, cgroup, init, program, wire
from jail.launcher.host_mounts import HostMounts
from jail.launcher.root import Template
from jail.launcher.sandbox.init import Lasting
from jail.launcher.spec import Setup, unpack_mounts
from jail.launcher.steps import StepError, live_as, report_failure, step
from jail.launcher.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher.worker import Worker

_Worker: type[Worker] | None = None


def import_worker() -> None:
    global _Worker
    try:
        from jail.launcher.worker import Worker as _Worker
    except (AttributeError, ValueError, MemoryError):  # see `kernel.lodger`
        pass


class Launcher:
    def __init__(self, channel: wire.Socket, rights: str) -> None:
        self._channel = channel
        self._outside = HostMounts(rights == "root", boot.CALLER_FD)
        self._template: Template | StepError | None = None
        self._prefix = f"{cgroup.prefix()}{os.getpid()}-"
        self._made = 0
        self._jails: dict[int, tuple[str, list[str]]] = {}  # an init or a worker: its cgroups
        self._in_use: list[tuple[str, list[str]]] = []  # by a jail that has outlived its worker
        self._swept: set[str] = set()

    def run(self) -> None:
        process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)  # to learn of such a jail's end
        signals = process.child_signals()
        poll = select.poll()
        for fd in (self._channel.fileno(), boot.CALLER_FD, signals):
            poll.register(fd, select.POLLIN)
        serving = True
        while serving:
            for fd, _ in poll.poll():
                if fd == signals:
                    os.read(signals, 4096)
                    self._reap(os.WNOHANG)
                else:
                    serving = serving and fd != boot.CALLER_FD and self._obey()
        self._channel.close()
        self._reap(0)  # each jail watches the caller for itself
        for parent in self._swept:
            cgroup.sweep(parent)

    def _obey(self) -> bool:
        order, fds = wire.take_order(self._channel)
        match order:
            case "jail", parents:
                self._fork_jail(parents, *map(wire.adopt, fds))
            case "template", mounts:
                self._build_template(mounts)
            case "map root", host_user:
                try:
                    self._outside.mapping((0, 0), host_user)  # once, and not in every jail
                except OSError:
                    pass  # a jail that needs it tries again, and says what is wrong
            case ("ping",):
                wire.report(self._channel, "pong")
        return bool(order[0] != "closed")

    def _build_template(self, mounts: list[tuple[object, ...]]) -> None:
        if isinstance(self._template, Template):
            os.close(self._template.namespace)
        try:
            self._template = Template(self._outside, unpack_mounts(mounts))
        except StepError as error:
            self._template = error
        finally:
            process.setns(self._outside.mounts)

    def _fork_jail(
        self, parents: list[str], channel: wire.Socket, control: wire.Socket | None = None
    ) -> None:
        """With `control`, fork a worker, which makes this jail and then more."""
        self._made += 1
        name = f"{self._prefix}{self._made}"
        try:
            template = self._template
            if not isinstance(template, Template):
                raise template or StepError("find the system's files", 0)
            if control:
                pid = self._fork_worker(template, channel, control, name)
            else:
                with step("create a PID namespace", "namespaces"):
                    pid = process.fork_into(process.CLONE_NEWPID)
                if pid == 0:
                    live_as(lambda: self._be_init(template, channel, name), channel)
            self._jails[pid] = name, parents
        except StepError as error:
            report_failure(channel, error)
        channel.close()
        if control:
            control.close()
        for parent in set(parents) - self._swept:
            self._swept.add(parent)
            cgroup.sweep(parent)

    def _fork_worker(
        self, template: Template, channel: wire.Socket, control: wire.Socket, name: str
    ) -> int:
        if _Worker is None and program.preloaded is None:
            import_worker()
        if (worker := _Worker) is None:
            raise StepError("start a worker", 0, "worker")
        with step("start a worker", "namespaces"):
            pid = process.fork_into(0)
        if pid == 0:
            self._channel.close()
            live_as(lambda: worker(control, self._outside, template, name).run(channel), channel)
        return pid

    def _be_init(self, template: Template, channel: wire.Socket, name: str) -> None:
        self._channel.close()
        order, _ = wire.take_order(channel)
        if order[0] == "closed":
            return
        _, setup, mounts, complete, has_time = order
        jail = init.build(self._outside, template, Setup(*setup), name)
        jail.has_time = has_time or jail.setup.lasting
        if jail.setup.lasting:
            jail.mount(mounts, complete=complete)
            Lasting(jail, channel).run()
        else:
            Supervisor(jail, channel, lambda: jail.mount(mounts, complete=complete)).run()

    def _reap(self, flags: int) -> None:
        while flags & os.WNOHANG or self._jails or self._in_use:
            try:
                pid, _ = os.waitpid(-1, flags)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid in self._jails:
                self._in_use.append(self._jails.pop(pid))
            self._in_use = [held for held in self._in_use if not cgroup.remove_unless_held(*held)]
