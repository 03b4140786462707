"""From keys as people write them to a policy's attributes: parse, lay over the preset, check."""

from __future__ import annotations

import os
from _collections_abc import Mapping

from jail.policy import conflicts, paths
from jail.policy.checking import Invalid, brief, choice, known_name, suggestion
from jail.policy.frozen import FrozenMap
from jail.policy.keys import KEYS, Key, Settings, settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SEE_DOCS = "see docs/policy.md for the keys"
_presets: dict[str, dict[str, Any]] = {}


def state(given: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a policy in which `keys` override the already parsed `given`."""
    mistakes = Invalid()
    return checked_state({**given, **parse(keys, mistakes)}, mistakes)


def state_of_file(file: object) -> dict[str, Any]:
    mistakes = Invalid()
    return checked_state(parse_file(file, mistakes), mistakes, file)


def parse(keys: Mapping[str, Any], mistakes: Invalid, folder: str | None = None) -> dict[str, Any]:
    """The keys that are right, in their normal form. The others go to `mistakes`."""
    parsed = {}
    for spelling, value in keys.items():
        with mistakes.at(brief(str(spelling))):
            if folder is None and spelling not in KEYS:
                raise Invalid(f"unknown key, {suggestion(str(spelling), KEYS, _SEE_DOCS)}")
            name = known_name(spelling, KEYS, _SEE_DOCS)
            if name in parsed:
                raise Invalid("is given twice")
            parsed[name] = parse_value(KEYS[name], value, folder)
    return parsed


def parse_value(key: Key, value: object, folder: str | None = None) -> Any:
    if isinstance(key.parser, str):
        module, function = key.parser.split(".")
        return getattr(__import__(f"jail.policy.{module}", fromlist=[function]), function)(
            value, folder
        )
    word = choice("none" if value is None and "none" in key.parser else value, key.parser)
    return None if word == "none" and key.default is None else word


def parse_file(file: object, mistakes: Invalid) -> dict[str, Any]:
    from jail.policy import files

    with mistakes.at(""):
        keys, folder = files.read(paths.absolute(file, None))
        return parse(keys, mistakes, folder)
    return {}


def preset(name: str) -> dict[str, Any]:
    if name in _presets:
        return _presets[name]
    mistakes = Invalid()
    keys = parse_file(os.path.join(os.path.dirname(__file__), "presets", f"{name}.toml"), mistakes)
    if mistakes.found:
        raise mistakes.error(f"reinstall pyjail, whose preset {name} is damaged")
    return _presets.setdefault(name, keys)


def combine(name: str, old: Any, new: Any) -> Any:
    """`new` added to `old` where the key holds a list or a table, and otherwise in its place."""
    if isinstance(old, Mapping):
        return FrozenMap({**old, **new})
    if isinstance(old, tuple):
        return parse_value(KEYS[name], old + new)
    return new


def checked_state(
    given: Mapping[str, Any], mistakes: Invalid, file: object = None
) -> dict[str, Any]:
    """Lay parsed keys over their preset, or raise one `PolicyError` for all that is wrong."""
    name = given.get("preset", "default")
    supplied = {} if name == "default" else preset(name)  # spares most callers the TOML parser
    values = {**supplied, **given, "_given": FrozenMap(given)}
    if "rlimits" in values:
        values["rlimits"] = combine("rlimits", Settings.rlimits, values["rlimits"])
    if "budget" in values:
        from jail.policy.network import Budget

        budget = Budget(**{**supplied.get("budget", {}), **values["budget"]})
        values["budget"] = None if budget == Budget() else budget
    # A key that failed to parse is missing here, which must not be reported as a second mistake.
    hosts_lost = any(
        not place or place.lstrip("-").lower().startswith(("allow", "http"))
        for place, _ in mistakes.found
    )
    if values.get("secrets") and not hosts_lost:
        values["secrets"] = conflicts.aim_secrets(settings(values), mistakes)
    for place, why in conflicts.find(settings(values), supplied):
        mistakes.add(place, why)
    if mistakes.found:
        named = isinstance(file, str | os.PathLike)
        raise mistakes.error(f"bad policy {file}" if named else "bad policy")
    return values
