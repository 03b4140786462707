"""Reads a profile in the OCI/Docker JSON format, for a jail that holds no capabilities."""

from __future__ import annotations

import errno
import json
import re
from typing import Any, NamedTuple

from jail.seccomp.rules import ACTIONS, ERRNO, U64, Condition, Machine, Rule

MAX_RULES = 20_000  # one for each name in each entry; Docker's own profile has about 450
MAX_CONDITIONS = 2_000  # more could not fit in the kernel's 4096 instructions
_MAX_ERRNO = 4095
_OPS = {f"SCMP_CMP_{op}": op for op in ("EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ")}

# A misspelt key would silently drop a restriction, so only these are accepted.
_IGNORED_KEYS = "architectures archMap flags listenerPath listenerMetadata"
_PROFILE_KEYS = f"defaultAction defaultErrnoRet defaultErrno syscalls {_IGNORED_KEYS}"
_ENTRY_KEYS = "names name action errnoRet errno args includes excludes"


class ProfileError(ValueError):
    """What is wrong with a profile, without the profile's name."""


class Profile(NamedTuple):
    default: Rule
    rules: dict[str, list[Rule]]  # by call name, in the file's order


def parse(text: bytes, machine: Machine, release: str) -> Profile:
    """The rules that apply on this machine and kernel release."""
    top = _object(_decode(text), "the top level", _PROFILE_KEYS)
    default = Rule(_action(top, "", "defaultAction", "defaultErrno"))
    kernel = _version(release, "the kernel's release")
    rules: dict[str, list[Rule]] = {}
    rule_count = condition_count = 0
    for place, item in enumerate(_list(top, "", "syscalls")):
        entry = _object(item, f"syscalls[{place}]", _ENTRY_KEYS)
        where = f"syscalls[{place}]."
        names, alternatives = _names(entry, where), _rules(entry, where)
        rule_count += len(names) * len(alternatives)
        condition_count += len(names) * len(entry.get("args", ()))
        if rule_count > MAX_RULES or condition_count > MAX_CONDITIONS:
            raise ProfileError(
                f"more than {MAX_RULES} rules or {MAX_CONDITIONS} argument tests; use fewer"
            )
        if _applies(entry, where, machine, kernel):
            for name in names:
                rules.setdefault(name, []).extend(alternatives)
    return Profile(default, rules)


def _decode(text: bytes) -> object:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ProfileError:
        raise
    except json.JSONDecodeError as error:
        raise ProfileError(f"not JSON ({error.msg}); fix line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise ProfileError("not JSON that can be read; give a profile in Docker's format") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ProfileError(f"the key {_show(key)} appears twice in one object; keep one")
        found[key] = value
    return found


def _names(entry: dict[str, Any], where: str) -> list[str]:
    if ("name" in entry) == ("names" in entry):
        raise ProfileError(f'{where[:-1]} needs "names" or "name"; give exactly one')
    return _strings(entry if "names" in entry else {"names": [entry["name"]]}, where, "names")


def _rules(entry: dict[str, Any], where: str) -> list[Rule]:
    action = _action(entry, where, "action", "errno")
    quiet = action == ERRNO | errno.ENOSYS
    conditions = tuple(
        _condition(item, f"{where}args[{place}]")
        for place, item in enumerate(_list(entry, where, "args"))
    )
    if len({condition.arg for condition in conditions}) < len(conditions):
        # As in runc: once an entry tests one argument twice, any one of its tests is enough.
        return [Rule(action, (condition,), quiet) for condition in conditions]
    return [Rule(action, conditions, quiet)]


def _action(holder: dict[str, Any], where: str, key: str, errno_key: str) -> int:
    action: int = _choice(holder.get(key), where + key, ACTIONS)
    if action != ERRNO:
        return action
    if name := holder.get(errno_key):  # Podman's spelling: a name, or a number in a string
        number = vars(errno).get(name) if isinstance(name, str) else None
        if isinstance(name, str) and re.fullmatch(r"[0-9]{1,10}", name):
            number = _number(int(name), where + errno_key, _MAX_ERRNO)
        if not isinstance(number, int):
            raise _expected(where + errno_key, name, 'a name such as "EPERM" or a number as "38"')
    else:
        number = holder.get(errno_key + "Ret", errno.EPERM)
    return ERRNO | _number(number, f"{where}{errno_key}Ret", _MAX_ERRNO)


def _condition(item: object, where: str) -> Condition:
    test = _object(item, where, "index op value valueTwo")
    arg = _number(test.get("index", 0), f"{where}.index", 5)
    op = _choice(test.get("op"), f"{where}.op", _OPS)
    value = _number(test.get("value", 0), f"{where}.value", U64)
    second = _number(test.get("valueTwo", 0), f"{where}.valueTwo", U64)
    if op == "MASKED_EQ":
        return Condition(arg, "EQ", second & value, mask=value)
    return Condition(arg, op, value)


def _applies(entry: dict[str, Any], where: str, machine: Machine, kernel: tuple[int, int]) -> bool:
    includes = _facts(entry.get("includes", {}), where + "includes", machine, kernel)
    excludes = _facts(entry.get("excludes", {}), where + "excludes", machine, kernel)
    return all(includes) and not any(excludes)


def _facts(item: object, where: str, machine: Machine, kernel: tuple[int, int]) -> list[bool]:
    """Whether the jail meets each thing that an `includes` or `excludes` object asks about."""
    asked = _object(item, where, "caps arches minKernel")
    facts = []
    if _strings(asked, where + ".", "caps"):
        facts.append(False)
    if arches := _strings(asked, where + ".", "arches"):
        ours = (machine.go_name, machine.oci_name, machine.oci_name[len("SCMP_ARCH_") :].lower())
        facts.append(any(arch in ours for arch in arches))
    if asked.get("minKernel", "") != "":
        facts.append(kernel >= _version(asked["minKernel"], where + ".minKernel"))
    return facts


def _version(value: object, where: str) -> tuple[int, int]:
    match = re.match(r"(\d{1,4})\.(\d{1,4})", value) if isinstance(value, str) else None
    if not match:
        raise _expected(where, value, 'a version such as "5.8"')
    return int(match[1]), int(match[2])


def _object(value: object, where: str, keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _expected(where, value, "an object")
    allowed = [*keys.split(), "comment"]
    for key in value:
        if key not in allowed:
            raise ProfileError(f"unknown key {_show(key)} in {where}; use {', '.join(allowed)}")
    return {key: item for key, item in value.items() if item is not None}  # Go writes nulls


def _list(holder: dict[str, Any], where: str, key: str) -> list[Any]:
    value = holder.get(key, [])
    if not isinstance(value, list):
        raise _expected(where + key, value, "a list")
    return value


def _strings(holder: dict[str, Any], where: str, key: str) -> list[str]:
    values = _list(holder, where, key)
    for place, value in enumerate(values):
        if not isinstance(value, str):
            raise _expected(f"{where}{key}[{place}]", value, "a string")
    return values


def _number(value: object, where: str, highest: int) -> int:
    if type(value) is not int or not 0 <= value <= highest:
        raise _expected(where, value, f"a whole number from 0 to {highest}")
    return value


def _choice(value: object, where: str, choices: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise _expected(where, value, "one of " + ", ".join(choices))
    return choices[value]


def _expected(where: str, value: object, wanted: str) -> ProfileError:
    return ProfileError(f"{where} is {_show(value)}; make it {wanted}")


def _show(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return "missing" if value is None else json.dumps(value)[:60]
