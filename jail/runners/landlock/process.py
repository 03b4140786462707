"""The caller's end of one run under the landlock runner."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from jail import errors, text
from jail.forks import fork_lock
from jail.host.cgroups import Places
from jail.host.stat_cache import within
from jail.host.user import User
from jail.kernel import landlock
from jail.kernel.waiting import GRACE, is_readable
from jail.launcher import wire
from jail.launcher.spec import Job, Mount, pack_mounts
from jail.plan import memo
from jail.plan.model import Plan
from jail.receipt import Event
from jail.runners.copied_masks import protect_masks
from jail.runners.enforcement import Enforcement, choose_enforcement
from jail.runners.failures import Replan, SetupFailure, explain
from jail.runners.jailed_process import JailConnection, JailedProcess
from jail.runners.landlock import calls, grants
from jail.runners.landlock.staging import Staging
from jail.runners.launcher import Launcher
from jail.seccomp import Filter


class Keeper(Launcher):
    """A launcher for one run. When it has ended, so has all that the run started."""

    def supervise(
        self, enforcement: Enforcement, version: int, served: dict[int, str], work: str
    ) -> wire.Socket:
        layer = os.open(work, os.O_RDONLY | os.O_DIRECTORY)
        try:
            near, far = wire.pair()
            wire.ask_for_senders(near)
            self._order(
                "cell", enforcement.setup._values(), version, served, fds=(far.fileno(), layer)
            )
            far.close()
        finally:
            os.close(layer)
        return near

    def end_run(self) -> None:
        self._order("end")  # closing the socket would not do, if a forked child shares it
        is_readable(self._pidfd, GRACE * 5)


class LandlockProcess(JailedProcess):
    runner = "landlock"
    _keeper: Keeper | None = None

    def __init__(
        self,
        channel: wire.Socket,
        enforcement: Enforcement,
        plan: Plan,
        keeper: Keeper,
        staging: Staging,
    ) -> None:
        super().__init__(channel, enforcement)
        self._plan, self._keeper, self._staging = plan, keeper, staging
        self._owner = os.getpid()
        self._disk_was_full = False
        self.private = staging.path + "/"

    def check_room(self, files: int, size: int) -> None:
        disk = self.enforcement.setup.disk
        if disk and size >= disk:
            raise errors.PolicyError(
                f"cannot copy the workspace {text.printable(self._plan.workspace)}: it is larger"
                f" than `disk` ({text.size(disk)}); raise --disk, --hide what is not needed, or use"
                " --workspace-mode read-only or empty"
            )

    def start(self, job: Job, fds: Sequence[int], timeout: float | None) -> None:
        """Point the job at the private folders, which cannot be at their usual paths."""
        plan, staging, env = self._plan, self._staging, dict(job.env)
        cwd = job.cwd
        if plan.workspace_mode in ("copy", "empty"):
            cwd = staging.work + cwd[len(plan.workspace) :]
            env |= {b"PWD": os.fsencode(cwd)} if b"PWD" in env else {}
        for name, place in (("HOME", staging.home), ("TMPDIR", staging.tmp)):
            if name not in plan.forced_env:
                env[name.encode()] = os.fsencode(place)
        # In a jail /etc/gitconfig is absent. Here it is unreadable, which git takes as fatal.
        env.setdefault(b"GIT_CONFIG_NOSYSTEM", b"1")
        super().start(job._replace(cwd=cwd, env=env), fds, timeout)

    def is_disk_full(self, emit: Callable[[Event], None], deleted: int = 0) -> bool:
        limit = self.enforcement.setup.disk
        if limit and not self._disk_was_full:
            if self._staging.holds(limit - deleted):
                self._disk_was_full = True
                emit(Event(time.time(), "limit", "disk", False))
        return self._disk_was_full

    def tick(self, emit: Callable[[Event], None]) -> None:
        if self._watchdog is None and self.enforcement.watched:
            from jail.runners.landlock.watch import LandlockWatchdog

            self._watchdog = LandlockWatchdog(self)
        super().tick(emit)

    def receive(self, emit: Callable[[Event], None], stopped: Callable[[int], None]) -> None:
        super().receive(emit, stopped)
        if self.outcome:
            self.is_disk_full(emit)  # it may have filled up since the last look

    def signal_all(self, number: int) -> None:
        self.order("signal tree", int(number))

    def kill_root(self) -> None:
        with self._lock:
            if self._keeper:
                self._keeper.end_run()

    def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        try:
            if keeper and self._owner == os.getpid():
                _clear(keeper, self._staging)
            elif keeper:
                keeper.disown()
                self._staging.disown()
        finally:
            super().close()


def open_process(plan: Plan, fill: Callable[[JailConnection], None] | None) -> JailedProcess:
    """`fill` copies the workspace into the cell's layer."""
    policy, version = plan.policy, landlock.abi()
    filtering, served = calls.load(
        policy.seccomp,
        host_network=policy.network == "host",
        scoped=version >= landlock.SCOPES_SINCE,
        watch=policy.audit == "full",
        probe=policy.changes == "apply",
    )
    staging, keeper, jailed = Staging(), None, None
    try:
        with fork_lock:
            keeper = Keeper(bare=True)
            enforcement = _enforcement(plan, filtering, keeper.user, keeper.cgroups())
            channel = keeper.supervise(enforcement, version, served, staging.work)
        jailed = LandlockProcess(channel, enforcement, plan, keeper, staging)
        if fill:
            fill(jailed)
            protect_masks(plan, jailed.layer)
        _generate_in_home(plan, staging.home)
        private = [Mount("private", place, place, writable=True) for place in staging.places]
        jailed.ask("mounted", "mount", pack_mounts((*grants.rules(plan), *private)))
        return jailed
    except BaseException as error:
        if isinstance(error, SetupFailure) and error.cause == "gone" and keeper:
            error = keeper.failure() or error
        jailed.close() if jailed else _clear(keeper, staging)
        if not isinstance(error, SetupFailure):
            raise
        if error.cause != "stale":
            raise explain(error) from None
        memo.forget()
        raise Replan(explain(error)) from None


def _generate_in_home(plan: Plan, home: str) -> None:
    """Such as the list that keeps git from committing a mask."""
    for mount in plan.run_mounts:
        if mount.kind == "file" and not mount.source and within(mount.target, plan.home):
            path = home + mount.target[len(plan.home) :]
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "xb") as file:
                file.write(mount.data)


def _clear(keeper: Keeper | None, staging: Staging) -> None:
    if keeper:
        keeper.end_run()
        if not keeper.reap():
            keeper.disown()
    staging.remove()


def _enforcement(plan: Plan, filtering: Filter, user: User, places: Places) -> Enforcement:
    """As in a jail, but for the limits that there depend on a tmpfs or a user namespace."""
    policy = plan.policy
    by_watchdog = {"disk"} if policy.disk else set()
    if policy.processes and "processes" not in places:
        by_watchdog.add("processes")
        policy = policy.replace(processes=None)
    enforcement = choose_enforcement(policy, filtering, user, places, None, "plain")
    enforced = enforcement.enforced | dict.fromkeys(by_watchdog, "watchdog")
    if "processes" in by_watchdog and not user.exempt:
        enforced["processes"] = "rlimit"  # the supervisor sets it
    rlimits = dict(enforcement.rlimits)
    if policy.disk and not plan.writes_host:  # it would bind the host's files too
        rlimits["fsize"] = min(policy.disk, rlimits.get("fsize") or policy.disk)
    return enforcement._replace(
        setup=enforcement.setup._replace(processes=plan.policy.processes),
        enforced=enforced,
        watched=enforcement.watched | by_watchdog,
        rlimits=rlimits,
    )
