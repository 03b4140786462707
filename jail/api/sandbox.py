"""`Sandbox`: one jail for many calls, with snapshots."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from jail import errors
from jail.api.arguments import Path
from jail.api.calls import run_in
from jail.api.popen import popen_in
from jail.host.platform import fill_closed_streams
from jail.lifecycle import recording
from jail.lifecycle.run_context import checked
from jail.paths import within
from jail.plan.memo import current_folder
from jail.policy import Policy, given, stored
from jail.receipt import Event
from jail.sandbox import sandbox_policy, transfer
from jail.sandbox.context import SandboxContext
from jail.workspace.changes import Changes
from jail.workspace.storage import catalog
from jail.workspace.storage.snapshots import DROPPED
from jail.workspace.store import Snapshot, Store

if TYPE_CHECKING:
    from jail.api.signatures import PopenFunction, RunFunction

Progress = Callable[[int, int], None]


class Sandbox:
    """Calls share files, /tmp, HOME, loopback and processes. Safe from many threads.

    With a `name` its files, policy and snapshots last; naming one that exists resumes it.
    """

    def __init__(self, name: str | None = None, policy: Policy | None = None) -> None:
        self._begin(name, policy)

    def _begin(
        self,
        name: str | None,
        policy: Policy | None,
        single: Progress | None = None,
        *,
        cwd: str | None = None,
        temporary: bool = False,
    ) -> None:
        """`single` is given by the command line, which makes one call and shows progress."""
        fill_closed_streams()
        policy = policy and checked(policy)
        if name is not None and catalog.exists(name):
            with contextlib.ExitStack() as on_error:
                store = on_error.enter_context(Store.open(name))
                sandbox_policy.check_folder(name, store.workspace, checked(policy).workspace)
                self._move_in(store, policy, single)
                on_error.pop_all()
            return
        implied = checked(policy).workspace is None
        policy = policy_with_flags(None, policy, cwd)
        lasting = stored(sandbox_policy.without_host_writes(policy))
        store = Store.create(
            name, str(policy.workspace), lasting, temporary=temporary, implied_workspace=implied
        )
        try:
            self._move_in(store, policy, single)
        except BaseException:
            if name is not None:
                with contextlib.suppress(errors.JailError):
                    catalog.remove(name)  # nothing has run in it
            raise

    @classmethod
    def open(cls, name: str) -> Self:
        """Resume a named sandbox, from any folder, with its stored policy."""
        fill_closed_streams()
        return cls.__new__(cls)._move_in(Store.open(name), None)

    def _move_in(self, store: Store, policy: Policy | None, single: Progress | None = None) -> Self:
        with contextlib.ExitStack() as on_error:
            on_error.callback(store.close)
            self._policy = sandbox_policy.resumed(store, policy)
            if policy is None:
                sandbox_policy.warn_of_ignored(store, self._policy, None)
            self._home = home = SandboxContext(store, self._policy, single=single is not None)
            on_error.callback(home.close, save=False)
            home.open(single)
            store.set_policy(sandbox_policy.to_store(store, self._policy))
            on_error.pop_all()
        self._close = weakref.finalize(self, home.close)
        self._close.atexit = False  # the residence sees to that, at the right moment
        return self

    @property
    def name(self) -> str | None:
        return self._home.sandbox

    @property
    def ports(self) -> dict[int, int]:
        """For each published port of the jail, the port on the host's loopback."""
        return dict(self._home.session.ports) if self._home.session else {}

    if TYPE_CHECKING:
        run: RunFunction
        Popen: PopenFunction
    else:

        def run(self, args, **options):
            """Like `jail.run`. A relative `cwd` starts from the workspace."""
            return run_in(self._home, args, self._options(options))

        def Popen(self, args, **options):
            """Like `jail.Popen`. A relative `cwd` starts from the workspace."""
            process = popen_in(self._home, args, self._options(options))
            vars(process)["_sandbox"] = self  # which must not be collected under it
            return process

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.pop("policy", None):
            raise TypeError("a Sandbox has one policy for all its calls; give it to Sandbox()")
        if options.get("cwd") is not None:
            options["cwd"] = os.path.join(
                self._home.plan(None).workspace, os.fsdecode(options["cwd"])
            )
        return options

    def read_file(self, path: Path) -> bytes:
        """A file as the jail sees it. A relative path starts from the workspace."""
        return transfer.read(self._home, os.fsdecode(path))

    def write_file(self, path: Path, data: str | bytes) -> None:
        """Write a file as a jailed program would, making its folders. Text is written as UTF-8."""
        content = data.encode() if isinstance(data, str) else data
        transfer.write(self._home, os.fsdecode(path), content)

    @contextlib.contextmanager
    def _files(self) -> Iterator[int]:
        """The folder that holds the sandbox's files. No call starts while it is in use."""
        self._home.check_open()  # before the lock, which a forked child may find held for good
        if not self._home.holds_files:
            raise errors.PolicyError(
                f"a {self._policy.workspace_mode} workspace is the host's own, so it has no"
                " changes or snapshots; use workspace_mode copy"
            )
        with self._home.lock:
            self._home.check_open()
            yield self._home.jail.layer

    def changes(self, since: Snapshot | str | None = None) -> Changes:
        """What differs from what the host was last given, or from a snapshot."""
        with self._files() as files:
            changes = self._home.store.changes(files, since)
            self._home.is_reviewed = True
        return changes

    def snapshot(self, label: str | None = None) -> Snapshot:
        """Store the workspace's files. The result has `.id`, `.label` and `.time`."""
        with self._files() as files:
            made = self._home.store.snapshot(files, label)
            self._note(made.id, "take")
        return made

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return self._home.store.snapshots()

    def rollback(self, snapshot: Snapshot | str) -> Snapshot | None:
        """End the sandbox's processes, and restore a snapshot, given as itself, its id or label.

        Work that is not applied is first kept in a snapshot, which is returned.
        """
        home = self._home
        with self._files():
            # A wrong name must not cost the running processes. From here on the id is used, since
            # the snapshot that keeps the work may take over the label.
            snapshot = home.store.find_whole(snapshot)["id"]
            home.end_processes("signaled")
            home.check_open()  # a jail that was slow to empty has been killed
            left = home.store.keep_unapplied(home.jail.layer, snapshot)
            if left.dropped:
                recording.warn_once("rollbacks", DROPPED, None)
            try:
                home.restore(snapshot)
            except BaseException as error:
                # Cut short half-way, it is finished by the next call, whose receipt must say so.
                if not (home.store.is_whole or isinstance(error, errors.JailError)):
                    self._note(str(home.store.last_snapshot), "rollback")
                raise
            self._note(str(home.store.last_snapshot), "rollback")
        return left.kept

    def _note(self, snapshot: str, action: str) -> None:
        self._home.snapshot = snapshot
        self._home.emit(Event(time.time(), "snapshot", snapshot, True, 1, {"action": action}))

    def fork(self, name: str | None = None) -> Self:
        """A new, open sandbox with this one's files, snapshots and policy, and no processes."""
        with self._files() as files:
            store = self._home.store.fork(files, name)
        return type(self).__new__(type(self))._move_in(store, self._policy)

    def close(self) -> None:
        """End its processes. A named sandbox keeps its files; an unnamed one is deleted."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def policy_with_flags(store: Store | None, flags: Policy | None, cwd: str | None) -> Policy:
    """Flags change a stored policy key by key, so that a forgotten one lifts no limit."""
    if store is None:
        policy = checked(flags)
        return sandbox_policy.with_workspace(policy.replace(workspace=policy.workspace or cwd))
    sandbox_policy.check_folder(store.known_as, store.workspace, checked(flags).workspace, cwd)
    asked = {key: getattr(flags, key) for key in given(flags)} if flags else {}
    return sandbox_policy.resumed(store, sandbox_policy.from_store(store, flags).replace(**asked))


def start_folder(workspace: str, cwd: str | None) -> str | None:
    """A command starts where it is typed, if that is in the sandbox's workspace."""
    here = current_folder()
    return cwd or (here if workspace != "/" and within(here, workspace) else None)


def resume_with_flags(
    name: str,
    flags: Policy | None,
    cwd: str | None,
    progress: Progress,
    say: Callable[[str], None],
    *,
    temporary: bool = False,
) -> tuple[Sandbox, SandboxContext, str | None]:
    """For the command line: the sandbox, its venue, and the folder for the call to start in."""
    sandbox = Sandbox.__new__(Sandbox)
    if catalog.exists(name):
        with contextlib.ExitStack() as on_error:
            store = on_error.enter_context(Store.open(name))
            policy = policy_with_flags(store, flags, cwd)
            sandbox_policy.warn_of_ignored(store, policy, say)
            sandbox._move_in(store, policy, progress)
            on_error.pop_all()
    else:
        sandbox._begin(name, flags, progress, cwd=cwd, temporary=temporary)
    return sandbox, sandbox._home, start_folder(sandbox._home.store.workspace, cwd)
