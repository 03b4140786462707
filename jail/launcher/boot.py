"""How a launcher's interpreter is started. The caller imports this too, so it stays tiny."""

from __future__ import annotations

import sys

CHANNEL_FD = 3
CALLER_FD = 4  # a pidfd
SUPERVISOR_FD = 5

# The package is found by its own path: its parent on sys.path could shadow the standard library,
# and so could the current folder, which `-c` puts there for a warm interpreter.
_CODE = """\
import sys
sys.path[:] = filter(None, sys.path)
sys.modules["jail"] = type(sys)("jail")
sys.modules["jail"].__path__ = [sys.argv[1]]
from jail.launcher.main import main
main(*sys.argv[2:])
"""


def command(python: str, *args: str, isolated: bool) -> list[str]:
    """The command line that runs `main.main(*args)` under `python`."""
    flags = ["-I", "-S"] if isolated else []
    if sys.dont_write_bytecode and isolated:
        flags.append("-B")
    return [python, *flags, "-c", _CODE, __file__.rsplit("/", 2)[0], *args]
