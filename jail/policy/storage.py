"""A policy as plain data for JSON: without its private values, or whole enough to use again."""

from __future__ import annotations

from jail import errors
from jail.policy.keys import FORMAT, KEYS, Settings, settings
from jail.record import Record
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

REMOVED = "<removed>"
_NEVER_STORED = (("secrets", "value"), ("tools", "function"))


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if not isinstance(value, Record):
        return value
    if "__str__" in vars(type(value)):  # hosts, ports and rates are written as one string
        return str(value)
    return {name: _plain(item) for name, item in vars(value).items() if item not in (None, ())}


def _keys(policy: Settings) -> dict[str, Any]:
    keys = {name: _plain(getattr(policy, name)) for name in KEYS}
    if policy.budget:  # a cap that was lifted must say so, or the preset would supply it again
        keys["budget"] = dict(vars(policy.budget))
    for key, field in _NEVER_STORED:
        for entry in keys[key].values():
            if field in entry:
                entry[field] = REMOVED
    return keys


def redacted(policy: Settings) -> dict[str, Any]:
    """Every key, for the receipt. Variables and secrets lose their values, and mocks their text."""
    keys = _keys(policy)
    keys["env"] = [f"{e.partition('=')[0]}={REMOVED}" if "=" in e else e for e in policy.env]
    for rule in keys["http"]:
        if "mock" in rule:
            rule["mock"] = {"status": rule["mock"]["status"]}
    for tool in keys["tools"].values():
        if "mock" in tool:
            tool["mock"] = REMOVED
    return keys


def stored(policy: Settings) -> dict[str, Any]:
    """All that `restored` needs, except a secret's literal value and a tool's function.

    Defaults are written out too, so that a release with other defaults restores the same policy.
    """
    return {"format": FORMAT, "keys": _keys(policy), "given": sorted(policy._given)}


def restored_state(data: Mapping[str, Any], spare: Settings) -> dict[str, Any]:
    """The attributes of a stored policy, with its secret values and functions from `spare`."""
    from jail.policy import build, files
    from jail.policy.checking import Invalid

    mistakes = Invalid()
    try:
        with mistakes.at(""):
            files.check_format(data["format"])
            keys, asked = _filled(data["keys"], spare), {*data["given"]}
            parsed = build.parse(keys, mistakes)
    except (AttributeError, KeyError, TypeError, ValueError):
        mistakes.add("", "is damaged, so give the policy again")
    if mistakes.found:
        raise mistakes.error("bad stored policy")
    whole = settings(build.checked_state(parsed, mistakes))
    supplied = settings(build.state({}, {"preset": whole.preset}))
    asked |= {name for name in KEYS if getattr(whole, name) != getattr(supplied, name)}
    return build.checked_state({k: v for k, v in parsed.items() if k in asked}, mistakes)


def _filled(keys: Mapping[str, Any], spare: Settings) -> dict[str, Any]:
    filled, missing = dict(keys), []
    for key, field in _NEVER_STORED:
        entries = filled[key] = dict(keys.get(key, {}))
        for name in [name for name, entry in entries.items() if field in entry]:
            found = getattr(getattr(spare, key).get(name), field, None)
            entries[name] = entries[name] | {field: found}
            if found is None:
                missing.append(f"{key}.{name}.{field}")
    if missing:
        raise errors.PolicyError(
            printable(f"the stored policy lacks {', '.join(missing)}: secret values and Python ")
            + "functions are never stored, so give the policy again from Python"
        )
    return filled
