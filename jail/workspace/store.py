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
from jail.workspace.changes import Changes, for_this_process
from jail.workspace.diff import applied_paths, kept
from jail.workspace.diff.changeset import ChangeSet
from jail.workspace.files import pack, tree
from jail.workspace.files.cursor import descend
from jail.workspace.files.tree import Node
from jail.workspace.storage import baseline, catalog, objects, sandbox_dirs, snapshots
from jail.workspace.storage.capture import capture
from jail.workspace.storage.catalog import STATE, explained
from jail.workspace.storage.restore import restore
from jail.workspace.storage.snapshots import Rollback
from jail.workspace.storage.snapshots import Snapshot as Snapshot

MAX_MARKS = 1000
_SLACK = 16 << 20  # growth that is not worth a search for unneeded contents
_ATTEMPTS = 3


class Store:
    """One sandbox, held until `close`. Threads may share it."""

    def __init__(
        self,
        held: sandbox_dirs.LockedFolder,
        state: dict[str, Any],
        name: str | None,
        *,
        durable: bool,
    ) -> None:
        """`name` is for messages: a borrowed sandbox goes by that of its original."""
        self.known_as = name
        self._folder = held
        self._state = state
        self._durable = durable
        self._objects = objects.Objects(
            held.fd,
            state["packs"],
            durable=durable,
            place=sandbox_dirs.path(name) if name else held.path,
        )
        self._lock = threading.RLock()
        self._masks: tree.Paths = {}
        self._live: Node | None = None  # the copy as last seen, with the stamps of its files
        self._brief_marks: list[dict[str, Any]] = []
        self._is_whole = state["head"] is None  # whether the copy may become the head
        self._way_back: dict[str, Any] = {}  # where it stood before the `restore` under way
        self._is_in_doubt = False  # an interrupt has left it open which state the file has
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
        state = {"format": pack.FORMAT, "workspace": workspace, "policy": policy, "masked": []}
        state |= {"first": None, "head": None, "snapshot": None, "snapshots": []}
        state |= {"ledger": f"applied-{os.urandom(6).hex()}.json", "temporary": temporary}
        state["implied_workspace"] = implied_workspace
        with explained("create a sandbox"):
            return cls._new(name, state | {"packs": [], "compacted": 0}, None)

    @classmethod
    def open(cls, name: str) -> Self:
        """PolicyError if there is none of that name; ConflictError if it is in use."""
        with explained("open the sandbox"), contextlib.ExitStack() as on_error:
            on_error.callback((held := sandbox_dirs.hold(name)).release)
            with catalog.needing_files(name):
                store = cls(held, catalog.read_state(name), name, durable=True)
            on_error.pop_all()
        return store

    @classmethod
    def borrow(cls, name: str) -> Self:
        """An unnamed fork of a sandbox as it was last saved, even while someone holds it."""
        if not catalog.exists(name):
            raise sandbox_dirs.unknown(name)
        with explained("read the sandbox"):
            state_folder("sandboxes")  # checks that no other user could have written it
            for attempts_left in reversed(range(_ATTEMPTS)):
                with catalog.needing_files(name):
                    store = cls._new(
                        None, catalog.read_state(name), sandbox_dirs.path(name), is_borrowed=True
                    )
                if not (store._objects.lost and attempts_left):
                    break
                store.close()  # its holder may just have merged packs
        return store

    @classmethod
    def _new(
        cls,
        name: str | None,
        state: dict[str, Any],
        parent: str | None,
        *,
        is_borrowed: bool = False,
    ) -> Self:
        if name is not None and catalog.exists(name):
            raise sandbox_dirs.taken(name)
        with contextlib.ExitStack() as on_error:
            on_error.callback((held := sandbox_dirs.new(to_be_named=name is not None)).release)
            if parent:
                state = state | {"temporary": False}
                for member in (*state["packs"], _ledger_name(state)):
                    catalog.share(member, parent, held.path)
            known_as = name or (os.path.basename(parent or "") if is_borrowed else None)
            store = cls(held, state, known_as, durable=name is not None)
            created = state["created"] if parent and not name else time.time()
            store._commit(created=created, saved=None)
            held.rename(name)
            on_error.pop_all()
        return store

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

    @property
    def unfinished(self) -> dict[str, str]:
        """The paths that are not to be applied unasked, each with its content's digest or ""."""
        return dict(self._state.get("unfinished", {}))

    @property
    def needs_check(self) -> bool:
        return not self._is_trusted or bool(self._state.get("unfinished"))

    def distrust(self) -> None:
        """Whatever changes from the last checked state to the next may be half written."""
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
        return [snapshots.public(snapshot) for snapshot in self._state["snapshots"]]

    def latest(self) -> Snapshot | None:
        """The newest snapshot that was asked for, and not taken by a rollback."""
        asked = [s for s in self._state["snapshots"] if not s.get("automatic")]
        return snapshots.public(asked[-1]) if asked else None

    def keep_unapplied(self, fd: int | None, leaving_for: Snapshot | str | None) -> Rollback:
        """Before a rollback: see to it that some snapshot holds the work that is not applied."""
        with self._using("keep the sandbox's work before the rollback"):
            target = None if leaving_for is None else self.find_whole(leaving_for)
            self._commit(**self._capture(fd))
            head = snapshots.of_head(self._state, snapshots.AUTOMATIC_LABEL)
            is_target = target and snapshots.digest(target) == snapshots.digest(head)
            if is_target or not self._has_pending():
                return Rollback()
            rows, done = snapshots.keeping(self._state["snapshots"], head, target)
            self._commit(snapshots=rows)
        return done

    def has_unapplied(self) -> bool:
        """Whether the head, or a snapshot that a rollback has left, holds work of its own."""
        with self._using("list the sandbox's changes"):
            left = any(snapshot.get("unapplied") for snapshot in self._state["snapshots"])
            return left or self._has_pending()

    def _has_pending(self) -> bool:
        try:
            return self.has_files and bool(self.changes())
        except errors.JailError:  # what cannot be listed may still be work
            return True

    def discard(self) -> Snapshot | None:
        """Make the head what the host was given. Returns the snapshot that keeps the work."""
        with self._using("discard the sandbox's changes"):
            if self._state.get("temporary"):
                self.remove()
                return None
            kept, base = self.keep_unapplied(None, None).kept, self._base()
            with self._objects.adding(self._objects.packs) as writer:
                descend(baseline.store_folders(writer, base))
            if not self._objects.is_complete(base):
                raise self._incomplete("what the sandbox last applied")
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
        If it fails half-way, restore the head into a new copy. Should that fail too, the head is
        again what it was, or a snapshot that is damaged or too large would end the sandbox.
        """
        with self._using("restore the sandbox"):
            found = None if snapshot is None else self.find_whole(snapshot)
            root = Node(*found["root"]) if found else self._head()
            if not found and self._objects.lost and not self._objects.is_complete(root):
                raise self._incomplete("the sandbox's latest state")
            if fd is not None:  # first, since up to here a failure costs nothing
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
        """From what the host was given, or from a snapshot, to now. They outlast `close`."""
        return for_this_process(self.change_set(fd, since))

    def change_set(self, fd: int | None, since: Snapshot | str | None = None) -> ChangeSet:
        with self._using("list the sandbox's changes"):
            found = None if since is None else self.find(since)
            self._commit(**self._capture(fd))
            place = EMPTY_WORKSPACE if self.workspace == "/" else self.workspace
            edits = self._edits(self._base(found))
            return ChangeSet(place, edits, self._objects.packs, self._ledger)

    @property
    def _ledger(self) -> str:
        return f"{self._folder.path}/{_ledger_name(self._state)}"

    def _base(self, snapshot: dict[str, Any] | None = None) -> Node:
        head = self._head()
        # Before there was a ledger of every path, `applied` was the head at the last whole apply.
        first = self._state.get("applied") or self._state["first"]
        base = Node(*(snapshot["root"] if snapshot else first))
        if snapshot is None or snapshot in self._state["snapshots"]:  # a mark is plain history
            since = snapshot["time"] if snapshot else None
            baseline.lay_over(self._objects, base, head, applied_paths.load(self._ledger), since)
        return base

    def _edits(self, base: Node) -> list[tree.Edit]:
        masked = self._state["masked"]
        mounted = self._state.get("mounted", masked)
        return baseline.edits(self._objects, base, self._head(), mounted, masked)

    def fork(self, fd: int | None, name: str | None = None) -> Self:
        """A new sandbox, held, with this one's files, snapshots and policy."""
        with self._using("fork the sandbox"):
            self._commit(**self._capture(fd))
            return self._new(name, self._state, self._folder.path)

    def remove(self) -> None:
        """Take away the sandbox's name, so that `close` deletes it."""
        with self._using("remove the sandbox"):
            self._folder.rename(None)

    def close(self) -> None:
        """Let go, without saving. An unnamed sandbox is deleted."""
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
                self._remove_strays()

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
            raise self._incomplete(f"the snapshot {text.printable(found['label'] or found['id'])}")
        return found

    def _incomplete(self, what: str) -> Exception:
        whole = (
            snapshot["id"]
            for snapshot in reversed(self._state["snapshots"])
            if self._objects.is_complete(Node(*snapshot["root"]))
        )
        name = self.known_as or "NAME"
        advice = f"give up the sandbox with `pyjail sandbox rm --force {name}`"
        if self._objects.is_complete(self._head()):
            advice = "choose another snapshot"
        elif latest := next(whole, None):
            advice = f"go back to a whole snapshot with `pyjail sandbox rollback {name} {latest}`"
        packs = (
            self._objects.losses
            or f"a pack in {text.printable(sandbox_dirs.path(name))} is damaged"
        )
        return errors.JailError(
            f"cannot restore {what}: {packs}; put it back from a backup, or {advice}"
        )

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
        state = self._state | fields
        stored = self._objects
        if len(stored.by_name) > objects.MAX_PACKS or stored.size > 2 * state["compacted"] + _SLACK:
            roots = [state["first"], state["head"], state.get("applied")]
            roots += [self._way_back.get("head"), state.get("checked")]
            roots += [s["root"] for s in (*self._kept_states(), *state["snapshots"])]
            roots += [self._live.row()] if self._live else []
            with contextlib.suppress(OSError, errors.JailError):  # tidying must not cost the save
                given = applied_paths.files(applied_paths.load(self._ledger))
                stored.compact([*given, *(Node(*row) for row in roots if row)])
                state["compacted"] = stored.size
        state["packs"] = [*stored.by_name, *stored.lost]
        if state != self._state or self._is_in_doubt:
            state["saved"] = time.time()
            try:
                catalog.write_state(self._folder.fd, state, durable=self._durable)
                self._state, self._is_in_doubt = state, False
            except BaseException as error:
                self._is_in_doubt |= not isinstance(error, OSError)
                raise

    def _remove_strays(self) -> None:
        """Packs that were merged away, and whatever a failure or a kill left half written."""
        in_use = {STATE, *self._state["packs"], *self._objects.by_name}
        in_use |= {_ledger_name(self._state) + ending for ending in ("", ".part")}
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder.fd)) - in_use:
                os.unlink(name, dir_fd=self._folder.fd)


def _ledger_name(state: dict[str, Any]) -> str:
    """Each sandbox has its own, or changes from one that was removed could reach its namesake's."""
    return str(state.get("ledger", "applied.json"))
