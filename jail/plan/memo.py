"""Plans are remembered, and reused only after checking that all they rest on is unchanged."""

from __future__ import annotations

import os

from jail.host import mounts, toolchains, user
from jail.host.state import home
from jail.host.survey import within
from jail.plan.build import Extras, Planner
from jail.plan.ground import survey_ground

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from jail.host.mounts import Table
    from jail.host.survey import Survey
    from jail.plan.ground import Ground
    from jail.plan.masks import Searches
    from jail.plan.model import Plan
    from jail.policy import Policy

    Value = TypeVar("Value")

NO_EXTRAS = Extras()
_MOST = 32


class _Memo:
    """For one state of the caller: its variables, its ids and its mount table."""

    def __init__(self, table: Table, who: user.User) -> None:
        self.raw_env = dict(_raw_environment())
        self.env = dict(os.environ)
        self.table, self.user = table, who
        self.plans: dict[tuple[object, ...], tuple[Plan, Survey, Ground]] = {}
        self.grounds: dict[tuple[object, ...], Ground] = {}
        self.searches: Searches = {}

    def ground(self, policy: Policy, extras: Extras, writable: tuple[str, ...]) -> Ground:
        env = {name: self.env[name] for name in toolchains.VARIABLES if name in self.env}
        if path := next((e[5:] for e in policy.env if e.startswith("PATH=")), None):
            env["PATH"] = path
        ground = self._ground(env, (), extras.pythons)
        # Most workspaces hold no toolchain, and all of those can share one ground.
        untrusted = tuple(w for w in writable if any(within(path, w) for path in ground.touched))
        untrusted = tuple(w for w in untrusted if not within(ground.real_home, w))
        return self._ground(env, untrusted, extras.pythons) if untrusted else ground

    def _ground(
        self, env: dict[str, str], untrusted: tuple[str, ...], pythons: tuple[str, ...]
    ) -> Ground:
        key = env.get("PATH"), untrusted, pythons
        ground = self.grounds.get(key)
        if ground is None or not ground.survey.holds():
            ground = survey_ground(env, home(), self.user, self.table, untrusted, pythons)
            _remember(self.grounds, key, ground)
        return ground


_memo: _Memo | None = None


def make_plan(policy: Policy, cwd: str | None, extras: Extras = NO_EXTRAS) -> Plan:
    """The plan for a run in the absolute path `cwd`, or by default in the current folder."""
    global _memo
    table, who, memo = mounts.current(), user.current(), _memo
    if not (
        memo and memo.table is table and memo.user is who and memo.raw_env == _raw_environment()
    ):
        memo = _memo = _Memo(table, who)
    here = None if cwd else current_folder()
    key = policy, cwd, here, None if extras is NO_EXTRAS else extras
    if known := memo.plans.get(key):
        plan, survey, ground = known
        if survey.holds() and ground.survey.holds():
            return plan
    planner = Planner(policy, memo.env, who, table, memo.searches)
    plan = planner.plan(cwd, here, extras, lambda writable: memo.ground(policy, extras, writable))
    _remember(memo.plans, key, (plan, planner.look, planner.ground))
    return plan


def forget() -> None:
    global _memo
    _memo = None


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def _raw_environment() -> Any:
    """Comparing the undecoded table costs a fiftieth of looking each variable up."""
    return getattr(os.environ, "_data", os.environ)


def _remember(
    table: dict[tuple[object, ...], Value], key: tuple[object, ...], value: Value
) -> None:
    if len(table) >= _MOST:
        table.clear()
    table[key] = value
