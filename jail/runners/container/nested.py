"""runsc, crun and runc, each run as the program of one of our jails: see `container.driver`."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from jail import errors, seccomp
from jail.host.stat_cache import within
from jail.kernel import handles
from jail.kernel.waiting import is_readable
from jail.launcher import wire
from jail.launcher.container.spec import Confinement, Launch
from jail.plan import grants
from jail.policy import needs_gateway
from jail.receipt import Event
from jail.runners.container import bundle, inside
from jail.runners.failures import SetupFailure, expect
from jail.runners.jailed_process import JailConnection, JailedProcess
from jail.runners.namespace import pool

if TYPE_CHECKING:
    from jail.launcher.spec import Job, Mount
    from jail.plan.model import Plan
    from jail.runners.container.watchdog import RuntimeWatchdog
    from jail.runners.enforcement import Enforcement
    from jail.runners.namespace.sandbox import SandboxConnection

RUNTIMES = ("runsc", "crun", "runc")
# gVisor holds the program to its process limit, and needs host threads of its own to do so.
_GVISOR_THREADS = 256
_GVISOR_THREADS_PER_PROCESS = 16
_MAX_PIDS = 1 << 22
_MAX_WORD = 32 * os.sysconf("SC_PAGESIZE")  # for one argument or variable, with its null byte
_MIN_PATIENCE = 20.0  # seconds to start in, even for a run with a shorter timeout


def objection(runtime: str, plan: Plan, in_sandbox: bool) -> str | None:
    """Why this runtime cannot enforce the plan, if it cannot."""
    policy = plan.policy
    if runtime == "runsc" and policy.audit == "full":
        return 'gVisor cannot report the calls that audit = "full" records'
    if not in_sandbox:
        return None
    if runtime == "runsc" and (policy.processes or _GVISOR_THREADS) < _GVISOR_THREADS:
        return f"in a sandbox, gVisor's threads need --processes {_GVISOR_THREADS} or more"
    pythons = inside.python(), os.path.realpath(sys.base_prefix)
    if any(within(path, folder) for path in pythons for folder in plan.writable()):
        return "an earlier call could have altered the Python that runs the container's init"
    return None


def open_process(
    runtime: str,
    binary: str,
    plan: Plan,
    fill: Callable[[JailConnection], None] | None,
    deny_setid: bool,
) -> JailedProcess:
    policy = plan.policy
    if runtime != "runsc":
        policy = inside.hardened(policy)
    elif policy.processes:
        threads = _GVISOR_THREADS + policy.processes * _GVISOR_THREADS_PER_PROCESS
        policy = policy.replace(processes=min(threads, _MAX_PIDS))
    try:
        around = plan._replace(policy=policy)
        jailed = pool.shared.open(
            around, NestedProcess, fill, kind="runtime", deny_setid=deny_setid
        )
    except errors.UnavailableError as error:
        raise inside.CannotStart(str(error)) from None
    return jailed.boot(runtime, binary, plan, deny_setid or plan.writes_host)


def _overlays(plan: Plan) -> tuple[dict[str, tuple[int, int] | None], list[str]]:
    """The read-only binds that may hold a live socket, and the mounts that cannot or are meant to.

    See launcher/container/overlays.py.
    """
    table = plan.host_mounts
    mounts: dict[str, Mount] = {}
    for mount in reversed(plan.mounts()):  # without those that a later one covers
        if mount.kind != "link" and not grants.enclosing(mounts, f"{mount.target}/"):
            mounts[mount.target] = mount

    def may_hold_socket(path: str) -> bool:
        holder = table.holding(path)
        if holder and holder.filesystem == "sysfs":
            return False  # nor can what is mounted in it
        is_safe = holder and holder.filesystem in grants.SAFE_TO_BIND
        return not is_safe or bool(table.beneath(path))

    binds = [m for m in mounts.values() if m.kind == "system" and may_hold_socket(m.source)]
    safe = [point for point in table.by_point if not may_hold_socket(point)]
    return {mount.target: mount.identity for mount in binds}, [*mounts, *safe]


def process_in(runtime: str, binary: str, jail: SandboxConnection, plan: Plan) -> JailedProcess:
    # Descriptors of host files may be passed to any call.
    return jail.jailed(NestedProcess, runtime=True).boot(runtime, binary, plan, True)


class NestedProcess(JailedProcess):
    """Hears from the jail's supervisor as any cell does, and from the container's init too."""

    runner = "container"

    def __init__(self, channel: wire.Socket, enforcement: Enforcement) -> None:
        self._held = ExitStack()
        super().__init__(channel, enforcement)
        self._both = self._held.enter_context(select.epoll())
        self._both.register(channel.fileno(), select.EPOLLIN)
        self._ending: tuple[int, float, int] | None = None  # status, CPU time, largest process
        self._hears_init = False
        self._slave = -1
        self._discounting: RuntimeWatchdog | None = None

    def boot(self, runtime: str, binary: str, plan: Plan, deny_setid: bool) -> NestedProcess:
        """Start the container, up to where it waits for its job."""
        self.runtime = runtime
        try:
            launch = self._launch(runtime, binary, plan, deny_setid)
            # gVisor takes a terminal only as it starts, so there is one ready in any case.
            self._console = [self._hold(fd) for fd in super().open_terminal(False)]
            log = self._hold(handles.memfd_create("pyjail-runtime"))
            wire.order(self._program, "boot", launch._values(), fds=[log, self._console[1]])
            init = self._await_init(log, plan.policy.timeout or inside.PATIENCE)
            self._read_console()  # the runtime's warnings are not the program's output
            self._program.close()
            self._program = init
            if self.enforcement.watched and not self.enforcement.setup.lasting:
                from jail.runners.container.watchdog import RuntimeWatchdog

                self._watchdog = self._discounting = RuntimeWatchdog(self)
        except BaseException:
            self.close()
            raise
        return self

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def _launch(self, runtime: str, binary: str, plan: Plan, deny_setid: bool) -> Launch:
        policy, enforcement, gvisor = plan.policy, self.enforcement, runtime == "runsc"
        profile = (policy if gvisor else inside.hardened(policy)).seccomp
        filtering = seccomp.load(
            profile,
            deny_setid=deny_setid,
            watch=policy.audit == "full",
            probe=policy.changes == "apply" and not gvisor,
        )
        counted = policy.processes if gvisor or "processes" in enforcement.watched else None
        if counted and gvisor:  # which counts the container's init as well
            most = min(counted, policy.rlimits.get("nproc") or counted) + 1
            enforcement = enforcement._replace(
                rlimits=enforcement.rlimits | {"nproc": most},
                enforced=enforcement.enforced | {"processes": "runtime"},
            )
        self.enforcement = enforcement._replace(watched=enforcement.watched - {"processes"})
        confinement = Confinement(
            user=enforcement.setup.user,
            seccomp=dict(vars(inside.unattended(filtering) if gvisor else filtering)),
            underneath=b"" if gvisor else inside.underneath(policy),
            processes=counted,
        )
        overlaid, as_they_are = _overlays(plan)
        return Launch(
            binary=binary,
            argv=bundle.argv(runtime, jails_network=_needs_jails_network(plan, enforcement)),
            config=bundle.config(runtime, plan),
            files=inside.code(),
            own_kernel=gvisor,
            overlaid=overlaid,
            as_they_are=as_they_are,
            host_filter=inside.no_setid() if gvisor and deny_setid else b"",
            confinement=confinement._values(),
        )

    def _await_init(self, log: int, timeout: float) -> wire.Socket:
        patience = min(max(timeout, _MIN_PATIENCE), inside.PATIENCE)
        if not is_readable(self._program.fileno(), patience):
            raise inside.CannotStart(f"it did not start within {patience:g} s")
        try:
            return wire.adopt(expect(self._program, "started").fds[0])
        except SetupFailure as failure:
            raise inside.failed(failure, os.pread(log, 1 << 16, 0) + self._read_console()) from None

    def _read_console(self) -> bytes:
        master = self._console[0]
        return os.read(master, 1 << 16) if is_readable(master) else b""

    def fileno(self) -> int:
        return self._both.fileno()

    def open_terminal(self, controlling: bool) -> list[int]:
        master, self._slave = map(os.dup, self._console)
        return [master, self._slave]

    def start(self, job: Job, fds: Sequence[int], timeout: float | None) -> None:
        self._tell("terminal", [n for n, fd in zip(job.fds, fds, strict=True) if fd == self._slave])
        with ExitStack() as stack:
            if self.runtime == "runsc":
                _check_lengths(job)
                fds = [_for_gvisor(fd, stack) for fd in fds]
            super().start(job, fds, timeout)

    def await_exec(self) -> None:
        try:
            expect(self._program, "running")
        except SetupFailure as failure:
            if failure.cause != "gone":  # or it has met a limit already, as the supervisor will say
                raise
        self._both.register(self._program.fileno(), select.EPOLLIN)
        self._hears_init = True

    def receive(self, emit: Callable[[Event], None], stopped: Callable[[int], None]) -> None:
        if not (self._hears_init and is_readable(self._program.fileno())):
            super().receive(emit, lambda number: None)
            return
        report = wire.take_report(self._program)
        for fd in report.fds:
            os.close(fd)
        try:
            match report:
                case "exit", status, cpu_time, largest if abs(int(status)) < 256:
                    self._ending = int(status), _finite(cpu_time), int(largest)
                case "stopped", number:
                    stopped(int(number))
                    return
                case ("foreground",):
                    self._hand_over_due = 0.0
                    return
                case ("full",):
                    emit(Event(time.time(), "limit", "processes", False))
                    return
        except ValueError:
            pass  # a program that has broken into init gets no more of a hearing
        self._both.unregister(self._program.fileno())
        self._hears_init = False

    def _conclude(self, status: int, reason: str, cpu: float, peak: int, largest: int) -> None:
        """`status` is the driver's. Without word from init, the runtime itself has failed."""
        if self._ending:
            status, cpu, largest = self._ending
        else:
            reason, largest = reason or ("" if status == -signal.SIGKILL else "error"), 0
        super()._conclude(status, reason, cpu, peak, largest)
        if self._discounting and self.outcome:
            known = cpu if self._ending else 0
            self.outcome = self._discounting.discount(self.outcome, known, largest)

    def _tell(self, *message: object) -> None:
        with self._lock:
            try:
                wire.order(self._program, *message)
            except OSError:
                pass  # the container has gone, and the supervisor says so

    def signal(self, number: int) -> None:
        # As a jail's pidfd does. In the container, the same error would be the end of init.
        if self._fds and not 0 <= number < signal.NSIG:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._tell("signal", int(number))

    def signal_group(self, number: int) -> None:
        self._tell("signal group", int(number))

    def _ask_for_foreground(self) -> None:
        self._tell("foreground")

    def close(self) -> None:
        with self._lock:
            super().close()
            self._held.close()


def _finite(text: str) -> float:
    return min(max(0.0, float(text)), 1e12)


def _needs_jails_network(plan: Plan, enforcement: Enforcement) -> bool:
    return enforcement.setup.lasting or enforcement.setup.host_network or needs_gateway(plan.policy)


def _check_lengths(job: Job) -> None:
    """gVisor would blame the program's name."""
    if max(map(len, [*job.argv, *map(b"=".join, job.env.items())])) >= _MAX_WORD:
        raise SetupFailure("run the program", str(errno.E2BIG), "exec")


def _for_gvisor(fd: int, stack: ExitStack) -> int:
    """gVisor makes a pipe non-blocking, which would trouble whoever else shares its descriptor."""
    path = f"/proc/self/fd/{fd}"
    if not os.readlink(path).startswith("pipe:"):
        return fd
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        own = os.open(path, flags & os.O_ACCMODE | os.O_NONBLOCK)
        stack.callback(os.close, own)
        # It also takes the pipe for a stranger's, so that `> /dev/stdout` would be refused.
        bit = stat.S_IROTH if flags & os.O_ACCMODE == os.O_RDONLY else stat.S_IWOTH
        os.fchmod(own, stat.S_IMODE(os.fstat(own).st_mode) | bit)
    except OSError:
        return fd  # another user's
    fcntl.fcntl(own, fcntl.F_SETFL, flags)
    return own
