"""Writing what was learnt as a policy file."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from jail import errors
from jail.learn.suggestion import KEYS, Suggestion
from jail.policy import Policy, stored
from jail.policy.keys import FORMAT
from jail.text import printable


def check_new(path: str) -> None:
    """Before the first run, so that no answer is given in vain."""
    if os.path.lexists(path):
        raise _refusal(path, "it exists; remove it, or build on it with --policy and a new name")
    if not os.access(os.path.dirname(path) or ".", os.W_OK | os.X_OK):
        raise _refusal(path, "its folder is missing or cannot be written; choose another file")


def write(path: str, policy: Policy, unreviewed: Sequence[Suggestion]) -> None:
    """The keys that `policy` was given, with the `unreviewed` suggestions as comments."""
    form = stored(policy)
    keys = {name: value for name, value in form["keys"].items() if name in form["given"]}
    lines = [f"format = {FORMAT}"]
    if unreviewed:
        lines.insert(0, "# Nobody has accepted the entries behind a #. Remove it to grant one.")
    for kind, key in KEYS.items():
        entries = [f"    {_toml(entry)}," for entry in keys.pop(key, ())]
        entries += [f"    # {_toml(each.target)}," for each in unreviewed if each.kind == kind]
        lines += [f"{key} = [", *entries, "]"] if entries else []
    lines += [f"{name} = {_toml(value)}" for name, value in keys.items()]
    try:
        data = "\n".join([*lines, ""]).encode()
        mode = 0o600 if policy.env else 0o666  # a variable's value may be private
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
    except UnicodeError:
        raise _refusal(path, "an option is not UTF-8, which TOML needs; leave it out") from None
    except OSError as error:
        raise _refusal(path, f"{error.strerror}; choose another file") from None


def _toml(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())}}}"
    # JSON's strings, numbers and booleans are TOML's, except that TOML has DEL escaped too.
    text = json.dumps("none" if value is None else value, ensure_ascii=False)
    return text.replace("\x7f", "\\u007f")


def _refusal(path: str, why: str) -> Exception:
    return errors.PolicyError(f"--output {printable(path)}: {why}")
