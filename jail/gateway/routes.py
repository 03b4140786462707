"""What the policy permits: which ports of a name, and which rule for a request. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jail.gateway import paths
from jail.gateway.rates import Window
from jail.gateway.refusal import Refusal, malformed
from jail.policy import Policy
from jail.policy.network import HostPattern, HttpRule

# These count as one host, so that a rule for one spelling cannot be dodged through another.
LOCALHOST = ("localhost", "127.0.0.1", "::1")
_RULES_NAMED = 5


class Destination(NamedTuple):
    name: str
    port: int

    def __str__(self) -> str:
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"

    @property
    def spellings(self) -> tuple[str, ...]:
        return LOCALHOST if self.name in LOCALHOST else (self.name,)

    def among(self, patterns: Iterable[HostPattern]) -> bool:
        return any(host.matches(name, self.port) for host in patterns for name in self.spellings)


class Rule:
    """An http rule, with the state of its rate."""

    def __init__(self, given: HttpRule) -> None:
        self.given = given
        self.name = f"{','.join(given.methods)} {given.host}{given.path}".strip()
        self.window = Window(given.rate, f"the http rule '{self.name}'")
        path, mark, query = given.path.partition("?")
        self._path = paths.encoded(path)
        self._query = (
            paths.escaped(query.encode(errors="replace").decode("latin-1")) if mark else "*"
        )

    def matches(self, method: str, path: str, query: str, read: Callable[[str], str]) -> bool:
        return (
            method in (self.given.methods or (method,))
            and paths.matches(read(self._path), read(path))
            and paths.matches(self._query, query)
        )


class Routes:
    def __init__(self, policy: Policy, parent: Routes | None = None) -> None:
        shared = {rule.given: rule for rule in parent._rules} if parent else {}
        self._rules: list[Rule] = [shared.get(rule) or Rule(rule) for rule in policy.http]
        self.hosts = [*policy.allow_hosts, *(rule.host for rule in policy.http)]

    def ports(self, name: str) -> set[int]:
        """The ports on which `name` may be reached."""
        return {port for host in self.hosts if host.matches(name) for port in host.ports}

    def rules(self, destination: Destination) -> list[Rule]:
        return [rule for rule in self._rules if destination.among([rule.given.host])]


def choose(rules: list[Rule], method: str, path: str, query: str) -> Rule:
    """The first rule that matches a canonical path, provided every server would agree on it."""

    def first(read: Callable[[str], str]) -> Rule | None:
        return next((rule for rule in rules if rule.matches(method, path, query, read)), None)

    if paths.could_climb(paths.loosest(path)):
        raise malformed("the path hides a dot segment or a NUL, or is escaped too many times")
    if (rule := first(str)) is None:
        named = ", ".join(f"'{rule.name}'" for rule in rules[:_RULES_NAMED])
        more = " and more" if len(rules) > _RULES_NAMED else ""
        raise Refusal("rule", f"no http rule matches; this host has {named}{more}")
    if first(paths.loosest) is not rule:
        raise malformed("which http rule applies depends on how the server decodes the path")
    return rule
