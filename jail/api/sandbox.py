"""`Sandbox`: one jail for many calls, with snapshots."""

from __future__ import annotations

import contextlib
import errno
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from jail import errors
from jail.api.arguments import Path
from jail.api.calls import run_in
from jail.api.popen import popen_in
from jail.api.residence import Residence
from jail.api.venue import checked
from jail.host.platform import fill_closed_streams
from jail.host.survey import within
from jail.plan.memo import current_folder
from jail.plan.workspace import DELETED_FOLDER
from jail.policy import Policy, given, restored, stored
from jail.receipt import Event
from jail.text import printable
from jail.workspace import catalog
from jail.workspace.changes import Changes
from jail.workspace.store import Snapshot, Store

if TYPE_CHECKING:
    from jail.api.signatures import PopenFunction, RunFunction

Progress = Callable[[int, int], None]

# These run in the jail, so a path means there just what it means to a program, and no more.
_PLAIN = (
    f'export PATH=/usr/bin:/bin LC_ALL=C; test -d "$1" && exit {errno.EISDIR};'
    f' test -e "$1" && ! test -f "$1" && exit {errno.EINVAL}; '
)
_READ = _PLAIN + 'exec cat -- "$1"'
_WRITE = _PLAIN + ('case $1 in */*) mkdir -p -- "${1%/*}/";; esac && exec cat > "$1"')
_CODES = {os.strerror(code): code for code in errno.errorcode}
_CODES["Directory nonexistent"] = errno.ENOENT  # as dash says it


class Sandbox:
    """Calls share files, /tmp, HOME, loopback and processes. Safe from many threads.

    With a `name` its files, policy and snapshots last; naming one that exists resumes it.
    """

    def __init__(self, name: str | None = None, policy: Policy | None = None) -> None:
        self._begin(name, policy)

    def _begin(
        self, name: str | None, policy: Policy | None, single: Progress | None = None
    ) -> None:
        """`single` is given by the command line, which makes one call and shows progress."""
        fill_closed_streams()
        policy = policy and checked(policy)
        if name is not None and catalog.exists(name):
            self._move_in(Store.open(name), policy, single)
            return
        policy = _with_workspace(checked(policy))
        store = Store.create(name, str(policy.workspace), stored(policy))
        try:
            self._move_in(store, policy, single)
        except BaseException:
            if name is not None:
                with contextlib.suppress(errors.JailError):
                    catalog.remove(name)  # nothing has run in it
            raise

    @classmethod
    def open(cls, name: str) -> Self:
        """Resume a named sandbox, with the policy that it was given."""
        fill_closed_streams()
        return cls.__new__(cls)._move_in(Store.open(name), None)

    def _move_in(self, store: Store, policy: Policy | None, single: Progress | None = None) -> Self:
        with contextlib.ExitStack() as on_error:
            on_error.callback(store.close)
            self._policy = _policy_for(store, policy)
            self._home = home = Residence(store, self._policy, single=single is not None)
            on_error.callback(home.close, save=False)
            home.open(single)
            store.set_policy(stored(self._policy))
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
        return self._transfer(_READ, path, b"")

    def write_file(self, path: Path, data: str | bytes) -> None:
        """Write a file as a jailed program would, making its folders. Text is written as UTF-8."""
        self._transfer(_WRITE, path, data.encode() if isinstance(data, str) else data)

    def _transfer(self, script: str, path: Path, data: bytes) -> bytes:
        name = os.fsdecode(path)
        options = {"input": data, "capture_output": True, "env": {}}
        argv = ["/bin/sh", "-c", script, "sh", "./-" if name == "-" else name]  # not the input
        done = run_in(self._home, argv, options, ours=True)
        if done.returncode == 0:
            return bytes(done.stdout)
        if done.receipt.reason == "output":
            raise OSError(errno.EFBIG, "the file is larger than max_output", name)
        if done.returncode < 0:
            raise OSError(errno.EIO, f"the transfer was ended ({done.receipt.reason})", name)
        said = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        code = _CODES.get(said, errno.EIO) if said else done.returncode
        raise OSError(code, os.strerror(code), name)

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
        """What differs from the sandbox's first state, or from a snapshot."""
        with self._files() as files:
            return self._home.store.changes(files, since)

    def snapshot(self, label: str | None = None) -> Snapshot:
        """Store the workspace's files. The result has `.id`, `.label` and `.time`."""
        with self._files() as files:
            made = self._home.store.snapshot(files, label)
            self._note(made.id, "take")
        return made

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return self._home.store.snapshots()

    def rollback(self, snapshot: Snapshot | str) -> None:
        """End the sandbox's processes, and restore a snapshot, given as itself, its id or label."""
        home = self._home
        with self._files():
            home.store.find(snapshot)  # a wrong name must not cost the running processes
            home.end_processes("signaled")
            home.check_open()  # a jail that was slow to empty has been killed
            try:
                home.restore(snapshot)
            except BaseException as error:
                # Cut short half-way, it is finished by the next call, whose receipt must say so.
                if not (home.store.is_whole or isinstance(error, errors.JailError)):
                    self._note(str(home.store.last_snapshot), "rollback")
                raise
            self._note(str(home.store.last_snapshot), "rollback")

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


def _with_workspace(policy: Policy) -> Policy:
    if not (folder := policy.workspace or current_folder()):
        raise errors.JailError(DELETED_FOLDER)
    return policy.replace(workspace=os.path.realpath(folder))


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


def policy_with_flags(store: Store | None, flags: Policy | None, cwd: str | None) -> Policy:
    """Flags change a stored policy key by key, so that a forgotten one lifts no limit."""
    if store is None:
        policy = checked(flags)
        return _with_workspace(policy.replace(workspace=policy.workspace or cwd))
    asked = {key: getattr(flags, key) for key in given(flags)} if flags else {}
    return _policy_for(store, restored(store.policy, flags).replace(**asked))


def start_folder(workspace: str, cwd: str | None) -> str | None:
    """A command starts where it is typed, if that is in the sandbox's workspace."""
    here = current_folder()
    return cwd or (here if workspace != "/" and within(here, workspace) else None)


def resume_with_flags(
    name: str, flags: Policy | None, cwd: str | None, progress: Progress
) -> tuple[Sandbox, Residence, str | None]:
    """For the command line: the sandbox, its venue, and the folder for the call to start in."""
    sandbox = Sandbox.__new__(Sandbox)
    if catalog.exists(name):
        with contextlib.ExitStack() as on_error:
            store = on_error.enter_context(Store.open(name))
            sandbox._move_in(store, policy_with_flags(store, flags, cwd), progress)
            on_error.pop_all()
    else:
        sandbox._begin(name, policy_with_flags(None, flags, cwd), progress)
    return sandbox, sandbox._home, start_folder(sandbox._home.store.workspace, cwd)
