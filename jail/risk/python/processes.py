"""Python calls that start programs."""

from __future__ import annotations

from jail.risk import code, commands
from jail.risk.python.calls import Call
from jail.risk.scan import (
    SOCKET,
    UNKNOWN,
    Child,
    Value,
    join,
    marks_of,
)


def shell(call: Call) -> list[Value]:
    outputs = []
    for text in call.argument(0, "cmd", "command", "args"):
        with Child(call.scan):
            stdin = _prepare_child(call)
            outputs.append(code.inline(call.scan, "shell", "shell", text, [], stdin))
    return outputs


def _prepare_child(call: Call) -> Value:
    """Apply `cwd=`, and return the child's input."""
    for folder in call.argument(-1, "cwd")[:1]:
        call.scan.cwd = call.scan.absolute(folder.text)
    if marks_of(call.argument(-1, "stdin")) & SOCKET:
        call.scan.flag("reverse-shell", call.name)
    return join(call.argument(-1, "input", "stdin"), "\n")


def _run(call: Call, lists: list[list[list[Value]]]) -> list[Value]:
    outputs = []
    for items in lists:
        for choice in range(max(map(len, items), default=0)):
            with Child(call.scan):
                words = [item[choice % len(item)] for item in items]
                outputs.append(commands.run(call.scan, words, _prepare_child(call)))
    return outputs


def subprocess(call: Call) -> list[Value]:
    given = call.given(0, "args", "argv")
    if given is None:
        return []
    lists = call.module.sequences(given, call.scope)
    if not lists and any(value.text not in ("False", "0") for value in call.argument(-1, "shell")):
        return shell(call)
    if lists and call.given(-1, "shell") and all(len(items) == 1 for items in lists):
        return shell(call)
    return _run(call, lists or [[call.module.values(given, call.scope)]])


def execute(call: Call) -> list[Value]:
    """`os.execv(path, argv)`, `os.spawnl(mode, path, argv0, ...)` and their relatives."""
    name, module = call.name.rpartition(".")[2], call.module
    args = call.node.args[1:] if name.startswith("spawn") else call.node.args
    if not args:
        return []
    program = module.values(args[0], call.scope)
    if name.startswith(("execl", "spawnl", "create")):
        rest = args[1 if name.startswith("create") else 2 :]
        return _run(call, [[program, *(module.values(arg, call.scope) for arg in rest)]])
    lists = module.sequences(args[1], call.scope) if len(args) > 1 else []
    return _run(call, [[program, *items[1:]] for items in lists] or [[program, [UNKNOWN]]])


def duplicate(call: Call) -> list[Value]:
    if marks_of(call.argument(0)) & SOCKET:
        call.scan.flag("reverse-shell", call.name)
    return []
