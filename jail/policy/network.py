"""The values of the gateway's keys. Names in them are lower-case ASCII, with no final dot."""

from __future__ import annotations

from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

WEB_PORTS = (80, 443)


class HostPattern(Record):
    """A name, an IP address (without brackets), or `*.domain` for every name below a domain."""

    name: str
    ports: tuple[int, ...] = WEB_PORTS

    def matches(self, name: str, port: int | None = None) -> bool:
        """Whether `name` is this host, and `port`, if given, is one of its ports."""
        # Outside ASCII, lower() maps other names onto this one: the Kelvin sign becomes "k".
        if not name.isascii() or (port is not None and port not in self.ports):
            return False
        name = name.lower().removesuffix(".")
        if not self.name.startswith("*."):
            return name == self.name
        return name.endswith(self.name[1:]) and "" not in name.split(".")

    def overlaps(self, other: HostPattern) -> bool:
        """Whether some name and port match both."""
        names_meet = self.matches(other.name) or other.matches(self.name)
        return names_meet and not set(self.ports).isdisjoint(other.ports)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return name if self.ports == WEB_PORTS else f"{name}:{','.join(map(str, self.ports))}"


class Publish(Record):
    host: int  # 0 picks a free port
    jail: int

    def __str__(self) -> str:
        return f"{self.host}:{self.jail}"


class Rate(Record):
    count: int
    seconds: float

    def __str__(self) -> str:
        unit = {1.0: "s", 60.0: "m", 3600.0: "h"}.get(self.seconds)
        return f"{self.count}/{unit or str(self.seconds).removesuffix('.0') + 's'}"


class Mock(Record):
    """A canned response. Whoever sends it adds Content-Length, which `headers` never holds."""

    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""


class HttpRule(Record):
    host: HostPattern
    methods: tuple[str, ...] = ()  # upper-case; empty means any
    path: str = "/*"
    rate: Rate | None = None
    cost: float = 0.0
    mock: Mock | None = None


class Secret(Record):
    """Exactly one of `from_env`, `from_file` and `value` is set."""

    from_env: str | None = None
    from_file: str | None = None
    value: str | None = None
    hosts: tuple[HostPattern, ...] = ()

    def __repr__(self) -> str:
        return Record.__repr__(self._replace(value="<removed>") if self.value else self)


class Tool(Record):
    """Exactly one of `command`, `mock` and `function` is set."""

    command: tuple[str, ...] | None = None
    mock: str | None = None
    function: Callable[..., Any] | None = None
    confirm: bool = False
    rate: Rate | None = None
    cost: float = 0.0

    def __hash__(self) -> int:
        # A callable object need not be hashable.
        return hash((self.command, self.mock, self.confirm, self.rate, self.cost))


class Budget(Record):
    requests: int | None = None
    upload: int | None = None
    spend: float | None = None
    runs: int | None = None
