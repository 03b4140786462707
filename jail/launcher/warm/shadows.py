"""Whether a new interpreter would import a file of the job's in place of a preloaded module."""

from __future__ import annotations

import os
import sys
from importlib.machinery import all_suffixes

_SUFFIXES = all_suffixes()


class Shadows:
    def __init__(self, preloaded: set[str]) -> None:
        """`preloaded` has the modules that a new interpreter has not imported when it starts."""
        self._names = {name for name in preloaded if "." not in name and _is_from_path(name)}

    def fall_on(self, first: str | None, python_path: list[str]) -> bool:
        """`first` is the folder for `sys.path[0]`, which is added only after `site` has run."""
        if first and self._names and _holds_any(first, self._names):
            return True
        return any(_holds_any(folder, self._names | {"sitecustomize"}) for folder in python_path)


def _is_from_path(name: str) -> bool:
    """Built-in and frozen modules are found before any folder is looked at."""
    spec = getattr(sys.modules[name], "__spec__", None)
    return spec is not None and getattr(spec, "origin", "frozen") not in ("built-in", "frozen")


def _holds_any(folder: str, names: set[str]) -> bool:
    try:
        listed = {entry.partition(".")[0] for entry in os.listdir(folder)}
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # a zip archive may hold anything
    return any(
        os.path.isfile(f"{folder}/{name}{inside}{suffix}")
        for name in listed & names
        for inside in ("", "/__init__")
        for suffix in _SUFFIXES
    )
