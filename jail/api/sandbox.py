"""`Sandbox`: one jail for many calls, with snapshots."""

from __future__ import annotations

import contextlib
import errno
import os
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from jail import errors
from jail.api.arguments import Path
from jail.api.calls import run_in
from jail.api.popen import popen_in
from jail.api.residence import Residence
from jail.api.venue import checked
from jail.host.survey import within
from jail.plan.memo import current_folder
from jail.plan.workspace import DELETED_FOLDER
from jail.policy import Policy, given, restored, stored
from jail.receipt import Event
from jail.text import printable
from jail.workspace import store as stores
from jail.workspace.changes import Changes
from jail.workspace.store import Snapshot, Store

if TYPE_CHECKING:
    from jail.api.signatures import PopenFunction, RunFunction

Progress = Callable[[int, int], None]

# These run in the jail, so a path means there just what it means to a program, and no more.
_READ = 'test -d "$1" && exit 21; test -e "$1" || exit 2; test -f "$1" || exit 22; exec cat -- "$1"'
_WRITE = (
    'test -d "$1" && exit 21; test -e "$1" && ! test -f "$1" && exit 22;'
    ' mkdir -p -- "$(dirname -- "$1")" && exec cat > "$1"'
)
_FILE_ERRORS = (errno.EROFS, errno.ENOSPC, errno.ENOTDIR, errno.ENOENT, errno.ELOOP, errno.EEXIST)


class Sandbox:
    """Calls share files, /tmp, HOME, loopback and processes. Safe from many threads.

    With a `name` its files, policy and snapshots last; naming one that exists resumes it.
    """

    def __init__(self, name: str | None = None, policy: Policy | None = None) -> None:
        self._begin(name, policy, None)

    def _begin(self, name: str | None, policy: Policy | None, progress: Progress | None) -> None:
        if name is not None and stores.exists(name):
            self._move_in(Store.open(name), checked(policy) if policy else None, progress)
            return
        policy = checked(policy)
        workspace = _workspace_of(policy)
        policy = policy.replace(workspace=workspace)
        try:
            self._move_in(Store.create(name, workspace, stored(policy)), policy, progress)
        except errors.ConflictError:
            raise
        except BaseException:
            if name is not None and stores.exists(name):
                stores.remove(name)  # it never had any files
            raise

    @classmethod
    def open(cls, name: str) -> Self:
        """Resume a named sandbox, with the policy that it was given."""
        sandbox = cls.__new__(cls)
        sandbox._move_in(Store.open(name), None, None)
        return sandbox

    def _move_in(self, store: Store, policy: Policy | None, progress: Progress | None) -> None:
        home = None
        try:
            self._policy = policy = _policy_for(store, policy)
            if policy.workspace_mode in ("auto", "overlay"):
                policy = policy.replace(workspace_mode="copy")
            self._home = home = Residence(store, policy)
            home.open(progress)
            store.set_policy(stored(self._policy))
        except BaseException:
            if home and hasattr(home, "jail"):
                home.shut(save=False)
            store.close()
            raise
        self._close = weakref.finalize(self, _close, home, os.getpid())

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
        return self._transfer(_READ, path, b"")

    def write_file(self, path: Path, data: str | bytes) -> None:
        """Write a file as a jailed program would, making its folders. Text is written as UTF-8."""
        self._transfer(_WRITE, path, data.encode() if isinstance(data, str) else data)

    def _transfer(self, script: str, path: Path, data: bytes) -> bytes:
        name = os.fsdecode(path)
        options = {"input": data, "capture_output": True, "env": {"PATH": "/usr/bin:/bin"}}
        done = run_in(self._home, ["/bin/sh", "-c", script, "sh", name], options, ours=True)
        if done.returncode == 0:
            return bytes(done.stdout)
        if done.receipt.reason == "output":
            raise OSError(errno.EFBIG, "the file is larger than max_output", name)
        said = done.stderr.decode(errors="replace")
        code = next((code for code in _FILE_ERRORS if os.strerror(code) in said), errno.EACCES)
        code = done.returncode if not said and done.returncode > 0 else code
        raise OSError(code, os.strerror(code), name)

    def _files(self) -> int:
        """The folder that holds the sandbox's files. Hold the lock while using it."""
        self._home.check_open()
        if not self._home.holds_files:
            raise errors.PolicyError(
                f"a {self._policy.workspace_mode} workspace is the host's own, so it has no"
                " changes or snapshots; use workspace_mode copy"
            )
        return self._home.jail.layer

    def changes(self, since: Snapshot | str | None = None) -> Changes:
        """What differs from the sandbox's first state, or from a snapshot."""
        with self._home.lock:
            return self._home.store.changes(self._files(), since)

    def snapshot(self, label: str | None = None) -> Snapshot:
        """Store the workspace's files. The result has `.id`, `.label` and `.time`."""
        with self._home.lock:
            made = self._home.store.snapshot(self._files(), label)
            self._note(made.id, "take")
        return made

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return self._home.store.snapshots()

    def rollback(self, snapshot: Snapshot | str) -> None:
        """End the sandbox's processes, and restore a snapshot, given as itself, its id or label."""
        home = self._home
        with home.lock:
            self._files()
            home.store.find(snapshot)  # a wrong name must not cost the running processes
            home.end_processes("signaled")
            home.store.restore(self._files(), snapshot, home.owner)
            self._note(str(home.store.last_snapshot), "rollback")

    def _note(self, snapshot: str, action: str) -> None:
        self._home.snapshot = snapshot
        self._home.emit(Event(time.time(), "snapshot", snapshot, True, 1, {"action": action}))

    def fork(self, name: str | None = None) -> Self:
        """A new, open sandbox with this one's files, snapshots and policy, and no processes."""
        with self._home.lock:
            store = self._home.store.fork(self._files(), name)
        twin = type(self).__new__(type(self))
        twin._move_in(store, self._policy, None)
        return twin

    def close(self) -> None:
        """End its processes. A named sandbox keeps its files; an unnamed one is deleted."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _workspace_of(policy: Policy) -> str:
    if not (folder := policy.workspace or current_folder()):
        raise errors.JailError(DELETED_FOLDER)
    return os.path.realpath(folder)


def _policy_for(store: Store, policy: Policy | None) -> Policy:
    if policy is None:
        return restored(store.policy)
    if (
        "workspace" in given(policy)
        and os.path.realpath(policy.workspace or "/") != store.workspace
    ):
        raise errors.PolicyError(
            f"this sandbox belongs to {printable(store.workspace)}; leave out workspace, or choose"
            " another name"
        )
    return policy.replace(workspace=store.workspace)


def _close(home: Residence, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child has only a copy of the object
    with home.lock:
        home.closed.set()
        try:
            home.shut(save=home.sandbox is not None)
        finally:
            home.store.close()


def resume_with_flags(
    name: str, flags: Policy | None, cwd: str | None, progress: Progress
) -> tuple[Sandbox, Residence, str | None]:
    """For the command line: the sandbox, its venue, and the folder for the call to start in.

    Flags change a stored policy key by key, so that a forgotten one lifts no limit.
    """
    sandbox = Sandbox.__new__(Sandbox)
    if stores.exists(name):
        with contextlib.ExitStack() as on_error:
            store = on_error.enter_context(Store.open(name))
            policy = restored(store.policy, flags)
            if flags:
                policy = policy.replace(**{key: getattr(flags, key) for key in given(flags)})
            on_error.pop_all()
        sandbox._move_in(store, policy, progress)
    else:
        policy = checked(flags)
        sandbox._begin(name, policy.replace(workspace=policy.workspace or cwd), progress)
    here = current_folder()
    return (
        sandbox,
        sandbox._home,
        cwd or (here if within(here, sandbox._home.store.workspace) else None),
    )
