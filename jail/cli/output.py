"""pyjail's own messages and exit statuses, as distinct from the program's."""

from __future__ import annotations

import _signal
import os
import sys

from jail import errors
from jail.text import RESET_ATTRIBUTES, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TIME_LIMIT, FAILED, CANNOT_RUN, NOT_FOUND = 124, 125, 126, 127


def say(message: str) -> None:
    """Standard output belongs to the program, so this goes to standard error."""
    try:
        if sys.stderr:
            reset = RESET_ATTRIBUTES if sys.stderr.isatty() else ""
            print(f"{reset}pyjail: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        pass  # the reader has gone


def exit_status(command: Callable[[], object]) -> int:
    """Call `command` for its status. An error that it raises becomes one line and a status."""
    try:
        status = command()
    except KeyboardInterrupt:
        return 128 + int(_signal.SIGINT)
    except BrokenPipeError:
        return reader_has_gone()
    except (errors.JailError, OSError) as error:
        say(str(error))
        return FAILED
    return status if isinstance(status, int) else 0


def reader_has_gone() -> int:
    """Return the status of a program killed by SIGPIPE, and keep the flush at exit from failing."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return 128 + int(_signal.SIGPIPE)


def shell_quote(path: str) -> str:
    import shlex  # it imports re, which most runs do without

    return printable(shlex.quote(path))


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2))
