"""What lasts of a sandbox: its settings, its files and its snapshots.

An open sandbox works on a copy, given here as the descriptor `fd`. Where `fd` may be None, the
stored head stands in for it, so a sandbox can be managed without a jail. One small file names all
that counts, and is replaced in one step: a kill leaves the state before a call or the one after.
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
from jail.host.state import state_folder
from jail.plan.workspace import EMPTY_WORKSPACE
from jail.receipt import Entry
from jail.workspace import catalog, kept, ledger, objects, pack, shelf, tree
from jail.workspace.capture import capture
from jail.workspace.catalog import STATE, explained
from jail.workspace.changes import Applied, Changes
from jail.workspace.changeset import ChangeSet
from jail.workspace.cursor import descend
from jail.workspace.restore import restore
from jail.workspace.tree import Node

MAX_LABEL = 200
MAX_MARKS = 1000
_SLACK = 16 << 20  # growth that is not worth a search for unneeded contents
_ATTEMPTS = 3


class Snapshot(Entry):
    id: str
    label: str | None
    time: float


class Store:
    """One sandbox, held until `close`. Threads may share it."""

    def __init__(self, slot: shelf.Slot, state: dict[str, Any], *, durable: bool) -> None:
        self._slot = slot
        self._state = state
        self._durable = durable
        self._objects = objects.Objects(slot.fd, state["packs"], durable=durable)
        self._lock = threading.RLock()
        self._masks: tree.Paths = {}
        self._live: Node | None = None  # the copy as last seen, with the stamps of its files
        self._brief_marks: list[dict[str, Any]] = []
        self._is_whole = state["head"] is None  # whether the copy may become the head
        self._way_back: dict[str, Any] = {}  # where it stood before the `restore` under way
        self._is_in_doubt = False  # an interrupt has left it open which state the file has

    @classmethod
    def create(cls, name: str | None, workspace: str, policy: dict[str, Any]) -> Self:
        """A sandbox without files, until its first `save`. ConflictError if the name is taken."""
        state = {"format": pack.FORMAT, "workspace": workspace, "policy": policy, "masked": []}
        state |= {"first": None, "head": None, "snapshot": None, "snapshots": []}
        with explained("create a sandbox"):
            return cls._new(name, state | {"packs": [], "compacted": 0}, None)

    @classmethod
    def open(cls, name: str) -> Self:
        """PolicyError if there is none of that name; ConflictError if it is in use."""
        with explained("open the sandbox"), contextlib.ExitStack() as on_error:
            on_error.callback((slot := shelf.hold(name)).release)
            with catalog.needing_files(name):
                store = cls(slot, catalog.read_state(name), durable=True)
            on_error.pop_all()
        return store

    @classmethod
    def borrow(cls, name: str) -> Self:
        """An unnamed fork of a sandbox as it was last saved, even while someone holds it."""
        if not catalog.exists(name):
            raise shelf.unknown(name)
        with explained("read the sandbox"):
            state_folder("sandboxes")  # checks that no other user could have written it
            for _ in range(_ATTEMPTS):
                with contextlib.suppress(FileNotFoundError):  # its holder has just merged packs
                    return cls._new(None, catalog.read_state(name), shelf.path(name))
            with catalog.needing_files(name):
                return cls._new(None, catalog.read_state(name), shelf.path(name))

    @classmethod
    def _new(cls, name: str | None, state: dict[str, Any], parent: str | None) -> Self:
        if name is not None and catalog.exists(name):
            raise shelf.taken(name)
        with contextlib.ExitStack() as on_error:
            on_error.callback((slot := shelf.new(to_be_named=name is not None)).release)
            if parent:
                for member in state["packs"]:
                    catalog.share(member, parent, slot.path)
            store = cls(slot, state, durable=name is not None)
            created = state["created"] if parent and not name else time.time()
            store._commit(created=created, saved=None)
            slot.rename(name)
            on_error.pop_all()
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str | None:
        return self._slot.name

    @property
    def workspace(self) -> str:
        return str(self._state["workspace"])

    @property
    def created(self) -> float:
        """An unnamed fork has its parent's time."""
        return float(self._state["created"])

    @property
    def policy(self) -> dict[str, Any]:
        return dict(self._state["policy"])

    @property
    def has_files(self) -> bool:
        """If not, fill the copy from the host and `save` it. If so, `restore` into it."""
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

    def set_policy(self, policy: dict[str, Any]) -> None:
        with self._using("store the sandbox's policy"):
            self._commit(policy=policy)

    def set_masked(self, masked: Iterable[str]) -> None:
        """Say which relative paths are mounted over. Call it before `save` or `restore`.

        Those paths are left alone, and none that was ever masked is listed or applied.
        """
        with self._using("store the sandbox's masks"):
            self._masks = tree.nest_paths(masked := set(masked))
            self._commit(masked=sorted(masked.union(self._state["masked"])))

    def save(self, fd: int) -> None:
        """Make the copy the head. The first call also fixes what `changes` compares against."""
        with self._using("save the sandbox"):
            self._commit(**self._capture(fd))

    def snapshot(self, fd: int | None, label: str | None = None) -> Snapshot:
        if label is not None and not (isinstance(label, str) and 0 < len(label) <= MAX_LABEL):
            raise errors.PolicyError(f"a snapshot's label is text of 1 to {MAX_LABEL} characters")
        with self._using("take a snapshot"):
            saved = self._capture(fd)
            made = Snapshot(os.urandom(6).hex(), label, time.time())
            snapshots = [*self._state["snapshots"], made.to_dict() | {"root": saved["head"]}]
            self._commit(**saved, snapshots=snapshots, snapshot=made.id)
        return made

    def mark(self, fd: int, *, lasting: bool) -> str:
        """Save, and return an id for this state that serves as a snapshot's but is not listed.

        It is good until `close`, or if `lasting`, until it expires as kept changes do.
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
        return [Snapshot(s["id"], s["label"], s["time"]) for s in self._state["snapshots"]]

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
        If it fails half-way, restore the head into a new copy. Should that fail too, the head is
        again what it was, or a snapshot that is damaged or too large would end the sandbox.
        """
        with self._using("restore the sandbox"):
            found = None if snapshot is None else self.find(snapshot)
            root = Node(*found["root"]) if found else self._head()
            if fd is not None:  # first, since up to here a failure costs nothing
                descend(self._objects.load(root, self._live))
            if self._is_whole:
                self._way_back = {field: self._state[field] for field in ("head", "snapshot")}
            if found:
                self._commit(head=found["root"], snapshot=found["id"])
            self._is_whole = False
            if fd is None:
                return
            try:
                self._live = root
                self._write_out(fd, root, owner)
            except Exception:
                if not found:
                    self._commit(**self._way_back)
                raise
            self._is_whole, self._way_back = True, {}

    def changes(self, fd: int | None = None, since: Snapshot | str | None = None) -> Changes:
        """From the first state, or from a snapshot, to now. They stay usable after `close`."""
        return self._changes(fd, None if since is None else self.find(since)["root"])

    def pending(self, fd: int | None = None) -> Changes:
        """The changes since `apply_pending` last took them all."""
        return self._changes(fd, self._state.get("applied"))

    def apply_pending(
        self, fd: int | None, paths: list[str] | None = None, force: bool = False
    ) -> Applied:
        """Unlike the changes since the first state, these also undo what an earlier apply did."""
        with self._lock:
            done = self.pending(fd).apply(paths, force)
            if paths is None and not done.held_back:
                with self._using("note what was applied"):
                    self._commit(applied=self._state["head"])
        return done

    def _changes(self, fd: int | None, base: list[Any] | None) -> Changes:
        with self._using("list the sandbox's changes"):
            self._commit(**self._capture(fd))
            after = self._head()
            before = Node(*(base or self._state["first"]))
            descend(self._objects.load_differences(before, after))
            masked = self._state["masked"]
            edits = tree.compare(before, after, masked, lambda _, was, now: was.data == now.data)
            place = EMPTY_WORKSPACE if self.workspace == "/" else self.workspace
            return ChangeSet(place, edits, self._objects.packs, self._slot.path).for_this_process()

    def fork(self, fd: int | None, name: str | None = None) -> Self:
        """A new sandbox, held, with this one's files, snapshots and policy."""
        with self._using("fork the sandbox"):
            self._commit(**self._capture(fd))
            return self._new(name, self._state, self._slot.path)

    def close(self) -> None:
        """Let go, without saving. An unnamed sandbox is deleted."""
        with self._lock:
            self._slot.release()
            self._objects.by_name.clear()
            self._live = None

    @contextlib.contextmanager
    def _using(self, action: str) -> Iterator[None]:
        with self._lock, explained(action):
            if self._slot.fd < 0:
                raise errors.JailError(f"cannot {action}: it is closed; open it again")
            try:
                yield
            finally:
                self._remove_strays()

    def _head(self) -> Node:
        if not self.has_files:
            raise errors.JailError("the sandbox has no files yet; run something in it first")
        return Node(*self._state["head"])

    def find(self, snapshot: Snapshot | str) -> dict[str, Any]:
        wanted = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
        stored = self._state["snapshots"]
        found = [s for key in ("label", "id") for s in self._kept_states() if s[key] == wanted]
        if found and wanted is not None:
            return found[-1]  # an id before a label, and the latest use of a label
        known = ", ".join(text.printable(s["label"] or s["id"]) for s in stored[-10:])
        advice = f"choose from {known}" if known else "take one first"
        raise errors.PolicyError(f"the sandbox has no snapshot {wanted!r:.80}; {advice}")

    def _kept_states(self) -> list[dict[str, Any]]:
        return [*self._brief_marks, *self._state.get("marks", []), *self._state["snapshots"]]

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
        if self.has_files:
            return {"head": live.row()}
        return {"head": live.row(), "first": live.row(), "compacted": self._objects.size}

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
        state = self._state | fields
        stored = self._objects
        if len(stored.by_name) > objects.MAX_PACKS or stored.size > 2 * state["compacted"] + _SLACK:
            roots = [state["first"], state["head"], state.get("applied")]
            roots += [self._way_back.get("head")]
            roots += [s["root"] for s in (*self._kept_states(), *state["snapshots"])]
            roots += [self._live.row()] if self._live else []
            with contextlib.suppress(OSError):  # no room to tidy up must not cost the save
                stored.compact(Node(*row) for row in roots if row)
                state["compacted"] = stored.size
        state["packs"] = list(stored.by_name)
        if state != self._state or self._is_in_doubt:
            state["saved"] = time.time()
            try:
                catalog.write_state(self._slot.fd, state, durable=self._durable)
                self._state, self._is_in_doubt = state, False
            except BaseException as error:
                self._is_in_doubt |= not isinstance(error, OSError)
                raise

    def _remove_strays(self) -> None:
        """Packs that were merged away, and whatever a failure or a kill left half written."""
        in_use = {STATE, ledger.NAME, *self._state["packs"], *self._objects.by_name}
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._slot.fd)) - in_use:
                os.unlink(name, dir_fd=self._slot.fd)
