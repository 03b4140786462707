"""From the words of command-line flags to a policy. A flag that repeats adds to the file's list."""

from __future__ import annotations

from _collections_abc import Callable, Mapping

from jail import text
from jail.policy import build, conflicts
from jail.policy.checking import Invalid, is_none
from jail.policy.frozen import FrozenMap
from jail.policy.keys import KEYS, Key
from jail.policy.model import Policy, from_state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def repeats(key: Key) -> bool:
    return isinstance(key.default, tuple | Mapping) or key.name == "budget"


def argument(key: Key, words: list[str]) -> list[str] | str | bool:
    """What `from_flags` takes for a flag that was given, with these arguments in all."""
    if not key.metavar:
        return True
    return words if repeats(key) else words[-1]


def default_text(key: Key) -> str:
    """The default as it would be typed, or nothing where there is none."""
    if not key.default:
        return ""
    if isinstance(key.default, Mapping):
        return ", ".join(f"{name}={value}" for name, value in key.default.items())
    spell: Callable[[Any], str] = {"SIZE": text.size, "TIME": text.duration}.get(key.metavar, str)
    return spell(key.default)


def from_flags(words: Mapping[str, Any], file: str | None = None) -> Policy:
    """`words` holds, by key, the flag's argument, or all its arguments where it repeats."""
    mistakes = Invalid()
    given = {} if file is None else build.parse_file(file, mistakes)
    state = _with_words(dict(given), words, mistakes, file if mistakes.found else None)
    return from_state(state | {"_typed": (given, words)})


def amended(base: Policy, flags: Policy) -> Policy:
    """`base` under a command line: its file's keys replace, and then its repeating flags add."""
    replacing, words = flags._typed or (flags._given, {})
    return from_state(_with_words({**base._given, **replacing}, words, Invalid()))


def _with_words(
    given: dict[str, Any], words: Mapping[str, Any], mistakes: Invalid, file: str | None = None
) -> dict[str, Any]:
    """The attributes of a policy with these flags over `given`. An error names `file`."""
    for name, value in words.items():
        key = KEYS[name]
        with mistakes.at(key.flag):
            if name != "secrets":
                parsed = build.parse_value(key, _value(key, value))
                given[name] = build.combine(name, given.get(name), parsed)
    for word in words.get("secrets", ()):  # last, since it depends on the hosts allowed above
        with mistakes.at(KEYS["secrets"].flag):
            _add_secret(given, word)
    return build.checked_state(given, mistakes, file)


def _value(key: Key, words: Any) -> object:
    """What Python or TOML would give for these words."""
    if key.name == "http":
        return [_table_or(str, word) for word in words]
    if not repeats(key) or isinstance(key.default, tuple):
        return words
    if key.name == "budget" and len(words) == 1 and is_none(words[0]):
        return None
    if not all("=" in word for word in words):
        raise Invalid(f"expected {key.metavar}")
    pairs = dict(word.split("=", 1) for word in words)
    if key.name == "tools":
        return {name: _table_or(lambda w: {"command": w}, word) for name, word in pairs.items()}
    return pairs


def _table_or(shorthand: Callable[[str], object], word: str) -> object:
    if not word.lstrip().startswith("{"):
        return shorthand(word)
    from jail.policy import files

    return files.parse(f"table = {word}")["table"]


def _add_secret(given: dict[str, Any], word: str) -> None:
    from jail.policy import hosts, words
    from jail.policy.network import Secret

    name, at, spelling = word.partition("@")
    if not at or "=" in name:
        raise Invalid("expected NAME@HOST, with the value in the variable NAME")
    name, host = words.variable_name(name), hosts.pattern(spelling)
    policy = from_state(given)
    # Allowing a host again would lift the http rules that restrict it.
    if not any(map(host.overlaps, conflicts.reachable(policy))):
        given["allow_hosts"] = (*policy.allow_hosts, host)
    secret = policy.secrets.get(name, Secret(from_env=name))
    secret = secret._replace(hosts=tuple(dict.fromkeys((*secret.hosts, host))))
    given["secrets"] = FrozenMap({**policy.secrets, name: secret})
