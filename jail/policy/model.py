"""The `Policy` class. Its keys are declared in keys.py."""

from __future__ import annotations

from jail.policy import storage
from jail.policy.keys import KEYS, NETWORK_KEYS, Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike
    from typing import Any


class Policy(Settings):
    """An immutable set of limits and permissions. docs/policy.md describes the keys."""

    _hash: int | None = None
    # If it comes from a command line: the parsed keys of its file, and the words of its flags.
    _typed: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None

    def __init__(self, /, **keys: Any) -> None:
        if keys:
            from jail.policy import build

            self.__dict__.update(build.state(self._given, keys))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Policy:
        """Read a TOML file. Relative paths in it start from its folder."""
        from jail.policy import build

        return from_state(build.state_of_file(path))

    def replace(self, /, **keys: Any) -> Policy:
        """A copy in which these keys are given anew."""
        from jail.policy import build

        return from_state(build.state(self._given, keys))

    def _values(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in KEYS])

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a policy is immutable; use policy.replace()")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Policy):
            return NotImplemented
        return self.__dict__ == other.__dict__ or self._values() == other._values()

    def __hash__(self) -> int:
        known = self._hash
        if known is None:
            known = self.__dict__["_hash"] = hash(self._values())
        return known

    def __getstate__(self) -> dict[str, Any]:
        # Strings hash differently in the process that will unpickle this.
        return self.__dict__ | {"_hash": None}

    def __repr__(self) -> str:
        shown = [f"{k}={v!r}" for k, v in storage.redacted(self).items() if k in self._given]
        return f"Policy({', '.join(shown)})"


def from_state(state: Mapping[str, Any]) -> Policy:
    policy = Policy()
    policy.__dict__.update(state)
    return policy


def given(policy: Policy) -> frozenset[str]:
    """The keys that were asked for by name. Two equal policies may differ in this."""
    return frozenset(policy._given)


def needs_gateway(policy: Policy) -> bool:
    """A budget alone does not: with no way out, there is no traffic to count."""
    return bool(policy.tools) or any(getattr(policy, name) for name in NETWORK_KEYS)


def restored(data: Mapping[str, Any], spare: Policy | None = None) -> Policy:
    """The policy that was stored. `spare` supplies the secrets and functions, which never are."""
    return from_state(storage.restored_state(data, spare or Policy()))
