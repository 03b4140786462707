"""A sandbox on disk: its settings, its files and its snapshots.

An open sandbox works on a copy, given here as the descriptor `fd`. The head is the copy as it was
last saved. Where `fd` is None the head is used, so a sandbox can be managed without a jail.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

from jail import errors, text
from jail.plan.workspace import EMPTY_WORKSPACE
from jail.workspace.changes import Changes, for_this_process
from jail.workspace.diff import applied_paths, counts, kept
from jail.workspace.diff.changeset import ChangeSet
from jail.workspace.files import tree
from jail.workspace.files.cursor import descend
from jail.workspace.files.tree import Node
from jail.workspace.storage import baseline, snapshots
from jail.workspace.storage.capture import capture
from jail.workspace.storage.catalog import explained
from jail.workspace.storage.restore import restore
from jail.workspace.storage.snapshots import Rollback
from jail.workspace.storage.snapshots import Snapshot as Snapshot
from jail.workspace.storage.state import StateFile

MAX_MARKS = 1000
_ATTEMPTS = 3


class Store:
    """One sandbox, held until `close`. Threads may share it."""

    def __init__(self, file: StateFile) -> None:
        self.known_as = file.known_as
        self._file = file
        self._folder = file.folder
        self._objects = file.objects
        state = file.fields
        self._lock = threading.RLock()
        self._masks: tree.Paths = {}
        self._live: Node | None = None  # the copy as last seen, with the stamps of its files
        self._brief_marks: list[dict[str, Any]] = []
        self._is_whole = state["head"] is None  # whether the copy may become the head
        self._way_back: dict[str, Any] = {}  # the fields to put back if a `restore` fails
        # `checked` is the last state in which no file is half written, other than the `unfinished`.
        # It follows the head until a call fails, and waits while one is under way.
        self._is_trusted = state.get("checked") == state["head"]
        self.is_being_written = False

    @classmethod
    def create(
        cls,
        name: str | None,
        workspace: str,
        policy: dict[str, Any],
        *,
        temporary: bool = False,
        implied_workspace: bool = False,
    ) -> Self:
        """A sandbox without files, until its first `save`. ConflictError if the name is taken.

        One that is `temporary` is deleted whenever it is closed with no unapplied work.
        """
        return cls(StateFile.create(name, workspace, policy, temporary, implied_workspace))

    @classmethod
    def open(cls, name: str) -> Self:
        """PolicyError if there is none of that name; ConflictError if it is in use."""
        return cls(StateFile.open(name))

    @classmethod
    def borrow(cls, name: str) -> Self:
        """An unnamed fork of a sandbox as it was last saved, even while someone holds it."""
        return cls(StateFile.borrow(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str | None:
        return self._folder.name

    @property
    def workspace(self) -> str:
        return str(self._state["workspace"])

    @property
    def implied_workspace(self) -> bool:
        """Whether the workspace is just the folder that the sandbox was made in, and not named."""
        return bool(self._state.get("implied_workspace"))

    @property
    def created(self) -> float:
        """An unnamed fork has its parent's time."""
        return float(self._state["created"])

    @property
    def policy(self) -> dict[str, Any]:
        return dict(self._state["policy"])

    @property
    def has_files(self) -> bool:
        """False until the first `save`. After that, a new copy is filled with `restore`."""
        return self._state["head"] is not None

    @property
    def is_whole(self) -> bool:
        """False while a `restore` has begun to change the copy and has not finished."""
        return bool(self._is_whole)

    @property
    def last_snapshot(self) -> str | None:
        """The id of the snapshot that was last taken or rolled back to."""
        last: str | None = self._state["snapshot"]
        return last

    @property
    def unfinished(self) -> dict[str, str]:
        """The paths that are not to be applied unasked, each with its content's digest or ""."""
        return dict(self._state.get("unfinished", {}))

    @property
    def needs_check(self) -> bool:
        return not self._is_trusted or bool(self._state.get("unfinished"))

    def distrust(self) -> None:
        """Treat every file that changes before the next `set_checked` as possibly half written."""
        self._is_trusted = False

    def unchecked(self) -> set[str]:
        """The paths that have changed since the last checked state."""
        with self._using("list the sandbox's changes"):
            checked = self._state.get("checked")
            if checked and checked[3] in self._objects.packs:
                return set(tree.by_path(self._edits(Node(*checked))))
            return set(tree.by_path(self._edits(self._base())))

    def set_checked(self, unfinished: dict[str, str]) -> None:
        with self._using("save the sandbox"):
            self._commit(checked=self._state["head"], unfinished=unfinished)
            self._is_trusted = True

    def set_policy(self, policy: dict[str, Any]) -> None:
        with self._using("store the sandbox's policy"):
            self._commit(policy=policy)

    def set_masked(self, masked: Iterable[str]) -> None:
        """Say which relative paths are mounted over. Call it before `save` or `restore`.

        Those paths are left alone, and are neither listed nor applied.
        """
        with self._using("store the sandbox's masks"):
            self._masks = tree.nest_paths(masked := set(masked))
            self._commit(masked=sorted(masked.union(self._state["masked"])), mounted=sorted(masked))

    def save(self, fd: int) -> None:
        """Make the copy the head. The first call also fixes what `changes` compares against."""
        with self._using("save the sandbox"):
            self._commit(**self._capture(fd))

    def snapshot(self, fd: int | None, label: str | None = None) -> Snapshot:
        snapshots.check_label(label)
        with self._using("take a snapshot"):
            saved = self._capture(fd)
            made = snapshots.of_head(self._state | saved, label)
            self._commit(**saved, snapshots=[*self._state["snapshots"], made], snapshot=made["id"])
        return snapshots.public(made)

    def mark(self, fd: int, *, lasting: bool) -> str:
        """Save, and return an id for this state that serves as a snapshot's but is not listed.

        The id works until `close`. If `lasting`, it is stored, and expires as kept changes do.
        """
        with self._using("save the sandbox"):
            saved, now = self._capture(fd), time.time()
            marks = self._state.get("marks", []) if lasting else self._brief_marks
            marks = [mark for mark in marks if mark["time"] > now - kept.MAX_AGE]
            if not marks or marks[-1]["root"] != saved["head"]:
                made = Snapshot(os.urandom(6).hex(), None, now).to_dict() | {"root": saved["head"]}
                marks = [*marks, made][-MAX_MARKS:]
            if lasting:
                saved["marks"] = marks
            else:
                self._brief_marks = marks
            self._commit(**saved)
        return str(marks[-1]["id"])

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return [snapshots.public(snapshot) for snapshot in self._state["snapshots"]]

    def latest(self) -> Snapshot | None:
        """The newest snapshot that was asked for, and not taken by a rollback."""
        asked = [s for s in self._state["snapshots"] if not s.get("automatic")]
        return snapshots.public(asked[-1]) if asked else None

    def keep_unapplied(self, fd: int | None, leaving_for: Snapshot | str | None) -> Rollback:
        """Before a rollback, make sure that a snapshot holds the work that is not applied."""
        with self._using("keep the sandbox's work before the rollback"):
            target = None if leaving_for is None else self.find_whole(leaving_for)
            self._commit(**self._capture(fd))
            head = snapshots.of_head(self._state, snapshots.AUTOMATIC_LABEL)
            is_target = target and snapshots.digest(target) == snapshots.digest(head)
            if is_target or not self._has_pending(by_products=True):
                return Rollback()
            rows, done = snapshots.with_unapplied(self._state["snapshots"], head, target)
            self._commit(snapshots=rows)
        return done

    def has_unapplied(self) -> bool:
        """Whether the head, or a snapshot that a rollback has left, holds work of its own."""
        with self._using("list the sandbox's changes"):
            left = any(snapshot.get("unapplied") for snapshot in self._state["snapshots"])
            return left or self._has_pending(by_products=False)

    def _has_pending(self, *, by_products: bool) -> bool:
        """`by_products` says whether bytecode, caches and git's bookkeeping count."""
        try:
            changes = self.changes() if self.has_files else ()
            return any(by_products or not counts.is_by_product(c.path) for c in changes)
        except errors.JailError:  # what cannot be listed may still be work
            return True

    def discard(self) -> Snapshot | None:
        """Drop the unapplied work from the head. Returns the snapshot that keeps the work."""
        with self._using("discard the sandbox's changes"):
            if self._state.get("temporary"):
                self.remove()
                return None
            kept, base = self.keep_unapplied(None, None).kept, self._base()
            with self._objects.adding(self._objects.packs) as writer:
                descend(baseline.store_folders(writer, base))
            if not self._objects.is_complete(base):
                raise self._file.incomplete("what the sandbox last applied")
            self._commit(head=base.row(), checked=base.row(), unfinished={}, snapshot=None)
        return kept

    def rewind(self) -> None:
        """Make the first state the head."""
        with self._using("restore the sandbox"):
            self._commit(head=self._state["first"], snapshot=None)

    def restore(
        self,
        fd: int | None,
        snapshot: Snapshot | str | None = None,
        owner: tuple[int, int] | None = None,
    ) -> None:
        """Make the copy, empty or not, match a snapshot (which becomes the head) or the head.

        A snapshot is given as itself, its id or its label. No program may be at work in the copy.
        After a failure half-way, the caller restores the head into a new copy. If that fails too,
        the earlier head comes back, so that a damaged or oversized snapshot cannot end the sandbox.
        """
        with self._using("restore the sandbox"):
            found = None if snapshot is None else self.find_whole(snapshot)
            root = Node(*found["root"]) if found else self._head()
            if not found and self._objects.lost and not self._objects.is_complete(root):
                raise self._file.incomplete("the sandbox's latest state")
            if fd is not None:  # before the commit, so that a damaged pack changes nothing
                descend(self._objects.load(root, self._live))
            if self._is_whole:
                self._way_back = {field: self._state[field] for field in ("head", "snapshot")}
                self._way_back["checked"] = None
            if found:
                self._is_trusted = bool(found.get("finished"))
                checked = found["root"] if self._is_trusted else None
                self._commit(
                    head=found["root"], snapshot=found["id"], checked=checked, unfinished={}
                )
            self._is_whole = False
            if fd is None:
                return
            try:
                self._live = root
                self._write_out(fd, root, owner)
            except Exception:
                if not found and self._way_back:
                    self._is_trusted = False
                    self._commit(**self._way_back)
                raise
            self._is_whole, self._way_back = True, {}

    def changes(self, fd: int | None = None, since: Snapshot | str | None = None) -> Changes:
        """The unapplied changes, or those since a snapshot. They stay usable after `close`."""
        return for_this_process(self.change_set(fd, since))

    def change_set(self, fd: int | None, since: Snapshot | str | None = None) -> ChangeSet:
        with self._using("list the sandbox's changes"):
            found = None if since is None else self.find(since)
            self._commit(**self._capture(fd))
            place = EMPTY_WORKSPACE if self.workspace == "/" else self.workspace
            edits = self._edits(self._base(found))
            return ChangeSet(place, edits, self._objects.packs, self._file.applied_file)

    @property
    def _state(self) -> dict[str, Any]:
        return self._file.fields

    def _base(self, snapshot: dict[str, Any] | None = None) -> Node:
        head = self._head()
        # An earlier release kept `applied`, the head at the last whole apply, and no paths.
        first = self._state.get("applied") or self._state["first"]
        base = Node(*(snapshot["root"] if snapshot else first))
        if snapshot is None or snapshot in self._state["snapshots"]:  # marks ignore applies
            since = snapshot["time"] if snapshot else None
            baseline.lay_over(
                self._objects, base, head, applied_paths.load(self._file.applied_file), since
            )
        return base

    def _edits(self, base: Node) -> list[tree.Edit]:
        masked = self._state["masked"]
        mounted = self._state.get("mounted", masked)
        return baseline.edits(self._objects, base, self._head(), mounted, masked)

    def fork(self, fd: int | None, name: str | None = None) -> Self:
        """A new sandbox, held, with this one's files, snapshots and policy."""
        with self._using("fork the sandbox"):
            self._commit(**self._capture(fd))
            return type(self)(self._file.fork(name))

    def remove(self) -> None:
        """Take away the sandbox's name, so that `close` deletes it."""
        with self._using("remove the sandbox"):
            self._folder.rename(None)

    def close(self) -> None:
        """Release the lock, without saving. An unnamed sandbox is deleted."""
        with self._lock:
            if self._folder.fd >= 0 and self._state.get("temporary") and not self.has_unapplied():
                with contextlib.suppress(OSError):
                    self._folder.rename(None)
            self._folder.release()
            self._objects.by_name.clear()
            self._live = None

    @contextlib.contextmanager
    def _using(self, action: str) -> Iterator[None]:
        with self._lock, explained(action):
            if self._folder.fd < 0:
                raise errors.JailError(f"cannot {action}: it is closed; open it again")
            try:
                yield
            finally:
                self._file.remove_strays()

    def _head(self) -> Node:
        if not self.has_files:
            raise errors.JailError("the sandbox has no files yet; run something in it first")
        return Node(*self._state["head"])

    def find(self, snapshot: Snapshot | str) -> dict[str, Any]:
        marks = [*self._brief_marks, *self._state.get("marks", [])]
        return snapshots.find(snapshot, self._state["snapshots"], marks)

    def find_whole(self, snapshot: Snapshot | str) -> dict[str, Any]:
        found = self.find(snapshot)
        # A pack that is cut short can still look like one, so this asks even if none seems lost.
        if not self._objects.is_complete(Node(*found["root"])):
            raise self._file.incomplete(
                f"the snapshot {text.printable(found['label'] or found['id'])}"
            )
        return found

    def _capture(self, fd: int | None) -> dict[str, Any]:
        """Store the copy's contents, and return the fields that make them the head."""
        if fd is None:
            return {"head": self._head().row()}
        if not self._is_whole:
            raise errors.JailError("cannot save a sandbox that is not restored; open it again")
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with self._objects.adding(self._objects.packs) as writer:
                    live = capture(fd, self._live, self._masks, writer)
                break
            except OSError as error:
                if error.errno != errno.ESTALE or not attempts_left:
                    raise
        self._live = live
        fields: dict[str, Any] = {"head": live.row()}
        if self._is_trusted and not self.is_being_written:
            fields["checked"] = live.row()
        if not self.has_files:
            fields |= {"first": live.row(), "compacted": self._objects.size}
        return fields

    def _write_out(self, fd: int, root: Node, owner: tuple[int, int] | None) -> None:
        try:
            restore(fd, root, self._masks, self._objects.packs, owner)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise errors.PolicyError(
                "cannot restore the sandbox: its files are larger than `disk`; raise --disk"
            ) from error

    def _commit(self, **fields: Any) -> None:
        """Store new values of fields. The trees that only this process knows of stay readable."""
        roots = [mark["root"] for mark in self._brief_marks]
        roots += [self._way_back.get("head"), self._live and self._live.row()]
        self._file.commit(fields, roots)
