"""The journal that lets the next command finish or undo an apply that was cut short.

It is one file, written before the host is touched, and renamed as the apply goes through phases:

    writing    nothing has been touched               recovery drops the journal
    staging    new content is being laid out          recovery removes it
    swapping   all of it is there, and going in       recovery goes on
    finishing  all is in, and the old is going        recovery goes on
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from jail import errors, text
from jail.host.state import state_folder
from jail.workspace import pack, steps
from jail.workspace.lock import locked
from jail.workspace.pack import Packs
from jail.workspace.steps import Folder, Passes

PHASES = ("writing", "staging", "swapping", "finishing")


class _Journal:
    def __init__(self, folder: str, token: str) -> None:
        self.token = token
        self._base = f"{folder}/{token}."

    @property
    def phase(self) -> str | None:
        """Asked of the disk, since an interrupt can come between a rename and a note of it."""
        return next((phase for phase in PHASES if os.path.exists(self._base + phase)), None)

    def write(self, workspace: str, root: Folder) -> None:
        document = {"format": pack.FORMAT, "workspace": workspace, "steps": steps.to_rows(root)}
        fd = os.open(self._base + "writing", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(fd, "wb") as file:
            file.write(pack.encode(document))
            file.flush()
            os.fsync(fd)

    def read(self) -> tuple[str, Folder]:
        with open(path := f"{self._base}{self.phase}", "rb") as file:
            document = pack.decode(file.read(), path)
        return document["workspace"], steps.from_rows(document["steps"])

    def enter(self, phase: str) -> None:
        os.rename(f"{self._base}{self.phase}", self._base + phase)

    def drop(self) -> None:
        if phase := self.phase:
            os.unlink(self._base + phase)


@contextlib.contextmanager
def exclusive(workspace: str) -> Iterator[str]:
    """Wait until no other apply is under way or unfinished. Gives the folder for journals."""
    with contextlib.ExitStack() as stack:
        try:
            folder = state_folder("journal")
            if not os.access(folder, os.W_OK):
                raise PermissionError
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            # An error can still be undone, though a kill cannot: no later command looks here.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pyjail-"))
        stack.enter_context(locked(folder))
        _recover_all(folder)
        yield folder


def carry_out(folder: str, workspace: str, root: Folder, packs: Packs, force: bool) -> None:
    """Take all the steps or none. An OSError from here means none."""
    journal = _Journal(folder, os.urandom(6).hex())
    passes = Passes(workspace, root, journal.token)
    try:
        journal.write(workspace, root)
        journal.enter("staging")
        passes.stage(packs)
        journal.enter("swapping")
        passes.swap()
        journal.enter("finishing")
    except BaseException:
        with _left_to_recovery(workspace):
            _undo(journal, passes)
        raise
    with _left_to_recovery(workspace):
        passes.finish()
        journal.drop()


def _undo(journal: _Journal, passes: Passes) -> None:
    if journal.phase in ("swapping", "finishing"):
        journal.enter("swapping")
        passes.unswap()
        journal.enter("staging")
    if journal.phase == "staging":
        passes.discard()
    journal.drop()


@contextlib.contextmanager
def _left_to_recovery(workspace: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise errors.JailError(
            f"the apply to {text.printable(workspace)} stopped half-way: {error.strerror};"
            " put that right, and the next pyjail command will finish or undo it"
        ) from error


def recover() -> list[str]:
    """See `changes.recover`."""
    try:
        with locked(folder := state_folder("journal"), wait=False):
            return _recover_all(folder)
    except OSError:  # above all, the journal's own apply is still at work
        return []


def _recover_all(folder: str) -> list[str]:
    messages = []
    for name in os.listdir(folder):
        journal = _Journal(folder, name.partition(".")[0])
        try:
            if journal.phase not in (None, "writing"):
                messages.append(_recover(journal))
            journal.drop()
        except (OSError, errors.JailError) as error:
            messages.append(f"an interrupted apply is still unfinished: {error}")
    return messages


def _recover(journal: _Journal) -> str:
    workspace, root = journal.read()
    passes = Passes(workspace, root, journal.token)
    what = f"an interrupted apply to {text.printable(workspace)}"
    left = []
    try:
        if journal.phase == "staging":
            passes.discard()
            return f"undid {what}; apply again"
        if journal.phase == "swapping":
            # Onwards, since going back would drop any edits made since to the files already in.
            left = passes.resume()
            journal.enter("finishing")
        passes.finish()
    except OSError as error:
        if error.errno in steps.PASSING:
            raise
        return f"gave up on {what}: {error.strerror}; look there for .pyjail-{journal.token}-*"
    but = f", but for {text.printable(', '.join(left))}, left as the host has it" if left else ""
    return f"finished {what}{but}"
