"""What the caller tells a container's helpers, and where they find things."""

from __future__ import annotations

from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OURS = "/.pyjail"  # in a container: the code of its init
SOCKET = f"{OURS}/socket"
PRIVATE = (
    "/dev/shm"  # for the driver: covered with a tmpfs of its own, as every jail has this folder
)
BUNDLE = f"{PRIVATE}/bundle"


class Confinement(Record):
    """What a container's init puts on the program."""

    user: tuple[int, int]
    seccomp: dict[str, Any]  # the fields of a `plan.seccomp.Filter`
    underneath: bytes  # a filter to load before that one, if any
    processes: int | None  # a limit that no cgroup reports on


class Launch(Record):
    """How the driver starts a runtime."""

    binary: str  # on the host
    argv: list[str]
    config: bytes  # the bundle's config.json
    files: dict[str, bytes]  # added to the container's root
    own_kernel: bool  # gVisor
    overlaid: dict[str, tuple[int, int] | None]  # binds to put behind overlays, and their inodes
    as_they_are: list[str]  # mounts in those that need none
    host_filter: bytes  # for the runtime itself, if any
    confinement: tuple[Any, ...]


class Engagement(Record):
    """What the init of a podman or docker container is told."""

    setup: tuple[Any, ...]  # its `cgroups` say what the engine has been asked to enforce
    underneath: bytes
    layer: str  # the tmpfs that holds the workspace, if there is one; else any
    private: list[str]  # every tmpfs
    granted: dict[str, tuple[int, int] | None]  # writable binds, and the inodes they must show
    links: dict[str, str]  # to make on a tmpfs
    files: dict[str, tuple[bytes, int]]  # likewise, with their contents and modes
