"""A sandbox's venue: one lasting jail, and the store that makes its files outlast it."""

from __future__ import annotations

import subprocess
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from jail import errors
from jail.api import keeping
from jail.api.call import Call
from jail.api.venue import Stay, Venue, copy_workspace
from jail.plan.model import Plan
from jail.plan.view import PlanView
from jail.policy import Policy
from jail.receipt import Event
from jail.runners import choice
from jail.runners.cell import WATCHDOG_INTERVAL, Cell, Line
from jail.runners.failures import Replan, SetupFailure, explain
from jail.runners.lasting import LastingJail
from jail.workspace.changes import Changes
from jail.workspace.store import Store

if TYPE_CHECKING:
    from jail.gateway.session import Session

SAVE_AFTER = 5.0  # seconds between a call and the saving of a named sandbox's files
_MAX_HELD_EVENTS = 1000
_GIT_CONFIG = "/run/pyjail/gitconfig"
Emit = Callable[[Event], None]


class _Call(Stay):
    def __init__(self, plan: Plan, cell: Cell, home: Residence, emit: Emit) -> None:
        super().__init__(plan, cell)
        self._home, self.emit = home, emit

    def traffic(self) -> tuple[int, int, float]:
        return self._home.new_traffic()

    def close(self) -> None:
        self._home.leave(self)
        super().close()

    def refill(self) -> None:
        self._home.jail.refill()


class Residence(Venue):
    """`lock` is held by whatever must not overlap the start of a call."""

    jail: LastingJail

    def __init__(self, store: Store, policy: Policy) -> None:
        super().__init__(policy)
        self.store, self.sandbox = store, store.name
        self.lock = threading.RLock()
        self.session: Session | None = None
        self.closed = threading.Event()
        self._calls: list[_Call] = []
        self._held: list[Event] = []  # what happened between calls goes to the next
        self._counted = (0, 0, 0.0)
        self._unsaved_since: float | None = None
        self.extras = self.extras._replace(
            env=(("GIT_CONFIG_SYSTEM", _GIT_CONFIG),),
            files=((_GIT_CONFIG, _git_identity(), 0o444),),
            resumed=store.has_files,
        )

    @property
    def holds_files(self) -> bool:
        return self._plan.workspace_mode in ("copy", "empty")

    @property
    def owner(self) -> tuple[int, int] | None:
        user = self.jail.terms.setup.host_user
        return (user, user) if user else None

    def open(self, progress: Callable[[int, int], None] | None = None) -> None:
        self._plan = plan = super().plan(None)

        def fill(jail: Line) -> None:
            user = jail.terms.setup.host_user
            self.store.set_masked(plan.masked)
            if self.store.has_files:
                self.store.restore(jail.layer, None, (user, user) if user else None)
                return
            if plan.workspace_mode == "copy":
                copy_workspace(plan, jail, progress)
            self.store.save(jail.layer)

        try:
            self.jail = self.pool.open(
                plan, LastingJail, fill if self.holds_files else None, kind="lasting"
            )
        except Replan as again:
            raise again.error from None
        self._view = PlanView(plan, self.jail.disk)
        self.snapshot = self.store.last_snapshot
        if self.gateway:
            self.session, self._counted = (
                self.gateway.attach(self.jail.make_socket, self.emit),
                (0, 0, 0.0),
            )
        self.jail.refill()
        threading.Thread(
            target=self._keep, args=[self.jail], name="pyjail-sandbox", daemon=True
        ).start()

    def check_open(self) -> None:
        """A jail that was killed is built again around the files that it left."""
        if self.closed.is_set():
            raise errors.JailError("this Sandbox is closed; open it again, or make a new one")
        if not self.jail.is_alive():
            with self.lock:
                if not self.jail.is_alive():
                    self.shut()
                    self.extras = self.extras._replace(resumed=self.store.has_files)
                    self.open()

    def save(self) -> None:
        with self.lock:
            self._unsaved_since = None
            if self.holds_files and self.jail.is_open():
                self.store.save(self.jail.layer)

    def shut(self, *, save: bool = True) -> None:
        """End the jail. Its files are saved after the last process that could write has gone."""
        try:
            if self.session:
                self.session.close()
            self.jail.kill_root()
            if save:
                self.save()
        finally:
            self.jail.close()

    def plan(self, cwd: str | None) -> Plan:
        self.check_open()
        plan = self._plan
        cwd = cwd or plan.workspace
        return plan if cwd == plan.cwd else plan._replace(cwd=cwd, env=plan.env | {"PWD": cwd})

    def view(self, plan: Plan) -> PlanView:
        return self._view

    def enter(self, call: Call, plan: Plan, runner: str, deny_setid: bool, emit: Emit) -> Stay:
        if deny_setid and not plan.writes_host:
            raise ValueError(
                "a Sandbox takes no regular file in pass_fds; use write_file, or a pipe"
            )
        self._approve = call.approve or self._approve
        with self.lock:
            try:
                stay = _Call(plan, choice.cell_in(self.jail, plan, runner), self, emit)
            except SetupFailure as failure:
                raise explain(failure) from None
            self._calls = [*self._calls, stay]
            held, self._held = self._held, []
        for event in held:
            emit(event)
        return stay

    def leave(self, call: _Call) -> None:
        with self.lock:
            self._calls = [other for other in self._calls if other is not call]
            self._unsaved_since = self._unsaved_since or time.monotonic()

    def changes_to_apply(self, changes: Changes) -> Changes:
        return self.store.changes(self.jail.layer) if self.holds_files else changes

    def emit(self, event: Event) -> None:
        """Calls share one network, so each that is under way hears of all its traffic."""
        calls = self._calls
        for call in calls:
            call.emit(event)
        if not calls and len(self._held) < _MAX_HELD_EVENTS:
            self._held.append(event)

    def new_traffic(self) -> tuple[int, int, float]:
        if self.session is None:
            return 0, 0, 0.0
        with self.lock:
            (requests, upload, spend), self._counted = self._counted, self.session.usage()
            now = self._counted
        return now[0] - requests, now[1] - upload, round(now[2] - spend, 12)

    def _keep(self, jail: LastingJail) -> None:
        """The sandbox's own thread: limits that no cgroup holds, and saves against a crash."""
        watchdog = None
        while not self.closed.wait(WATCHDOG_INTERVAL * 2 if jail.terms.watched else SAVE_AFTER / 5):
            with self.lock:
                if not jail.is_alive():
                    return
                if jail.terms.watched:
                    from jail.runners.watchdog import Watchdog

                    watchdog = watchdog or Watchdog(jail)
                    if exceeded := watchdog.look(self.emit):
                        self.end_processes(exceeded)
                since = self._unsaved_since
                if self.sandbox and since and time.monotonic() > since + SAVE_AFTER:
                    try:
                        self.save()
                    except errors.JailError as error:
                        keeping.warn_once(self.sandbox, str(error), None)

    def end_processes(self, reason: str) -> None:
        for call in self._calls:
            call.cell.kill(reason)
        self.jail.clear()


def _git_identity() -> bytes:
    """The caller's name and email, so that `git commit` works, and none of their other settings."""
    command = [
        "git",
        "config",
        "--global",
        "--includes",
        "-z",
        "--get-regexp",
        r"^user\.(name|email)$",
    ]
    try:
        found = subprocess.run(
            command, capture_output=True, cwd="/", stdin=subprocess.DEVNULL, timeout=5
        )
    except (OSError, subprocess.SubprocessError):
        return b""
    lines = [b"[user]"]
    for entry in filter(None, found.stdout.split(b"\0")):
        key, _, value = entry.partition(b"\n")
        value = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b" ")
        lines.append(b'%s = "%s"' % (key.removeprefix(b"user."), value))
    return b"\n".join(lines) + b"\n"
