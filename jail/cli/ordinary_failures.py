"""Telling from a command's words that its status is an answer, and no sign of a missing file."""

from __future__ import annotations

import os

_ANSWERS_WITH_1 = frozenset(
    "false test [ grep egrep fgrep rg diff cmp expr pgrep"
    " pytest py.test unittest jest vitest mocha rspec phpunit bats ruff mypy flake8 eslint".split()
)
_TEST_TARGETS = frozenset("make npm pnpm yarn bun cargo go mvn gradle gradlew dotnet".split())
_RUNS_THE_REST = (("uv", "run"), ("poetry", "run"), ("npx",), ("env",))
_SHELLS = ("sh", "bash", "dash", "zsh")
_NOT_STARTED = (126, 127)


def is_ordinary(argv: list[str], status: int) -> bool:
    if not argv or status in _NOT_STARTED:
        return False
    name, rest = os.path.basename(argv[0]), argv[1:]
    for prefix in _RUNS_THE_REST:
        if (name, *rest[: len(prefix) - 1]) == prefix:
            return is_ordinary(argv[len(prefix) :], status)
    if name.startswith("python") and rest[:1] == ["-m"]:
        return is_ordinary(rest[1:], status)
    if len(rest) > 1 and rest[0] in ("-c", "-e"):
        last = rest[1].strip().rstrip(";").replace("\n", ";").rpartition(";")[2].strip()
        if last.endswith((f"exit({status})", f"Exit({status})")) or last == f"exit {status}":
            return True
        if name in _SHELLS:  # with `&&` or `||`, an earlier command may have set the status
            return "&&" not in last and "|" not in last and is_ordinary(last.split(), status)
    if name in _TEST_TARGETS:
        return rest[:1] == ["test"] or rest[:2] == ["run", "test"]
    return status == 1 and name in _ANSWERS_WITH_1
