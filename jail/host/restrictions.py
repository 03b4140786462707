"""Why this host refused a namespace, and the exact fix."""

from __future__ import annotations

import os


def explain(what: str, code: int, step: str) -> str:
    return f"cannot {what}: {os.strerror(code)}; run `pyjail doctor`"
