"""What to say when an adapter's framework is not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Put the framework's imports in this block. A version that is too old fails the same way."""
    try:
        yield
    except ImportError as error:
        # The project's name on a package index belongs to somebody else.
        raise ImportError(
            f"the {extra} extra is missing or too old (cannot import {error.name});"
            f" in a clone of pyjail, run: pip install '.[{extra}]'",
            name=error.name,
        ) from None
