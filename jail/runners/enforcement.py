"""How this host will enforce a policy's limits: by cgroup if it can, else rlimit or watchdog."""

from __future__ import annotations

from jail import errors
from jail.launcher.spec import Setup
from jail.record import Record
from jail.runners.failures import SetupFailure, explain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.host.cgroups import Places
    from jail.host.user import User
    from jail.policy import Policy
    from jail.seccomp import Filter

_BY_CGROUP = ("memory", "processes", "cpus", "cpu_time")


class Enforcement(Record):
    setup: Setup
    filter: Filter
    enforced: dict[str, str]  # for the receipt
    watched: frozenset[str]  # the limits that the watchdog looks after
    rlimits: dict[str, int | None]
    xattrs: str  # the namespace of an overlay's own attributes
    suits_worker: bool = False


def choose_enforcement(
    policy: Policy, filtering: Filter, user: User, places: Places, host_user: int | None, kind: str
) -> Enforcement:
    if policy.audit == "full" and not filtering.notify:
        raise errors.PolicyError(
            'audit = "full" needs a seccomp profile that allows sendmsg;'
            " allow it, or use --audit receipt"
        )
    wanted = [limit for limit in _BY_CGROUP if getattr(policy, limit) is not None]
    groups: dict[tuple[int, str], list[str]] = {}
    enforced = dict.fromkeys(wanted, "watchdog")
    for limit in wanted:
        if limit in places:
            groups.setdefault(places[limit], []).append(limit)
            enforced[limit] = f"cgroup{places[limit][0]}"
    watched = frozenset(limit for limit in wanted if limit not in places)

    rlimits = dict(policy.rlimits)
    if policy.processes and "processes" in watched:
        if user.exempt and host_user is None:
            failure = SetupFailure("hold root to a process limit", cause="root")
            raise explain(failure) from failure
        # The kernel counts by user namespace, and each jail has its own.
        rlimits["nproc"] = min(policy.processes, rlimits.get("nproc") or policy.processes)
        enforced["processes"] = "rlimit"
    if policy.cpu_time and "cpu_time" in watched:  # in case the caller is too busy to watch
        backstop = int(policy.cpu_time) + 2
        rlimits["cpu"] = min(backstop, rlimits.get("cpu") or backstop)
    for limit, means in (("timeout", "watchdog"), ("disk", "tmpfs"), ("max_output", "watchdog")):
        if getattr(policy, limit) is not None:
            enforced[limit] = means
    if policy.rlimits:
        enforced["rlimits"] = "rlimit"

    setup = Setup(
        user=user.inside,
        host_user=host_user,
        host_network=policy.network == "host",
        disk=policy.disk,
        memory=policy.memory,
        processes=policy.processes,
        cpus=policy.cpus,
        cpu_time=policy.cpu_time,
        cgroups=tuple((*place, tuple(limits)) for place, limits in groups.items()),
        seccomp=dict(vars(filtering)),
        lasting=kind == "lasting",
        runtime=kind == "runtime",
        terminal=kind == "terminal",
    )
    xattrs = "trusted" if user.privileged else "user"
    # A worker's init sleeps until the program starts, and so cannot answer a filter before that.
    # The last mounts may take a second process in the program's cgroup.
    stops_calls = filtering.watched or filtering.probed
    is_plain = filtering.builtin and not stops_calls and policy.processes != 1
    return Enforcement(
        setup, filtering, enforced, watched, rlimits, xattrs, kind == "plain" and is_plain
    )
