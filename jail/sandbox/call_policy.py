"""A stricter policy for one call in a sandbox."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from jail import errors
from jail.lifecycle.call import Call
from jail.lifecycle.run_context import ActiveRun, RunContext, checked
from jail.plan import environment
from jail.plan.model import Plan
from jail.plan.view import PlanView
from jail.policy import Policy
from jail.policy.keys import KEYS
from jail.policy.tightening import tighten
from jail.receipt import Event
from jail.sandbox.context import SandboxContext, plan_policy
from jail.sandbox.sandbox_policy import with_workspace
from jail.text import printable
from jail.workspace.changes import Applied, Changes

# Every other key shapes the jail that calls share, so a new key is refused until it is listed here.
_PER_CALL = (
    *("timeout", "max_output", "rlimits", "env", "labels"),
    *("runner", "escalate_at", "confirm_at", "refuse_at"),
)
_PER_USER_RLIMITS = ("nproc", "sigpending", "msgqueue")  # these count other calls' use too


def context_for(sandbox: SandboxContext, policy: Policy | None) -> RunContext:
    """Where a call with this `policy=` runs. Raises `PolicyError` unless all of it will hold."""
    if policy is None:
        return sandbox
    base, asked = sandbox.policy, dict(checked(policy)._given)
    if asked.get("workspace"):
        asked["workspace"] = with_workspace(policy).workspace
    else:
        asked.pop("workspace", None)
    tight = plan_policy(tighten(base, asked))
    changed = {key: new for key in KEYS if (new := getattr(tight, key)) != getattr(base, key)}
    if shared := list(_shared(sandbox, changed)):
        raise errors.PolicyError(
            printable(
                f"{', '.join(shared)}: cannot be set for one call, since a sandbox's calls share"
                " one jail; put that in the Sandbox's own policy, or use jail.run"
            )
        )
    return _CallContext(sandbox, tight, changed) if changed else sandbox


def _shared(sandbox: SandboxContext, changed: dict[str, Any]) -> Iterator[str]:
    """The changed settings that would not hold for just one call."""
    base = sandbox.policy
    yield from (key for key in changed if key not in _PER_CALL)
    for name, limit in changed.get("rlimits", {}).items():
        if name in _PER_USER_RLIMITS and limit != base.rlimits.get(name):
            yield f"rlimits.{name}"
    gateways = dict(sandbox.extras.env)  # which win over a policy's variables
    for entry in changed.get("env", ()):
        if entry not in base.env and (name := entry.partition("=")[0]) in gateways:
            yield f"env.{name}"
    if "escalate_at" in changed and changed.get("runner", base.runner) == "jail":
        yield 'escalate_at (with runner = "jail")'


class _CallContext(RunContext):
    """The sandbox, as one call with a policy of its own sees it."""

    def __init__(self, sandbox: SandboxContext, policy: Policy, changed: dict[str, Any]) -> None:
        super().__init__(policy)
        self._shared, self._changed = sandbox, changed
        self.sandbox, self.snapshot, self.single = sandbox.sandbox, sandbox.snapshot, sandbox.single

    def plan(self, cwd: str | None) -> Plan:
        plan = self._shared.plan(cwd)
        added = [entry for entry in self.policy.env if entry not in plan.policy.env]
        env = environment.asked_for({}, Policy(env=added))
        if "PATH" in env and (commands := self._shared.extras.commands):
            env["PATH"] = f"{commands}:{env['PATH']}"
        return plan._replace(
            policy=plan.policy.replace(**self._changed),
            env=plan.env | env,
            forced_env=plan.forced_env | env,
        )

    def view(self, plan: Plan) -> PlanView:
        return self._shared.view(plan)

    def count_run(self) -> None:
        self._shared.count_run()

    def enter(
        self, call: Call, plan: Plan, runner: str, deny_setid: bool, emit: Callable[[Event], None]
    ) -> ActiveRun:
        active = self._shared.enter(call, plan, runner, deny_setid, emit)
        usual, limits = active.jailed.enforcement, self.policy.rlimits
        own = {name: n for name, n in limits.items() if n != self._shared.policy.rlimits.get(name)}
        watched = {key: "watchdog" for key in ("timeout", "max_output") if key in self._changed}
        active.jailed.enforcement = usual._replace(
            rlimits=usual.rlimits | own, enforced=usual.enforced | watched
        )
        return active

    def apply(self, changes: Changes) -> Applied | None:
        return self._shared.apply(changes)

    def ended(self, call: Call, changes: Changes) -> None:
        self._shared.ended(call, changes)
