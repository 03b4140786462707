"""Fork bombs in Python: a loop without end, or a recursion, that starts processes unchecked."""

from __future__ import annotations

import _ast as ast

from jail.risk.python.syntax import children, last_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.risk.python.values import Evaluator

FORKS = ("os.fork", "os.forkpty")
STARTS = (*FORKS, "subprocess.Popen", "multiprocessing.Process")
# With a call to one of these in it, such a loop is a server or a pool.
BRAKES = (
    "wait",
    "join",
    "communicate",
    "accept",
    "sleep",
    "exit",
    "_exit",
    "exec",
    "poll",
    "pause",
)
# A child that stays in the loop forks too, so 16 rounds make 65,536 processes.
MANY_FORKS = 16
MANY_STARTS = 10_000


def is_bomb(module: Evaluator, call: ast.Call, name: str) -> bool:
    module.scan.step(len(module.outline.loops) // 8)
    for loop in module.outline.loops:
        if not loop.lineno <= call.lineno <= loop.end_lineno:
            continue
        nodes = _all_below(loop)
        module.scan.step(len(nodes) // 8)
        called = {last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
        if isinstance(loop, ast.FunctionDef | ast.AsyncFunctionDef):
            itself = any(isinstance(node, ast.Name) and node.id == loop.name for node in nodes)
            endless = itself and not any(isinstance(node, ast.If) for node in nodes)
        else:
            endless = _rounds(loop) >= (MANY_FORKS if name in FORKS else MANY_STARTS)
        stops = any(isinstance(node, ast.Break | ast.Return) for node in nodes)
        if (
            endless
            and call in nodes
            and not stops
            and not any(n.startswith(BRAKES) for n in called)
        ):
            return True
    return False


def _all_below(root: Any) -> list[Any]:
    nodes = [root]
    for node in nodes:
        nodes += children(node)
    return nodes


def _rounds(loop: Any) -> float:
    if isinstance(loop, ast.While):
        return float("inf") if isinstance(loop.test, ast.Constant) and loop.test.value else 0
    source = loop.generators[0].iter if isinstance(loop, ast.ListComp) else loop.iter
    if not isinstance(source, ast.Call):
        return 0
    name = last_name(source.func)
    if name == "range" and source.args:
        end = source.args[min(1, len(source.args) - 1)]
        if isinstance(end, ast.Constant) and isinstance(end.value, int):
            return end.value
        return float("inf") if isinstance(getattr(end, "op", None), ast.Pow | ast.LShift) else 0
    return float("inf") if name in ("count", "cycle") or (name == "iter" and source.args[1:]) else 0
