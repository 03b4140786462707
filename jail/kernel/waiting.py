"""Waiting for a helper, within bounds."""

import select

GRACE = 2.0  # seconds that a helper gets to end a run before we end the helper
_LONGEST = 24 * 86400  # poll takes no more


def is_readable(fd: int, seconds: float = 0) -> bool:
    """A pidfd is readable once its process has ended."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(min(max(seconds, 0), _LONGEST) * 1000))
