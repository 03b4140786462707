"""An open sandbox's changes, snapshots, rollbacks and forks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from jail import errors
from jail.lifecycle import recording
from jail.receipt import Event
from jail.sandbox import opening
from jail.sandbox.context import SandboxContext
from jail.workspace.changes import Changes
from jail.workspace.storage.snapshots import DROPPED
from jail.workspace.store import Snapshot


def changes(context: SandboxContext, since: Snapshot | str | None) -> Changes:
    with _files(context) as files:
        found = context.store.changes(files, since)
        context.is_reviewed = True
    return found


def snapshot(context: SandboxContext, label: str | None) -> Snapshot:
    with _files(context) as files:
        made = context.store.snapshot(files, label)
        _record(context, made.id, "take")
    return made


def rollback(context: SandboxContext, target: Snapshot | str) -> Snapshot | None:
    """Returns the snapshot that keeps the unapplied work, if there was any."""
    store = context.store
    with _files(context):
        # A wrong name must not cost the running processes. From here on the id is used, since
        # the snapshot that keeps the work may take over the label.
        target = store.find_whole(target)["id"]
        context.end_processes("signaled")
        context.rollbacks += 1
        context.check_open()  # this rebuilds a jail that was killed for being slow to empty
        left = store.keep_unapplied(context.jail.layer, target)
        if left.dropped:
            recording.warn_once("rollbacks", DROPPED, None)
        try:
            context.restore(target)
        except BaseException as error:
            # The next call finishes an interrupted rollback, and its receipt must say so.
            if not (store.is_whole or isinstance(error, errors.JailError)):
                _record(context, str(store.last_snapshot), "rollback")
            raise
        _record(context, str(store.last_snapshot), "rollback")
    return left.kept


def fork(context: SandboxContext, name: str | None) -> SandboxContext:
    with _files(context) as files:
        store = context.store.fork(files, name)
    # The context's policy says "copy" where the user said "auto" or "overlay". All three mean the
    # same in a sandbox.
    return opening.open_store(store, context.policy)


@contextlib.contextmanager
def _files(context: SandboxContext) -> Iterator[int]:
    """The folder that holds the sandbox's files. No call starts while it is in use."""
    context.check_open()  # before the lock, which a forked child may find held for good
    if not context.holds_files:
        raise errors.PolicyError(
            f"a {context.policy.workspace_mode} workspace is the host's own, so it has no"
            " changes or snapshots; use workspace_mode copy"
        )
    with context.lock:
        context.check_open()
        yield context.jail.layer


def _record(context: SandboxContext, snapshot_id: str, action: str) -> None:
    context.snapshot = snapshot_id
    context.emit(Event(time.time(), "snapshot", snapshot_id, True, 1, {"action": action}))
