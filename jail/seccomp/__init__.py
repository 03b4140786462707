"""System call filters: from a profile's name to the BPF that a jail loads.

    profile.py   reads the OCI/Docker JSON format into the values of rules.py
    guard.py     puts the denials that no profile can lift in front of them
    compiler.py  decides what init hears of, and builds the program with bpf.py
    export.py    says the same to a container runtime
    library.py   is all that touches libseccomp

Only this file and cache.py are imported when the filter has been compiled before.
"""

from __future__ import annotations

import os
import stat

from jail import errors
from jail.bounded_cache import BoundedCache
from jail.record import Record
from jail.seccomp import cache
from jail.text import printable, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BUILTIN = ("default", "strict")
MAX_PROFILE_BYTES = 1 << 20  # Docker's own profile has under 20 KiB


class Filter(Record):
    """A compiled profile. Every field is plain data.

    On a notification for call `number`, init records it and lets it continue if `number` is in
    `watched`, and looks at the limits and lets it continue if `number` is in `probed`.
    Otherwise it records it and fails it with `errnos.get(number, default_errno)`.
    The arguments never matter: a call that is watched is denied by the kernel, not through init.
    """

    program: bytes  # an array of struct sock_filter
    notify: bool  # whether to ask for a listener; if not, `errnos` and `watched` are empty
    errnos: dict[int, int]
    default_errno: int
    builtin: bool
    watched: dict[int, str]  # call number -> name
    probed: dict[int, str] | None = None  # the same


_loaded: BoundedCache[tuple[str, bool, bool, bool], tuple[bytes, Filter]] = BoundedCache(64)
_names: list[str] = []  # by call number; stored with every filter, so it comes without libseccomp


def load(profile: str, *, deny_setid: bool, watch: bool = False, probe: bool = False) -> Filter:
    """The filter for "default", "strict" or the profile at an absolute path.

    `deny_setid` refuses set-uid and set-gid mode bits. `watch` reports exec, open and connect.
    `probe` stops the calls that could hide that a limit was met.
    """
    request = (profile, deny_setid, watch, probe)
    known = _loaded.get(request)
    if known and profile in BUILTIN:
        return known[1]
    # Compared by content: two edits within one tick of the clock have the same time stamp.
    text = read(profile)
    if known and known[0] == text:
        return known[1]
    fields, names = _compiled(profile, text, deny_setid, watch, probe)
    _names[:] = names.split(",")
    result = Filter(**fields, builtin=profile in BUILTIN)
    _loaded[request] = (text, result)
    return result


def call_name(number: int) -> str:
    """This machine's name for a call, or `syscall_N` if it has none."""
    if not _names:
        load("default", deny_setid=False)
    name = _names[number] if 0 <= number < len(_names) else ""
    return name or f"syscall_{number}"


def oci(profile: str, *, deny_setid: bool) -> dict[str, Any]:
    """The same rules, guard included, as the `linux.seccomp` object of an OCI bundle."""
    from jail.seccomp import export, guard

    return export.to_oci(guard.table(profile, read(profile), os.uname().machine, deny_setid))


def read(profile: str) -> bytes:
    """The text of a profile."""
    path = _builtin_path(profile) if profile in BUILTIN else profile
    if not path.startswith("/") or "\0" in path:
        raise refusal(profile, 'no such profile; use "default", "strict" or an absolute path')
    try:
        # O_NONBLOCK, or a FIFO would hang here before it could be refused.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise refusal(profile, "not a regular file; give the path of a JSON file")
            if status.st_size > MAX_PROFILE_BYTES:
                raise refusal(profile, f"larger than {size(MAX_PROFILE_BYTES)}; shorten it")
            return file.read(status.st_size)
    except OSError as error:
        raise refusal(profile, f"{error.strerror}; give the path of a JSON file") from None


def refusal(profile: str, why: str) -> Exception:
    """The error for a profile that cannot be used."""
    return errors.PolicyError(printable(f"seccomp profile {profile}: {why}"))


def _builtin_path(name: str) -> str:
    package = os.path.abspath(__file__).rsplit("/", 2)[0]
    installed = f"{package}/seccomp_profiles"
    in_checkout = f"{os.path.dirname(package)}/seccomp_profiles"
    return f"{installed if os.path.isdir(installed) else in_checkout}/{name}.json"


def _compiled(
    profile: str, text: bytes, deny_setid: bool, watch: bool, probe: bool
) -> tuple[dict[str, Any], str]:
    """A filter's fields and the names of the calls, from the cache if they are there."""
    host = os.uname()
    # The release matters to a profile's minKernel.
    key = cache.key(text, deny_setid, watch, probe, host.machine, host.release)
    found: tuple[dict[str, Any], str] | None = cache.fetch(key)
    if found is None:
        from jail.seccomp import compiler, guard, library

        table = guard.table(profile, text, host.machine, deny_setid)
        found = compiler.compile_table(table, watch=watch, probe=probe), ",".join(table.names)
        cache.store(key, found, library.path())
    return found
