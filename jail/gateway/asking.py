"""`ask_hosts`: a connection to a host that is not allowed waits for the caller's answer."""

from __future__ import annotations

import asyncio

from jail.gateway import addresses, loop
from jail.gateway.link import Link
from jail.gateway.refusal import Refusal
from jail.gateway.routes import Destination
from jail.policy import hosts
from jail.policy.checking import Invalid
from jail.policy.network import WEB_PORTS, HostPattern

MAX_QUESTIONS = 20


def can_ask_about(name: str) -> bool:
    """Only a plain domain name. `dial` takes an address or `localhost` for the policy's choice."""
    if addresses.parse(name) or name.rpartition(".")[2] in ("localhost", "arpa"):
        return False
    try:
        return hosts.pattern(name).name == name
    except Invalid:
        return False


class HostApprovals:
    """One jail's answers. A yes counts as the `allow_hosts` entry that the question shows."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._answers: dict[HostPattern, bool] = {}
        self._questions = 0
        self._asking = asyncio.Lock()

    async def require(self, destination: Destination) -> None:
        """Raises Refusal unless the destination is approved."""
        name, port = destination
        host = HostPattern(name, WEB_PORTS if port in WEB_PORTS else (port,))
        if host not in self._answers:
            async with self._asking:
                if host not in self._answers:
                    self._answers[host] = await self._ask(host)
        if not self._answers[host]:
            raise Refusal("approval", "the policy does not allow this host, nor was it approved")

    async def _ask(self, host: HostPattern) -> bool:
        """Raises Refusal where there is no answer, so that a later connection may still get one."""
        if self._questions >= MAX_QUESTIONS:
            self._link.record("limit", "questions", False)
            raise Refusal("unlisted", f"this jail has already asked about {MAX_QUESTIONS} hosts")
        self._questions += 1
        reasons = (
            "a program is connecting to this host, which the policy does not allow",
            "once allowed, the host can be sent whatever the jail can read",
        )
        answer: bool | None = None
        try:
            answer = await loop.in_thread(self._link.approve, "host", str(host), reasons)
        except Exception as error:
            why = f"asking about this host failed ({type(error).__name__})"
            raise Refusal("approval", why) from None
        finally:  # the jail may end first
            self._link.record("approval", str(host), bool(answer), answered=answer is not None)
        if answer is None:
            self._questions -= 1
            raise Refusal(
                "unlisted", "the policy does not allow this host, and nobody can be asked"
            )
        return answer
