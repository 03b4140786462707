"""A cache in memory that cannot grow without limit."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Key = TypeVar("Key")
    Value = TypeVar("Value")


class BoundedCache(dict["Key", "Value"]):
    """A dict that empties itself when a new key would take it past `capacity` entries.

    Evicting by age would slow every read, and would need a lock that a fork could leave held.
    Another thread may empty the cache at any time, so read it with one call of `get`.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= self._capacity and key not in self:
            self.clear()
        super().__setitem__(key, value)
