"""Fetch and unpack Debian packages into a cache, installing nothing."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from guest import GuestError, call

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def cache_folder() -> Path:
    shared = os.environ.get("PYJAIL_TEST_CACHE")
    if shared:
        return Path(shared).absolute() / "guest"
    base = Path("/var/cache") if os.geteuid() == 0 else Path.home() / ".cache"
    return base / "pyjail-tests/guest"


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the folder `name`, which `build` fills once, however many callers race for it."""
    folder = cache_folder() / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            # The rename means that an interrupted build is never taken for a finished one.
            partial = folder.parent / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


class Archive:
    """apt with lists of its own, so it needs no root and leaves dpkg's architectures alone."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._temporary = tempfile.TemporaryDirectory(prefix="pyjail-apt-")
        self._state = Path(self._temporary.name)
        self._settings: dict[str, object] = {
            "APT::Architecture": arch,
            "APT::Architectures": arch,
            "APT::Install-Recommends": "false",
            "Acquire::Languages": "none",
            "Dir::Cache": self._state,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::State": self._state,
            "Dir::State::status": os.devnull,
        }

    def __enter__(self) -> "Archive":
        for name in ("lists", "archives"):
            (self._state / name / "partial").mkdir(parents=True)
        if mirror := os.environ.get("PYJAIL_TEST_MIRROR"):
            sources = self._state / "sources.list"
            sources.write_text(f"deb [signed-by={KEYRING}] {mirror} bookworm main\n")
            self._settings |= {"Dir::Etc::sourcelist": sources, "Dir::Etc::sourceparts": "-"}
        self._apt("apt-get", "update")
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def kernel_package(self, series: str) -> str:
        """The newest signed, generic kernel of a series, such as 6.1."""
        pattern = rf"^linux-image-{re.escape(series)}\.[0-9.+-]+(deb[0-9]+-)?{self._arch}$"
        found = self._apt("apt-cache", "search", "--names-only", pattern).splitlines()
        if not found:
            raise GuestError(
                f"apt's sources have no Debian {series} kernel for {self._arch}; "
                "set PYJAIL_TEST_MIRROR to the URL of a Debian mirror"
            )
        names = [line.split()[0] for line in found]
        return max(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])

    def unpack(self, packages: list[str], into: Path, *, dependencies: bool = False) -> None:
        downloads = self._state / "archives"
        action = ["install", "--download-only", "--yes"] if dependencies else ["download"]
        self._apt("apt-get", *action, *packages)
        for package in downloads.glob("*.deb"):
            call("dpkg-deb", "--extract", package, into)
            package.unlink()

    def _apt(self, program: str, *arguments: str) -> str:
        options = [f"-o{key}={value}" for key, value in self._settings.items()]
        return call(program, *options, *arguments, cwd=self._state / "archives")
