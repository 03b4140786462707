"""The process that becomes a container runtime, inside a jail of ours."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.launcher import wire
    from jail.launcher.init import Jail


def main(jail: Jail, caller: wire.Socket, supervisor: wire.Socket) -> None:
    raise NotImplementedError
