"""The `pyjail` command: arguments in, text out."""

from __future__ import annotations

import sys

from jail import imports
from jail.host import platform

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    imports.finder.owns_process = True
    platform.fill_closed_streams()
    # `exec -- COMMAND` has no options to parse, and loading click would double its time.
    if sys.argv[1:3] == ["exec", "--"] and sys.argv[3:] and platform.is_supported():
        from jail.cli.execute import plain

        plain(sys.argv[3:])
    from jail.cli.group import run

    run()
