"""One run of the command, which can be repeated because it cannot change the host."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence

from jail.learn.hosts import host_suggestions
from jail.learn.lookups import MAX_PATHS, Lookups
from jail.learn.paths import PathSuggestions
from jail.learn.suggestion import KEYS, Suggestion
from jail.lifecycle.call import Call
from jail.lifecycle.run import Run
from jail.lifecycle.run_context import RunContext
from jail.paths import within
from jail.plan.view import PlanView
from jail.policy import Policy, stored
from jail.receipt import Receipt
from jail.runners.namespace.pool import Pool
from jail.stdio.streams import Streams

MAX_SUGGESTIONS = 200


class Trial:
    """After `run`, `missing` lists what the command lacked, and `caveats` what may be left out."""

    receipt: Receipt

    def __init__(self, call: Call, policy: Policy) -> None:
        self.missing: list[Suggestion] = []
        self.caveats: list[str] = []
        self.start_error: OSError | None = None
        self._call, self._policy = call, policy

    def run(self, standard: Sequence[int]) -> None:
        """`standard` is what the program gets as 0, 1 and 2."""
        lookups = Lookups()
        context = RunContext(self._harmless(), Pool(keep_spares=False))
        run = Run(self._call._replace(on_lookups=lookups.add), context, Streams(standard))
        try:
            run.start()
            run.wait()
        except KeyboardInterrupt:  # the way to end a server, so its misses are still wanted
            run.abandon()
            if run.receipt is None or run.plan is None:
                raise
        except OSError as error:
            if error.filename != self._call.argv[0]:
                raise
            self.start_error = error
            assert run.plan is not None
            program = error.filename
            if "/" not in program:
                program = PlanView(run.plan).which(program, run.plan.cwd) or shutil.which(program)
            if program:
                lookups.add_program(os.path.join(run.plan.cwd, program))
        if run.error:
            raise run.error
        assert run.receipt is not None and run.plan is not None
        self.receipt = receipt = run.receipt
        found = [
            *PathSuggestions(run.plan, lookups, has_failed=receipt.returncode != 0),
            *host_suggestions(receipt.events, lookups.unreachable),
        ]
        missing = [each for each in dict.fromkeys(found) if not self._is_granted(each)]
        self.missing = sorted(missing, key=lambda each: not each.grantable)[:MAX_SUGGESTIONS]
        if len(missing) > MAX_SUGGESTIONS:
            self.caveats.append(f"only {MAX_SUGGESTIONS} of {len(missing)} misses are listed")
        if lookups.is_full:
            self.caveats.append(f"learn stopped looking at its cap of {MAX_PATHS:,} paths or 32M")

    def _is_granted(self, suggestion: Suggestion) -> bool:
        """A write that the policy allows fails only in a trial."""
        if suggestion.kind != "write":
            return False
        real = os.path.realpath(suggestion.target)
        return any(within(real, os.path.realpath(path)) for path in self._policy.write)

    def _harmless(self) -> Policy:
        policy = self._policy
        keys: dict[str, object] = {"changes": "discard"}
        if policy.workspace_mode == "direct":
            keys["workspace_mode"] = "auto"
        if policy.write:
            # A socket or a device cannot be read-only. The planner reports a path that is missing.
            special = [p for p in policy.write if os.path.exists(p) and not _is_plain(p)]
            keys |= {"write": [], "read": [*policy.read, *({*policy.write} - {*special})]}
            self.caveats.append(
                "learn never writes to the host, so `write` grants were read-only or left out"
            )
        tools = stored(policy)["keys"]["tools"]
        if acting := [name for name, tool in tools.items() if "mock" not in tool]:
            keys["tools"] = tools | {name: {"mock": ""} for name in acting}
            self.caveats.append("learn never acts on the host, so `tools` answered nothing")
        return policy.replace(**keys)


def with_grants(policy: Policy, accepted: Iterable[Suggestion]) -> Policy:
    keys: dict[str, list[object]] = {}
    for suggestion in accepted:
        key = KEYS[suggestion.kind]
        keys.setdefault(key, [*getattr(policy, key)]).append(suggestion.target)
    return policy.replace(**keys)


def _is_plain(path: str) -> bool:
    return os.path.isdir(path) or os.path.isfile(path)
