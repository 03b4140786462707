"""Refusing the paths in a policy that cannot be shown, or not safely."""

from __future__ import annotations

import os
import stat

from jail import errors
from jail.host.state import real_state_path
from jail.paths import within
from jail.plan.masks import NEVER_SHOWN
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from jail.plan.grants import Grants

_KERNEL_PLACES = ("/proc", "/dev")


class PathChecks:
    """Each check raises a `PolicyError` that names the policy's `key`."""

    def __init__(self, grants: Grants) -> None:
        self._stats, self._links = grants.stats, grants.links
        self.forbidden = (*NEVER_SHOWN, real_state_path())

    def existing(
        self, key: str, path: str, *, folder: bool = False, links: dict[str, str] | None = None
    ) -> str:
        """The real path. The symlinks on the way go into `links`, by default the plan's."""
        try:
            real = self._stats.resolve(path, self._links if links is None else links)
            mode = os.stat(real).st_mode
        except OSError as error:
            raise _bad_path(key, path, f"{error.strerror}; check the path") from None
        if folder and not stat.S_ISDIR(mode):
            raise _bad_path(key, path, "not a folder; check the path")
        if key != "write" and not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise _bad_path(key, path, "a socket, FIFO or device is never read-only; use --write")
        if real != "/" or key not in ("read", "workspace"):
            self.check_place(key, real)
        return real

    def check_place(self, key: str, real: str) -> None:
        if real == "/":
            raise _bad_path(key, real, "it would replace the jail's root; name folders below it")
        if any(within(real, place) for place in _KERNEL_PLACES) and not within(real, "/dev/shm"):
            raise _bad_path(key, real, "a jail has its own /proc and /dev; use another path")
        if any(within(real, place) for place in self.forbidden):
            raise _bad_path(key, real, "no jail may ever see it; use another path")

    def check_symlinks(self, key: str, path: str, untrusted: tuple[str, ...]) -> None:
        """Whoever wrote the workspace must not get to choose what a grant means."""
        links: dict[str, str] = {}
        real = self._stats.resolve(path, links)
        for place in untrusted:
            if not within(real, place) and any(within(link, place) for link in links):
                why = f"a symlink in {printable(place)} leads to {printable(real)}"
                raise _bad_path(key, path, f"{why}; if that is what you mean, name that path")

    def check_masks(self, top: str, paths: list[str], substitutes: Iterable[str]) -> None:
        """Refuse a workspace or a substitute that would show one of the masked `paths`."""
        if top in paths:
            raise _bad_path("workspace", top, "it is masked; name it in --read, or do not hide it")
        for source in map(self._stats.resolve, substitutes):
            # A mask covers one path in the jail, and a substitute shows its files at another.
            if held := next(
                (p for p in paths if p != source and within(p, source) and self._stats.lstat(p)),
                None,
            ):
                raise _bad_path(
                    "substitute",
                    source,
                    f"it holds {printable(held)}, which is masked; use a smaller folder",
                )


def _bad_path(key: str, path: str, why: str) -> Exception:
    return errors.PolicyError(f"{key} {printable(path)}: {why}")
