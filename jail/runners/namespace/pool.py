"""The jail runner: a launcher, and the spare jails that it has built ahead of time."""

from __future__ import annotations

import atexit
import os
import stat
import time

from jail import seccomp
from jail.forks import fork_lock
from jail.host.user import UNPRIVILEGED_ID
from jail.kernel.waiting import GRACE, is_readable
from jail.plan import memo, workspace
from jail.runners.enforcement import choose_enforcement
from jail.runners.failures import Replan, SetupFailure, expect, explain
from jail.runners.jailed_process import JailConnection
from jail.runners.launcher import Launcher
from jail.runners.namespace.spares import Spare, Spares

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from jail.launcher.spec import Mount
    from jail.launcher.wire import Socket
    from jail.plan.model import Plan
    from jail.runners.enforcement import Enforcement
    from jail.runners.jailed_process import JailedProcess
    from jail.runners.launcher import Warm, Worker

    Opened = TypeVar("Opened", bound=JailConnection)

_ATTEMPTS = 4
_PATIENCE = 5 * GRACE
_MAX_MOUNTS_FOR_A_WORKER = 32  # it may make them inside the program's limits
_REST = 0.008  # seconds between runs from which a spare has time to rehearse

_pools: list[Pool] = []
_stopped: list[Launcher] = []


class Pool:
    """Safe from many threads. In a forked child it starts afresh."""

    def __init__(
        self,
        warm: Warm | None = None,
        *,
        keep_spares: bool = True,
        launcher: Launcher | None = None,
    ) -> None:
        self._warm, self._keep_spares = warm, keep_spares
        self._has_workers = keep_spares  # for a single run, a worker would be one fork more
        self._launcher = launcher
        self._spares = Spares()
        self._enforcement: dict[tuple[object, ...], Enforcement] = {}
        self._unmappable: set[object] = set()  # what root cannot show as another user's
        self._last_end = self._rested = 0.0
        if launcher:
            _pools.append(self)

    def start(self) -> Launcher:
        with fork_lock:
            if self._launcher is None:
                reap(0)
                self._launcher = Launcher(self._warm)
                _pools.append(self)
            return self._launcher

    def open(
        self,
        plan: Plan,
        make: Callable[[Socket, Enforcement], Opened],
        fill: Callable[[Opened], None] | None = None,
        *,
        kind: str = "plain",
        deny_setid: bool = False,
    ) -> Opened:
        """A jail with all of the plan mounted. `fill` may write its workspace before the masks."""
        failure = SetupFailure()
        if (
            kind == "plain"
            and self._has_workers
            and len(plan.run_mounts) > _MAX_MOUNTS_FOR_A_WORKER
        ):
            kind = "served"
        for _ in range(_ATTEMPTS):
            running = self._launcher
            launcher, spare, was_waiting = self._take(plan, kind, deny_setid, fill is None)
            try:
                if was_waiting and spare.worker and not spare.jailed:
                    _await_worker(spare)
                return _complete(spare, plan, make, fill)
            except SetupFailure as error:
                failure = error
            if failure.cause == "idmap":
                self._note_unmappable(plan, failure.what)
            elif failure.cause == "worker":
                self._has_workers = False
            elif was_waiting:  # the fault may be one of the past
                self._drop_spares()
            elif launcher is running and failure.cause in ("gone", "stale", "cgroup", "overlay"):
                self.stop(launcher)
            else:
                break
        raise self._give_up(plan, launcher, failure)

    def prepare(self, plan: Plan, kind: str) -> None:
        """Have a jail built for the run that is about to be asked for."""
        with fork_lock:
            self._spares.keep(self._take(plan, kind, False, plan.preparable)[1])

    def anticipate(self, folder: str) -> None:
        """A run is about to be planned in this workspace."""
        with fork_lock:
            try:
                self._spares.anticipate(folder)
            except (OSError, ValueError):
                pass  # the plan will meet the same fault, and say what it is

    def order_ahead(self, plan: Plan, jailed: JailedProcess, *, unfilled: bool) -> None:
        """While a run goes on, tell its worker what to build next. It starts when the run ends."""
        with fork_lock:
            worker, ordered = jailed.worker, self._spares.ordered
            if worker and worker.has_room() and worker not in ordered and self._launcher:
                run_mounts = self._spares.late_after(plan, unfilled=unfilled)
                try:
                    ordered[worker] = self._request(
                        self._launcher, plan, jailed.enforcement, run_mounts, worker
                    )
                except OSError:
                    pass  # the next call builds its own jail, and reports what is wrong
                self._spares.greet_next(run_mounts)

    def release(self, jailed: JailedProcess) -> None:
        """It has been closed, so its worker is free, unless something holds up the jail's end."""
        with fork_lock:
            worker, jailed.worker = jailed.worker, None
            spare = self._spares.ordered.pop(worker, None) if worker else None
            if spare and jailed.has_reported:
                self._spares.keep(spare)
            elif spare:
                spare.close()
            elif worker:
                worker.dismiss()

    def refill(self, plan: Plan, enforcement: Enforcement, *, unfilled: bool) -> None:
        """Call it when a run has ended: earlier, the building would compete with the run."""
        with fork_lock:
            run_mounts = self._spares.late_after(plan, unfilled=unfilled)
            self._spares.last, self._last_end = plan, time.monotonic()
            if not self._keep_spares or self._launcher is None:
                return
            try:
                for _ in range(self._spares.missing(plan, enforcement, run_mounts)):
                    self._spares.keep(self._request(self._launcher, plan, enforcement, run_mounts))
            except OSError:
                pass  # as in `order_ahead`

    def stop(self, only: Launcher | None = None) -> None:
        """Let the launcher go. The next run starts a new one."""
        with fork_lock:
            if self._launcher is not None and only in (None, self._launcher):
                self._drop_spares()
                self._enforcement.clear()
                self._has_workers = self._keep_spares
                self._launcher.stop()
                _stopped.append(self._launcher)
                _pools.remove(self)
                self._launcher = None

    def _take(
        self, plan: Plan, kind: str, deny_setid: bool, unfilled: bool
    ) -> tuple[Launcher, Spare, bool]:
        with fork_lock:
            if self._launcher is not None and not self._launcher.can_serve(plan):
                self.stop()
            launcher = self._launcher or self.start()
            self._rested = time.monotonic() - self._last_end if self._last_end else 0
            enforcement = self._terms_for(plan, launcher, kind, deny_setid or plan.writes_host)
            if spare := self._spares.take(plan, enforcement, unfilled=unfilled):
                return launcher, spare, True
            at_once = unfilled and kind != "lasting"
            return (
                launcher,
                self._request(launcher, plan, enforcement, plan.run_mounts if at_once else None),
                False,
            )

    def _request(
        self,
        launcher: Launcher,
        plan: Plan,
        enforcement: Enforcement,
        run_mounts: tuple[Mount, ...] | None,
        worker: Worker | None = None,
    ) -> Spare:
        channel, worker = launcher.request(
            plan.system,
            enforcement.setup,
            plan.toolchain_mounts + (run_mounts or ()),
            complete=run_mounts is not None,
            has_time=self._rested >= _REST,
            worker=worker,
            may_hire=self._has_workers and enforcement.suits_worker,
        )
        return Spare(channel, worker, enforcement, plan.system, plan.toolchain_mounts, run_mounts)

    def _terms_for(
        self, plan: Plan, launcher: Launcher, kind: str, deny_setid: bool
    ) -> Enforcement:
        policy, user = plan.policy, launcher.user
        stays_root = bool(self._unmappable) and any(
            map(self._needs_root, plan.toolchain_mounts + plan.run_mounts)
        )
        filtering = seccomp.load(
            policy.seccomp,
            deny_setid=deny_setid,
            watch=policy.audit == "full",
            probe=policy.changes == "apply",
        )
        key = policy, id(filtering), stays_root, kind
        if key not in self._enforcement:
            if len(self._enforcement) > 64:
                self._enforcement.clear()
            host_user = UNPRIVILEGED_ID if user.privileged and not stays_root else None
            self._enforcement[key] = choose_enforcement(
                policy, filtering, user, launcher.cgroups(), host_user, kind
            )
        return self._enforcement[key]

    def _needs_root(self, mount: Mount) -> bool:
        if not (mount.owner and mount.identity) or (
            mount.mode & stat.S_IROTH and not mount.writable
        ):
            return False
        return mount.identity in self._unmappable or mount.identity[0] in self._unmappable

    def _note_unmappable(self, plan: Plan, source: str) -> None:
        for mount in plan.mounts():
            if mount.source == source and mount.identity:
                # With mounts beneath it, the fault need not be its own filesystem's.
                alone = not plan.host_mounts.beneath(source)
                self._unmappable.add(mount.identity[0] if alone else mount.identity)

    def _drop_spares(self) -> None:
        with fork_lock:
            self._spares.drop()

    def _give_up(self, plan: Plan, launcher: Launcher, failure: SetupFailure) -> Exception:
        with fork_lock:
            if failure.cause == "gone" and launcher is self._launcher:
                failure = launcher.failure() or failure
            self.stop(launcher)  # whoever mends the host should not meet a stored failure
        if failure.cause == "overlay" and plan.policy.workspace_mode == "auto":
            workspace.refused_devices.add(os.stat(plan.workspace).st_dev)
        elif failure.cause != "stale":
            error = explain(failure)
            error.__cause__ = failure
            return error
        memo.forget()
        return Replan(explain(failure))

    def _disown(self) -> None:
        self._drop_spares()
        self._enforcement.clear()
        if self._launcher is not None:
            self._launcher.disown()
            self._launcher = None


def _await_worker(spare: Spare) -> None:
    """Something may hold up the end of its last jail, and then another worker has to do."""
    if not is_readable(spare.channel.fileno(), _PATIENCE):
        spare.close()
        raise SetupFailure()


def _complete(
    spare: Spare,
    plan: Plan,
    make: Callable[[Socket, Enforcement], Opened],
    fill: Callable[[Opened], None] | None,
) -> Opened:
    opened: Any = None
    try:
        if spare.jailed:  # only a plain jail has one, and is always made into a Cell
            spare.jailed.await_program()
        opened = spare.jailed or make(spare.channel, spare.enforcement)
        opened.worker = spare.worker
        if fill:
            fill(opened)
        if spare.run_mounts is None:
            spare = spare.mounting(plan.run_mounts)
        if spare.is_mounting:
            expect(spare.channel, "mounted")
        return opened  # type: ignore[no-any-return]
    except BaseException:
        if opened:
            opened.close()
        spare.close()
        raise


def _after_fork() -> None:
    while _pools:
        _pools.pop()._disown()
    while _stopped:
        _stopped.pop().disown()


def shut_down() -> None:
    """Wait for the launchers, so that no cgroup outlives a caller that ends in good order."""
    while _pools:
        _pools[-1].stop()
    reap(GRACE)


def reap(seconds: float) -> None:
    with fork_lock:
        _stopped[:] = [launcher for launcher in _stopped if not launcher.reap(seconds)]


shared = Pool()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(shut_down)
