"""What the policy adds to the score, whatever the command. This module is on the hot path."""

from __future__ import annotations

from jail.paths import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from jail.policy import Policy
    from jail.policy.network import HostPattern
    from jail.risk.rules import Findings
    from jail.risk.view import Reach, View

# A variable with one of these between the underscores of its name is taken to be a credential.
SECRET_NAME_PARTS = frozenset(
    ("TOKEN", "SECRET", "PASSWORD", "PASSWD", "PGPASSWORD", "KEY", "APIKEY", "CREDENTIALS")
)


def changes_reach_host(policy: Policy) -> bool:
    return policy.workspace_mode == "direct" or policy.changes == "apply"


def reach(policy: Policy, view: View) -> Reach:
    shared = (*policy.read, *policy.write, *[view.workspace] * changes_reach_host(policy))
    return shared, not (shared or _is_connected(policy))


def _is_connected(policy: Policy) -> bool:
    ways = (policy.allow_hosts, policy.ask_hosts, policy.http, policy.publish, policy.tools)
    return policy.network == "host" or any(ways)


def findings(policy: Policy, view: View, env: Mapping[str, str]) -> Findings:
    found: Findings = {}
    if changes_reach_host(policy):
        key = "workspace_mode" if policy.workspace_mode == "direct" else "changes"
        found["host-write"] = ("the workspace", f"policy: {key}")
        if within(view.home, view.workspace):
            found["sensitive-write"] = (view.workspace, f"policy: {key}")
    if policy.read or policy.write:
        _weigh_grants(found, policy, view)
    if _is_connected(policy):
        _weigh_network(found, policy, view, env)
    return found


def _weigh_grants(found: Findings, policy: Policy, view: View) -> None:
    from jail.risk import paths

    for path in policy.write:
        found.setdefault("host-write", (path, "policy: write"))
        rules = (paths.lookup(table, path, view.home) for table in (paths.WRITES, paths.ANY_ACCESS))
        if within(view.home, path) or any(rules):
            found.setdefault("sensitive-write", (path, "policy: write"))
    for path in policy.read:
        if paths.lookup(paths.ANY_ACCESS, path, view.home) == "credentials":
            found.setdefault("credential-grant", (path, "policy: read"))


def _weigh_network(found: Findings, policy: Policy, view: View, env: Mapping[str, str]) -> None:
    """Each real connection is both a source of untrusted input and a way out. A mock is neither."""
    hosts = [(host, "policy: allow_hosts") for host in policy.allow_hosts]
    hosts += [(rule.host, "policy: http") for rule in policy.http if rule.mock is None]
    if policy.network == "host":
        found["host-network"] = ("", "policy: network")
    for host, place in hosts:
        rule = "wildcard-host" if host.name.startswith("*") else "allowed-host"
        found.setdefault(rule, (host.name, place))
    if policy.ask_hosts:  # `--yes` approves every host
        found.setdefault("wildcard-host", ("*", "policy: ask_hosts"))
    if policy.publish:
        found["published-port"] = (str(policy.publish[0].jail), "policy: publish")
    for name, tool in policy.tools.items():
        if tool.mock is None and not tool.confirm:
            found.setdefault("host-tool", (name, "policy: tools"))
    if policy.secrets and hosts:
        found["secret"] = (next(iter(policy.secrets)), "policy: secrets")

    is_open = "host-network" in found or "wildcard-host" in found
    if is_open or hosts or policy.publish or "host-tool" in found:
        has_other_exit = bool(policy.publish) or "host-tool" in found
        private = _private_data(policy, view, env) or _behind_secret(
            policy, [host for host, _ in hosts], has_other_exit
        )
        if private:
            found["open-exposure" if is_open else "exposure"] = private


def _private_data(policy: Policy, view: View, env: Mapping[str, str]) -> tuple[str, str] | None:
    for key, granted in (("read", policy.read), ("write", policy.write)):
        if granted:
            return granted[0], f"policy: {key}"
    if within(view.home, view.workspace) and policy.workspace_mode != "empty":
        return view.workspace, "policy: workspace"
    for name in [*(entry.partition("=")[0] for entry in policy.env), *sorted(env)]:
        if name not in policy.secrets and not SECRET_NAME_PARTS.isdisjoint(name.upper().split("_")):
            return f"${name}", "policy: env"
    return None


def _behind_secret(
    policy: Policy, hosts: list[HostPattern], has_other_exit: bool
) -> tuple[str, str] | None:
    """The jail never holds a secret, but can carry what it unlocks to any other exit."""
    real = {host.name for host in hosts}
    for name, secret in policy.secrets.items():
        if real and (has_other_exit or real - {host.name for host in secret.hosts}):
            return f"what {name} unlocks", "policy: secrets"
    return None
