"""The exceptions for traffic that the gateway refuses, or cannot deliver."""

from __future__ import annotations


class Refusal(Exception):
    """The message is shown to the jail and recorded, so it never quotes a secret or a server.

    `cause` is the stable word in the event; `status` is the answer where the client speaks HTTP.
    """

    def __init__(self, cause: str, message: str, status: int = 403, retry_after: int = 0) -> None:
        super().__init__(message)
        self.cause = cause
        self.status = status
        self.retry_after = retry_after


def malformed(message: str, status: int = 400) -> Refusal:
    return Refusal("malformed", message, status)


class Unreachable(Exception):
    """The policy allowed it, but the other side failed. The message is as safe as a refusal's."""


class Unanswered(Unreachable):
    """The server hung up on a request without sending a byte."""
