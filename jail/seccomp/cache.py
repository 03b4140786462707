"""The landlock runner's way to the disk cache, until it calls `jail.seccomp.cached`."""

from __future__ import annotations

from jail import seccomp
from jail.host import cache, listener

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def key(text: bytes, *options: object) -> object:
    listener.require("the landlock runner", "use --runner jail")
    return text, options, seccomp._COMPILER


def fetch(key: object) -> Any:
    return cache.fetch("seccomp", key)


def store(key: object, value: Any, library: str) -> None:
    cache.store("seccomp", key, value, (library,))
