"""An index in which git skips covered files, and the contents that it holds for them."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os

from dulwich.index import IndexEntry, read_index_dict_with_version, write_index_dict
from dulwich.object_format import SHA1, SHA256, ObjectFormat
from dulwich.objects import Blob, Commit, ObjectID, ShaFile
from dulwich.pack import Pack

from jail import errors
from jail.host.git_repository import MAX_FILE_SIZE, MAX_INDEX_SIZE, Repository
from jail.host.stat_cache import StatCache, names
from jail.text import printable


def cover(
    repository: Repository, covered: list[str], with_contents: list[str]
) -> tuple[list[str], dict[str, bytes], bytes]:
    """The fields of a `git.Tracked`."""
    stats = StatCache()
    settings = stats.read(f"{repository.common}/config", 1 << 20).replace(b" ", b"").lower()
    ids = SHA256 if b"objectformat=sha256" in settings else SHA1
    try:
        if any(name.startswith("sharedindex.") for name in names(repository.own)):
            raise ValueError("it is a split index")
        source = io.BytesIO(stats.read(f"{repository.own}/index", MAX_INDEX_SIZE))
        entries, _, _ = read_index_dict_with_version(source, ids)
    except Exception as error:  # dulwich has no one class for bad input
        raise errors.JailError(
            f"cannot keep git from taking a masked file for an edit: the index of"
            f" {printable(repository.top)} cannot be read ({printable(str(error))}); run `git"
            " update-index --no-split-index` and delete .git/sharedindex.*, or add --hide .git"
        ) from None

    by_name = {repository.relative(path): path for path in covered}
    paths, contents = set(), {}
    for name, entry in entries.items():
        above = name
        while above and above not in by_name:
            above = above.rpartition(b"/")[0]
        if above and isinstance(entry, IndexEntry):
            entry.set_skip_worktree()
            paths.add(path := by_name[above])
            if above == name and path in with_contents:
                contents[path] = _content(f"{repository.common}/objects", entry.sha, ids)
    if not paths:
        return [], {}, b""
    write_index_dict(index := io.BytesIO(), entries, 3, object_format=ids)
    checksum = hashlib.new(ids.name, index.getvalue(), usedforsecurity=False).digest()
    return sorted(paths), contents, index.getvalue() + checksum


def _content(objects: str, name: ObjectID, ids: ObjectFormat) -> bytes:
    """Empty if the repository itself does not hold the blob."""
    with contextlib.suppress(Exception):
        if _is_own_file(loose := f"{objects}/{name[:2].decode()}/{name[2:].decode()}"):
            found = ShaFile.from_path(loose, object_format=ids, max_size=MAX_FILE_SIZE)
            return found.data if isinstance(found, Blob) else b""
        for file in names(f"{objects}/pack"):
            base = f"{objects}/pack/{file.removesuffix('.pack')}"
            if _is_own_file(f"{base}.pack") and _is_own_file(f"{base}.idx"):
                with Pack(base, object_format=ids) as pack:
                    if name in pack and isinstance(found := pack[name], Blob):
                        return found.data if len(found.data) <= MAX_FILE_SIZE else b""
    return b""


def first_commit(objects: str, candidates: list[bytes]) -> bytes | None:
    """The first of `candidates` that is a commit in the folder `objects` or in its alternates."""
    from dulwich.object_store import DiskObjectStore

    for ids in (SHA1, SHA256):
        with contextlib.suppress(Exception):  # dulwich has no one class for bad input
            with contextlib.closing(DiskObjectStore(objects, object_format=ids)) as store:
                for name in map(ObjectID, candidates):
                    if len(name) == ids.hex_length and name in store:
                        if store.get_raw(name)[0] == Commit.type_num:
                            return name
    return None


def _is_own_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path
