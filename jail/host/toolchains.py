"""The caller's interpreters and compilers, found by their layouts without exposing home.

Only the caller's PATH, its own Python and a few well-known stores are consulted. Nothing is read
from the command or from a folder that a jail may have written, so neither can show a host path.
"""

from __future__ import annotations

import os
import stat
import sys

from jail.host.stat_cache import StatCache, names
from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

SYSTEM_TREES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/gnu")

# They choose among the versions of a toolchain, so they enter the jail with it.
LOCATION_VARIABLES = ("PYENV_ROOT", "RUSTUP_HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME")
VERSION_VARIABLES = ("PYENV_VERSION", "RUSTUP_TOOLCHAIN")
VARIABLES = ("PATH", "XDG_DATA_HOME", "UV_PYTHON_INSTALL_DIR", *LOCATION_VARIABLES)

# What an installation prefix holds. Anything else there, such as pip.conf or .condarc, may be
# private, and then the prefix is shown part by part.
_PARTS = frozenset(
    ".gitignore .lock BUILD CACHEDIR.TAG CHANGELOG.md LICENSE README.md bin include lib lib64"
    " libexec man pyvenv.cfg sbin share".split()
)
CONDA_PARTS = _PARTS | {"compiler_compat", "conda-meta", "condabin", "envs", "etc", "shell", "ssl"}
_SHARED_FOLDERS = ("/tmp", "/var/tmp", "/dev", "/proc", "/sys", "/run", "/etc", "/var", "/opt")
_MAX_ENTRIES = 2000  # of one folder on PATH that are searched for symlinks


class Toolchains:
    def __init__(
        self, env: Mapping[str, str], home: str, untrusted: Sequence[str], pythons: Sequence[str]
    ) -> None:
        self.shown: dict[str, bool] = {}  # real path: whether its layout is a known one
        self.links: dict[str, str] = {}  # the symlinks on the way to them
        self.relied_on: list[str] = []  # a change to one of these may alter the result
        self._home, self._untrusted = home, untrusted
        self._stats = StatCache()
        self._env = env
        self._visited: set[str] = set()

        for store in self._stores():
            self._show(store)
        for prefix in (sys.prefix, sys.base_prefix):
            self._add_folder(f"{prefix}/bin", alone=False)
        for python in (sys.executable, *pythons):
            self._add_folder(os.path.dirname(python), alone=False)
            self._add_program(python)
        for folder in env.get("PATH", "").split(":"):
            if folder.startswith("/"):
                self._add_folder(folder, alone=True)
        if env.get("JAVA_HOME", "").startswith("/"):
            self._add_folder(env["JAVA_HOME"] + "/bin", alone=False)

    def covers(self, path: str) -> bool:
        """A folder of no known layout shows its programs, and none of the folders in it."""
        whole = [tree for tree, known in self.shown.items() if known]
        if path in self.shown or any(within(path, tree) for tree in (*SYSTEM_TREES, *whole)):
            return True
        return os.path.dirname(path) in self.shown and not os.path.isdir(path)

    def _stores(self) -> list[str]:
        """Where a venv in the workspace finds its Python, and Python the user's own packages."""
        data = self._env.get("XDG_DATA_HOME") or f"{self._home}/.local/share"
        pyenv = self._env.get("PYENV_ROOT") or f"{self._home}/.pyenv"
        user_lib = f"{self._home}/.local/lib"
        self.relied_on.append(user_lib)
        return [
            self._env.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python",
            f"{pyenv}/versions",
            *(f"{user_lib}/{name}" for name in names(user_lib) if name.startswith("python3")),
        ]

    def _resolve(self, path: str) -> str | None:
        """The real path, unless the way there leads through a place that a jail can write."""
        links: dict[str, str] = {}
        try:
            real = self._stats.resolve(path, links)
        except OSError:
            return None
        if any(within(hop, place) for hop in (*links, real) for place in self._untrusted):
            return None
        if os.path.lexists(real):
            self.links |= links
        self.relied_on += links
        return real

    def _show(self, path: str, known: bool = True) -> None:
        real = self._resolve(path) if path.startswith("/") else None
        if real is None or self.covers(real) or within(self._home, real) or real in _SHARED_FOLDERS:
            return
        self.relied_on.append(real)
        if os.path.isdir(real) or os.path.isfile(real):
            self.shown = {
                p: was for p, was in self.shown.items() if not (known and within(p, real))
            }
            self.shown[real] = known

    def _add_folder(self, folder: str, *, alone: bool) -> bool:
        """Show the toolchain that holds `folder`. If there is none, `alone` shows the folder."""
        real = self._resolve(folder)
        if real is None or real in self._visited:
            return real is not None and self.covers(real)
        if not self.covers(real) and not self._add_layout(real):
            if not alone:
                return False
            self._show(real, known=False)
        self._visited.add(real)
        # The distribution's own links stay inside the system, and there are thousands of them.
        if real not in ("/usr/bin", "/usr/sbin", "/bin", "/sbin") and self.covers(real):
            self._follow_links(real)
        return True

    def _add_layout(self, folder: str) -> bool:
        prefix, name = os.path.split(folder)
        if name not in ("bin", "sbin", "shims", "condabin") or within(self._home, prefix):
            return False
        if prefix == os.path.realpath(f"{self._home}/.local"):
            return False  # it looks like a prefix, but `share` holds every program's data
        entries = set(names(prefix))
        if {"shims", "versions"} <= entries:  # pyenv, rbenv and the like
            self._show(prefix)
        elif "conda-meta" in entries:
            sysroots = {entry for entry in entries if "-conda-linux-" in entry}
            self._show_parts(prefix, entries, CONDA_PARTS | sysroots)
        elif "pyvenv.cfg" in entries:
            self._show_parts(prefix, entries, _PARTS)
            self._add_base_of(prefix)
        elif os.path.exists(f"{folder}/rustup"):  # credentials.toml lies beside this folder
            self._show(folder)
            self._show(self._env.get("RUSTUP_HOME") or f"{self._home}/.rustup")
        elif {"release", "lib"} <= entries or {"VERSION", "pkg", "src"} <= entries:  # a JDK, Go
            self._show(prefix)
        elif _holds_a_runtime(prefix):
            self._show_parts(prefix, entries, _PARTS)
        else:
            return False
        return True

    def _show_parts(self, prefix: str, entries: set[str], parts: frozenset[str]) -> None:
        self.relied_on.append(prefix)
        if entries <= parts:
            self._show(prefix)
        else:
            for name in sorted(entries & parts):
                self._show(f"{prefix}/{name}")

    def _add_base_of(self, venv: str) -> None:
        for line in os.fsdecode(self._stats.read(f"{venv}/pyvenv.cfg", 8192)).splitlines():
            key, _, value = line.partition("=")
            if key.strip() == "home" and value.strip().startswith("/"):
                self._add_folder(value.strip(), alone=False)

    def _follow_links(self, folder: str) -> None:
        """pipx, uv and hand-made links in a folder on PATH lead to toolchains elsewhere."""
        if folder in self.shown or within(folder, "/usr/local"):
            self.relied_on.append(folder)
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry, _ in zip(listing, range(_MAX_ENTRIES), strict=False)]
            links = [(entry.path, os.readlink(entry)) for entry in entries if entry.is_symlink()]
        except OSError:
            return
        in_venv = os.path.exists(f"{folder}/../pyvenv.cfg")  # an earlier jail may have made it
        for path, text in links:
            if "/" in text and not self.covers(os.path.normpath(os.path.join(folder, text))):
                self._add_program(path, alone=not in_venv)

    def _add_program(self, path: str, *, alone: bool = True) -> None:
        before = len(self.relied_on)
        real = self._resolve(path)
        del self.relied_on[before:]  # a change to the link shows in its folder, which is listed
        if (
            real is None
            or self.covers(real)
            or self._add_folder(os.path.dirname(real), alone=False)
        ):
            return
        status = self._stats.lstat(real)
        if alone and status and stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IXUSR:
            self._show(real)


def _holds_a_runtime(prefix: str) -> bool:
    """A Python (as built by pyenv or uv), a Node (nvm), a Rust or a Ruby installation."""
    for name in names(f"{prefix}/lib"):
        if name in ("node_modules", "rustlib", "ruby") or name.startswith(("python3", "pypy3")):
            return True
    return False
