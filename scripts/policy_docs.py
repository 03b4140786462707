"""Rewrite the table of keys in docs/policy.md from their declarations in jail/policy/keys.py."""

from __future__ import annotations

import re
from pathlib import Path

from jail.policy.flags import default_text
from jail.policy.keys import KEYS, Key

PAGE = Path(__file__).resolve().parent.parent / "docs" / "policy.md"
HEAD = "| key | flag | default | meaning |\n|---|---|---|---|\n"


def row(key: Key) -> str:
    default = f"`{default_text(key)}`" if key.default else ""
    meaning = key.help
    if not isinstance(key.parser, str):
        meaning += f" One of {', '.join(f'`{word}`' for word in key.parser)}."
    flag = f"{key.flag} {key.metavar}".strip()
    return f"| `{key.name}` | `{flag}` | {default} | {meaning} |\n"


def updated(page: str) -> str:
    table = HEAD + "".join(map(row, KEYS.values()))
    before, after = re.split(re.escape(HEAD) + r"(?:\|.*\n)*", page)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
