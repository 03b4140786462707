"""Rate limits, as sliding windows. Used only on the loop's thread."""

from __future__ import annotations

import math
import time
from collections import deque

from jail.gateway.refusal import Refusal
from jail.policy.network import Rate


class Window:
    """No stretch of `rate.seconds` ever holds more than `rate.count` uses."""

    def __init__(self, rate: Rate | None, owner: str) -> None:
        self._rate = rate
        self._owner = owner
        self._uses: deque[float] = deque(maxlen=rate.count if rate else 0)

    def check(self) -> None:
        if self._rate and len(self._uses) == self._rate.count:
            wait = self._uses[0] + self._rate.seconds - time.monotonic()
            if wait > 0:
                message = f"{self._owner} is limited to {self._rate}"
                raise Refusal("rate", message, 429, math.ceil(wait))

    def use(self) -> None:
        self._uses.append(time.monotonic())
