"""`pyjail doctor`."""

from __future__ import annotations

import click

from jail.cli.options import json_option
from jail.cli.output import print_json
from jail.doctor import checks
from jail.text import printable

_MARKS = {checks.OK: "ok", checks.ABSENT: "no", checks.FAILED: "FAIL"}
_FORMAT = 1


@click.command()
@json_option("Print the checks as JSON.")
def doctor(as_json: bool) -> int:
    """Try each feature on this host, and give the fix for what fails.

    The status is 1 if a default run cannot work, and 0 otherwise. No receipt is stored.

    \b
    Examples:
      pyjail doctor
      pyjail doctor --json
    """
    found: list[checks.Check] = []
    for check in checks.examine():
        if not as_json:
            _show(check, is_repeat=any(check.fix == earlier.fix for earlier in found))
        found.append(check)
    works = all(check.status != checks.FAILED for check in found)
    if as_json:
        rows = [check._asdict() for check in found]
        print_json({"format": _FORMAT, "works": works, "checks": rows})
    else:
        print("A default run works." if works else "A default run cannot work.")
    return 0 if works else 1


def _show(check: checks.Check, *, is_repeat: bool) -> None:
    line = f"{_MARKS[check.status]:<5}{check.name:<16}{check.detail}"
    if check.fix:
        line += "; fix as above" if is_repeat else f"; {check.fix}"
    print(printable(line), flush=True)
    if check.recipe and not is_repeat:
        print(*check.recipe, sep="\n")  # not indented, so that they can be pasted
