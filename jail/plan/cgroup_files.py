"""The jail's limits, as plain files in the places where programs look for a container's.

Node, Dask and joblib read these paths. They work the same with any cgroup version and with none,
and they lie in the template, so they cost a jail no mount.
"""

from __future__ import annotations

from jail.launcher.spec import Mount

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.policy import Policy

_PERIOD = 100_000  # microseconds


def limit_files(policy: Policy) -> tuple[Mount, ...]:
    """In both versions' layouts, since a program chooses by the host's /proc/self/cgroup."""
    values: dict[str, object] = {}
    if memory := policy.memory:
        values |= {"memory.max": memory, "memory.high": "max"}
        values |= {"memory/memory.limit_in_bytes": memory}
        values |= {"memory/memory.soft_limit_in_bytes": memory}
    if policy.cpus:
        quota = max(round(policy.cpus * _PERIOD), 1)
        values |= {"cpu.max": f"{quota} {_PERIOD}"}
        values |= {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": _PERIOD}
    return tuple(
        Mount("file", f"/sys/fs/cgroup/{name}", mode=0o444, data=f"{value}\n".encode())
        for name, value in values.items()
    )
