"""Wording a failure to read the state folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jail import errors
from jail.host.state import state_path
from jail.text import printable


@contextmanager
def state_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None:  # from printing, such as a closed pipe
            raise
        raise errors.UnavailableError(
            printable(
                f"cannot read {error.filename}: {error.strerror}; "
                f"check the state folder {state_path()}, or set PYJAIL_HOME"
            )
        ) from error
