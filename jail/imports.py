"""Keeps what pyjail imports from coming out of a workspace.

Most of pyjail is imported on first use, and `sys.path` often leads into a workspace: through `''`,
the script's folder or PYTHONPATH. A `tree_sitter.py` or `selectors.py` there would run on the host.
Which folders are workspaces is not known until after those imports, so the finder here lists what
may be searched: the folders of the running Python itself. It steps in only for an import that
pyjail causes, directly or through a library, and leaves the caller's own imports as they were.

This module is loaded before it can protect anything. So it imports only what is built into Python,
which `__future__` is not.
"""

import _thread
import os
import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType


def _installed_folders() -> tuple[str, ...]:
    """The path prefixes of the standard library and site-packages, even inside a workspace."""
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}
    starts = [f"{prefix}/{lib}/python" for prefix in prefixes for lib in {"lib", sys.platlibdir}]
    starts = [start.replace("//", "/") for start in starts]
    folders = [getattr(sys, "_stdlib_dir", None)]
    if site := sys.modules.get("site"):
        folders += [*site.getsitepackages(), site.ENABLE_USER_SITE and site.USER_SITE]
    return (*starts, *(os.path.join(folder, "") for folder in folders if folder))


def outside(entries: "Iterable[str]", *folders: str) -> list[str]:
    """The absolute entries of a search path that neither lie in nor lead into `folders`."""
    starts = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)

    def leads_inside(path: str) -> bool:
        parent = os.path.dirname(path)  # a link inside may point out today, and anywhere tomorrow
        is_inside = os.path.join(os.path.realpath(path), "").startswith(starts)
        return is_inside or (parent != path and leads_inside(parent))

    return [entry for entry in entries if os.path.isabs(entry) and not leads_inside(entry)]


class _Finder:
    """Comes just before Python's own search of `sys.path`."""

    def __init__(self) -> None:
        self.owns_process = False  # set by the `pyjail` command, which runs no code of a caller's
        self._installed = _installed_folders()
        self._home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        self._elsewhere: set[str] = set()  # our dependencies that lie in no installed folder
        self._first_thread = _thread.get_ident()

    def find_spec(
        self, name: str, path: object = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if path is not None:  # a submodule is looked for in its package alone
            return None
        frame: FrameType | None = sys._getframe().f_back
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if not self._is_for_us(name, frame):
            return None
        entries = [entry for entry in sys.path if isinstance(entry, str)]
        installed = [entry for entry in entries if self._is_installed(entry)]
        if spec := PathFinder.find_spec(name, installed, target):
            return spec
        # A module that an installed library fails to find is optional, as `org` is for `pickle`.
        is_needed = frame and (_package(frame) == "jail" or _package(frame) in self._elsewhere)
        if is_needed and name not in sys.stdlib_module_names:
            if spec := PathFinder.find_spec(name, self._other_folders(entries), target):
                self._elsewhere.add(name)
                return spec
        if PathFinder.find_spec(name, entries, target):
            message = f"No module named {name!r} outside the folders that may be a workspace"
            raise ModuleNotFoundError(message, name=name)
        return None

    def _is_for_us(self, name: str, frame: "FrameType | None") -> bool:
        """Whether pyjail caused this import, judged by the innermost frame outside a library."""
        while frame:
            if (package := _package(frame)) == "jail":
                return True
            file = str(frame.f_globals.get("__file__") or "")
            is_frozen = frame.f_code.co_filename.startswith("<frozen ")
            if not (is_frozen or package in self._elsewhere or self._is_installed(file)):
                return False
            frame = frame.f_back
        # Only libraries, as in a thread that looks up a host name for the gateway.
        is_worker = _thread.get_ident() != self._first_thread
        return self.owns_process or (is_worker and name in sys.stdlib_module_names)

    def _is_installed(self, path: str) -> bool:
        return f"{path}/".startswith(self._installed) and "/../" not in f"{path}/"

    def _other_folders(self, entries: list[str]) -> list[str]:
        """For dependencies that `pip install --target`, Nix or the like has put on the path."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        try:
            folders = [os.getcwd(), *([os.path.dirname(os.path.abspath(script))] if script else [])]
        except FileNotFoundError:
            folders = []
        return [*outside(entries, *(folder for folder in folders if folder != "/")), self._home]


def _package(frame: "FrameType") -> str:
    """`__package__` first, because `python -m jail` names its module `__main__`."""
    names = frame.f_globals
    return str(names.get("__package__") or names.get("__name__")).partition(".")[0]


finder = _Finder()
_finders: list[object] = [*sys.meta_path]
sys.meta_path.insert(_finders.index(PathFinder) if PathFinder in _finders else 0, finder)
