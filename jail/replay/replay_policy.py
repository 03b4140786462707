"""A receipt's policy, made usable again and unable to act outside its jail."""

from __future__ import annotations

import os
import stat
from typing import Any

from jail.policy import Policy, restored, stored
from jail.policy.storage import REMOVED
from jail.receipt import Receipt

_NETWORK = {
    "network": "none",
    "allow_hosts": [],
    "ask_hosts": False,
    "resolve": {},
    "secrets": {},
    "publish": [],
}


class ReplayPolicy:
    """`caveats` lists the ways in which the replay must differ from the run.

    `fallbacks` hold the values that a receipt omits. The caller's own variables never stand in:
    the run may have been given a harmless value under the name of a real credential.
    """

    def __init__(
        self, receipt: Receipt, metadata: dict[str, Any], fallbacks: list[Policy], *, online: bool
    ) -> None:
        self.caveats: list[str] = []
        self._keys = dict(receipt.policy)
        self._fallbacks = fallbacks
        # Paths to mask. Dropping a secret from the policy must not expose the secret's file.
        secrets = self._keys["secrets"].values()
        self.hidden: list[str] = [s["from_file"] for s in secrets if "from_file" in s]
        self._restore_variables()
        self._restore_mocks(metadata)
        self._limit_network(online)
        self._restore_secrets()
        self._disarm_tools()
        self._disarm_writes()
        self._drop_missing_paths()
        self._repeat_circumstances(receipt)
        form = stored(Policy())
        self.policy = restored(form | {"keys": self._keys}, self._policy_with_secrets())

    def _restore_variables(self) -> None:
        known = {e.partition("=")[0]: e for p in self._fallbacks for e in p.env if "=" in e}
        entries, lost = [], []
        for entry in self._keys["env"]:
            name, is_set, _ = entry.partition("=")
            if name in known or not is_set:
                entries.append(known.pop(name, entry))
            else:
                lost.append(name)
        self._keys["env"] = [*entries, *known.values()]
        if lost:
            self.caveats.append(
                f"the values of {', '.join(lost)} were not stored, so they are unset; give them"
                " with --env NAME=VALUE or --policy FILE"
            )

    def _restore_mocks(self, metadata: dict[str, Any]) -> None:
        keys = self._keys
        sources = [metadata, *(stored(policy)["keys"] for policy in reversed(self._fallbacks))]
        for source in (source for source in sources if "http" in source):
            if _outline(source) == _outline(keys):
                keys["http"], keys["tools"] = source["http"], source["tools"]
                return
        if any("mock" in entry for entry in (*keys["http"], *keys["tools"].values())):
            self.caveats.append(
                "the text of its mocks was not stored, so they answer with none; give --policy FILE"
            )

    def _limit_network(self, online: bool) -> None:
        keys = self._keys
        offline = _NETWORK | {"http": [rule for rule in keys["http"] if "mock" in rule]}
        ways_out = ("network", "allow_hosts", "ask_hosts", "publish", "http")
        if all(keys.get(key, offline[key]) == offline[key] for key in ways_out):
            return
        if online:
            self.caveats.append("its requests are sent again, to live servers")
        else:
            keys |= offline
            self.caveats.append(
                "it had a network, and the replay has only its mocks; --online sends its requests"
                " again"
            )

    def _policy_with_secrets(self) -> Policy | None:
        return next((policy for policy in reversed(self._fallbacks) if policy.secrets), None)

    def _restore_secrets(self) -> None:
        usable = {}
        source = self._policy_with_secrets()
        for name, secret in self._keys["secrets"].items():
            if "value" in secret:
                is_there = bool(source and name in source.secrets and source.secrets[name].value)
            else:
                is_there = secret.get("from_env", "") in os.environ
                is_there = is_there or os.path.exists(secret.get("from_file", ""))
            if is_there:
                usable[name] = secret
            else:
                self.caveats.append(f"the secret {name} cannot be had, so it is unset")
        self._keys["secrets"] = usable

    def _disarm_tools(self) -> None:
        tools = self._keys["tools"] = dict(self._keys["tools"])
        for name, tool in tools.items():
            if "mock" not in tool:
                self.caveats.append(f"the tool {name} acts on the host, so it only answers nothing")
            if tool.get("mock", REMOVED) == REMOVED:
                kept = {key: tool[key] for key in ("rate", "cost") if key in tool}
                tools[name] = kept | {"mock": ""}

    def _disarm_writes(self) -> None:
        keys = self._keys
        if keys["workspace_mode"] == "direct":
            keys["workspace_mode"] = "auto"
            self.caveats.append("it wrote straight to the workspace; the replay writes to a layer")
        for path in keys["write"]:
            if _can_be_read_only(path):
                keys["read"] = [*keys["read"], path]
            fate = "read-only" if path in keys["read"] else "left out"
            self.caveats.append(f"it could write {path}, which is {fate} in the replay")
        keys |= {"write": [], "changes": "keep"}

    def _drop_missing_paths(self) -> None:
        keys = self._keys
        self.caveats += [f"{path} is gone" for path in keys["read"] if not os.path.exists(path)]
        keys["read"] = [path for path in keys["read"] if os.path.exists(path)]
        for target, source in keys["substitute"].items():
            if not os.path.exists(source):  # the real file must not show through
                self.caveats.append(f"{source} is gone, so {target} is masked")
                self.hidden.append(target)
        keys["substitute"] = {t: s for t, s in keys["substitute"].items() if os.path.exists(s)}

    def _repeat_circumstances(self, receipt: Receipt) -> None:
        keys = self._keys
        keys["labels"] = keys["labels"] | {"replay_of": receipt.id}
        if receipt.runner == "container":  # without its writes it may now score too low for one
            keys["runner"] = "container"
        if receipt.reason == "timeout":  # the limit may have been the call's, not the policy's
            keys["timeout"] = min(keys["timeout"] or receipt.duration, receipt.duration)


def _outline(keys: dict[str, Any]) -> object:
    """The rules and tools, apart from the text that a receipt omits."""
    entries = [*keys["http"], *keys["tools"].values()]
    return list(keys["tools"]), [entry | {"mock": "mock" in entry} for entry in entries]


def _can_be_read_only(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISDIR(mode) or stat.S_ISREG(mode)
