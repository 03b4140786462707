"""The exception classes. Inside the package, reach them through `jail.errors`."""

from __future__ import annotations

from subprocess import SubprocessError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.receipt import Receipt


class JailError(SubprocessError):
    """pyjail itself failed or refused. The message says what, why, and what to do next."""

    receipt: Receipt | None = None


class PolicyError(JailError):
    """A setting is wrong."""


class UnavailableError(JailError):
    """This host cannot keep what the policy promises."""


class RefusedError(JailError):
    """The risk score, an approval or a budget stopped the run."""


class ConflictError(JailError):
    """Changes cannot be applied, or a sandbox is busy."""
