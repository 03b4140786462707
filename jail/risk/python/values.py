"""What a Python expression may name (`os.system`) and what it may hold (a path, a command)."""

from __future__ import annotations

import _ast as ast

from jail.risk.python.syntax import Outline, children, last_name
from jail.risk.scan import (
    BYTES_PER_STEP,
    DECODED,
    ENVIRONMENT,
    HOLE,
    LEFT_OUT,
    UNKNOWN,
    UNREADABLE,
    LimitError,
    Scan,
    Value,
    join,
    marks_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.risk.python.syntax import Scoped

MAX_CHOICES = 32  # values or names kept for one expression
MAX_NESTING = 80

IMPORTERS = ("__import__", "importlib.import_module", "importlib.__import__")
SAME_MODULES = {"posix": "os", "_socket": "socket", "_io": "io", "__builtins__": "builtins"}
ENVIRONMENTS = ("os.environ", "os.environb")
BUILTINS = frozenset(("exec", "eval", "open", "getattr", "__import__"))


def _canonical(name: str) -> str:
    if ".os." in name:  # many modules have `os` as an attribute
        name = "os." + name.rpartition(".os.")[2]
    module, dot, rest = name.partition(".")
    return (SAME_MODULES.get(module, module) + dot + rest).removeprefix("builtins.")[-200:]


def product(parts: list[list[Value]], separator: str = "") -> list[Value]:
    """The ways to join one choice from each part. Each choice appears, but not each combination."""
    count = max(map(len, parts), default=1)
    return [join([part[n % len(part)] for part in parts], separator) for n in range(count)]


def fewer(choices: list[Value]) -> list[Value]:
    """Drop repeats. Past the limit the rest become one unknown that keeps their marks."""
    if len(choices) > 1:
        choices = list({(v.text, v.marks, v.files): v for v in choices}.values())
    if len(choices) > MAX_CHOICES:
        return [*choices[: MAX_CHOICES - 1], Value(HOLE, marks_of(choices))]
    return choices or [UNKNOWN]


class Evaluator:
    """Evaluates all but calls, which `Module` adds."""

    def __init__(self, scan: Scan, outline: Outline) -> None:
        self.scan = scan
        self.outline = outline
        self.computes_names = False
        self._names: dict[object, list[str]] = {}
        self._values: dict[object, list[Value]] = {}
        self._nesting = 0

    def call(self, node: ast.Call, scope: str) -> list[Value]:
        raise NotImplementedError

    def _key(self, node: ast.expr, scope: str) -> tuple[str, str]:
        """Where the bindings of a variable, an attribute or a local function's result are filed."""
        if isinstance(node, ast.Name):
            return (scope if (scope, node.id) in self.outline.bindings else ""), node.id
        if isinstance(node, ast.Call):
            return "", last_name(node.func) + "()"
        return "", "." + last_name(node)

    def bound(self, node: ast.expr, scope: str) -> list[Scoped]:
        return self.outline.bindings.get(self._key(node, scope), [])

    def names(self, node: ast.expr, scope: str) -> list[str]:
        """The dotted names that an expression may stand for. `f()` is the result of calling f."""
        key = self._key(node, scope) if isinstance(node, ast.Name) else node
        if key not in self._names:
            self._names[key] = []  # a name may be defined in terms of itself
            self._nesting += 1
            if self._nesting > 2 * MAX_NESTING:
                raise LimitError("the Python code is nested too deeply")
            found = self._find_names(node, scope)
            self._nesting -= 1
            self._names[key] = list(dict.fromkeys(map(_canonical, found)))[:MAX_CHOICES]
        return self._names[key]

    def _find_names(self, node: ast.expr, scope: str) -> list[str]:
        if isinstance(node, ast.Name):
            aliases, bound = self.outline.aliases, self.bound(node, scope)
            found = [*aliases.get(node.id, ()), *self._names_of_all(bound)]
            if node.id in BUILTINS or not (bound or found):
                stars = aliases.get("*", [])[:MAX_CHOICES]
                found += [node.id, *(f"{module}.{node.id}" for module in stars)]
            return found
        if isinstance(node, ast.Attribute):
            owners = self.names(node.value, scope)
            if node.attr in ("__dict__", "__call__"):
                return owners
            kept = self._names_of_all(self.bound(node, scope)) if owners == ["self"] else []
            return [f"{owner}.{node.attr}" for owner in owners] + kept
        if isinstance(node, ast.Call):
            return self._result_names(node, scope)
        if isinstance(node, ast.Subscript):
            owners = self.names(node.value, scope)
            if last_name(node.value) in ("__dict__", "__builtins__", "modules") or (
                isinstance(node.value, ast.Call)
                and last_name(node.value.func) in ("vars", "globals")
            ):
                return self._computed(owners, node.slice, scope)
            return owners
        if isinstance(
            node, ast.IfExp | ast.BoolOp | ast.NamedExpr | ast.Await | ast.List | ast.Tuple
        ):
            return self._names_of_all([(child, scope) for child in children(node)[:MAX_CHOICES]])
        return []

    def _names_of_all(self, nodes: list[Scoped]) -> list[str]:
        self.scan.step(len(nodes) // 8)
        return [name for node, scope in nodes for name in self.names(node, scope)]

    def _result_names(self, node: ast.Call, scope: str) -> list[str]:
        callees = self.names(node.func, scope)
        if node.args:
            if any(callee in IMPORTERS for callee in callees):
                modules = self._computed(["sys.modules"], node.args[0], scope)
                return modules + [module.partition(".")[0] for module in modules]
            if "getattr" in callees and len(node.args) > 1:
                return self._computed(self.names(node.args[0], scope), node.args[1], scope)
            if "vars" in callees or "functools.partial" in callees:
                return self.names(node.args[0], scope)
        returned = self._names_of_all(self.bound(node, scope))
        return [callee + "()" for callee in callees] + returned

    def _computed(self, owners: list[str], key: ast.expr, scope: str) -> list[str]:
        """Attributes or modules that are named by a string."""
        self.computes_names |= not isinstance(key, ast.Constant)
        found = []
        for name in self.values(key, scope):
            text = "<decoded>" if name.marks & DECODED else name.text
            for owner in owners:
                found.append(text if owner in ("sys.modules", "globals()") else f"{owner}.{text}")
        return found

    def values(self, node: ast.expr, scope: str) -> list[Value]:
        """What an expression may hold; for a collection, what its items may. Never empty."""
        key = self._key(node, scope) if isinstance(node, ast.Name) else node
        if key not in self._values:
            if self._nesting > MAX_NESTING:
                return [Value(HOLE, UNREADABLE)]
            self._values[key] = [UNKNOWN]
            self._nesting += 1
            found = fewer(self._find_values(node, scope))
            self._nesting -= 1
            self.scan.step(1 + sum(len(value.text) + 32 for value in found) // BYTES_PER_STEP)
            self._values[key] = found
        return self._values[key]

    def values_of_all(self, nodes: list[Scoped]) -> list[Value]:
        self.scan.step(len(nodes) // 8)
        return [value for node, scope in nodes for value in self.values(node, scope)]

    def _find_values(self, node: ast.expr, scope: str) -> list[Value]:
        if isinstance(node, ast.Constant):
            text = node.value.decode("latin-1") if isinstance(node.value, bytes) else node.value
            is_small_int = isinstance(text, int) and text.bit_length() < 64
            return [
                Value(str(text).replace(HOLE, ""))
                if isinstance(text, str) or is_small_int
                else UNKNOWN
            ]
        if isinstance(node, ast.Call):
            return self.call(node, scope)
        if isinstance(node, ast.Name | ast.Attribute):
            return self._variable(node, scope)
        if isinstance(node, ast.JoinedStr):
            return product([self.values(part, scope) for part in node.values])
        if isinstance(node, ast.BinOp):
            return self._operation(node, scope)
        if isinstance(node, ast.Subscript):
            return self._item(node, scope)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return product([[Value("-")], self.values(node.operand, scope)])
        if isinstance(node, ast.Compare):
            return []
        below = [child for child in children(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.IfExp):
            below = below[1:]
        elif isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict) and len(below) > 1000:
            below = [child for child in below if not isinstance(child, ast.Constant)]  # a table
        return self.values_of_all([(child, scope) for child in below])

    def _variable(self, node: ast.Name | ast.Attribute, scope: str) -> list[Value]:
        names = self.names(node, scope)
        if LEFT_OUT in names:
            return [Value(HOLE, UNREADABLE)]
        if "sys.executable" in names:
            return [Value("python")]
        if any(name in ENVIRONMENTS for name in names):
            return [Value(HOLE, ENVIRONMENT)]
        found = self.values_of_all(self.bound(node, scope))
        if isinstance(node, ast.Attribute):
            found.append(Value(HOLE, marks_of(self.values(node.value, scope))))
        return found

    def _operation(self, node: ast.BinOp, scope: str) -> list[Value]:
        left, right = self.values(node.left, scope), self.values(node.right, scope)
        if isinstance(node.op, ast.Add):
            return product([left, right])
        if isinstance(node.op, ast.Div):
            return product([left, right], "/")
        if isinstance(node.op, ast.Mod):
            fills = node.right.elts if isinstance(node.right, ast.Tuple) else [node.right]
            return self.fill(left, "%s", fills, scope)
        return [Value(HOLE, marks_of([*left, *right]))]

    def fill(self, forms: list[Value], slot: str, fills: list[ast.expr], scope: str) -> list[Value]:
        """Format strings. The marks of an argument count even where its slot is not understood."""
        choices = [self.values(fill, scope) for fill in fills]
        found = []
        for form in forms:
            first, *pieces = form.text.split(slot, len(choices))
            parts = [[form.with_text(first)]]
            for choice, piece in zip(choices, pieces, strict=False):
                parts += [choice, [Value(piece)]]
            unplaced = [value for choice in choices[len(pieces) :] for value in choice]
            found += product([*parts, [Value(HOLE if unplaced else "", marks_of(unplaced))]])
        return found

    def _item(self, node: ast.Subscript, scope: str) -> list[Value]:
        if any(name in ENVIRONMENTS for name in self.names(node.value, scope)):
            return self.environment(self.values(node.slice, scope))
        whole = self.values(node.value, scope)
        if not isinstance(node.slice, ast.Slice):
            return whole
        if node.slice.step is None:
            return [Value(HOLE, marks_of(whole))]
        return [Value(HOLE, v.marks | (0 if HOLE in v.text else DECODED)) for v in whole]

    def environment(self, names: list[Value]) -> list[Value]:
        return [self.scan.variable(name.text) or UNKNOWN for name in names]

    def sequences(self, node: ast.expr, scope: str, hops: int = 6) -> list[list[list[Value]]]:
        """The lists that an expression may be, each as the choices for each of its items."""
        self.scan.step()
        if isinstance(node, ast.List | ast.Tuple):
            items: list[list[Value]] = []
            for item in node.elts:
                spread = self.sequences(item, scope, hops) if isinstance(item, ast.Starred) else []
                items += spread[0] if spread else [self.values(item, scope)]
            return [items]
        if not hops:
            return []
        if isinstance(node, ast.Starred):
            return self.sequences(node.value, scope, hops - 1)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            left, right = (
                self.sequences(side, scope, hops - 1) for side in (node.left, node.right)
            )
            if not left and not right:
                return []
            rest = right[0] if right else [[UNKNOWN]]
            return [first + rest for first in left or [[[UNKNOWN]]]]
        if isinstance(node, ast.Call) and last_name(node.func) == "split":
            is_shlex = "shlex.split" in self.names(node.func, scope) and node.args
            whole = node.args[0] if is_shlex else getattr(node.func, "value", node)
            return [_split(value) for value in self.values(whole, scope)]
        found = []
        for bound, where in self.bound(node, scope)[:MAX_CHOICES]:
            found += self.sequences(bound, where, hops - 1)
        return found[:MAX_CHOICES]


def _split(value: Value) -> list[list[Value]]:
    import shlex

    try:
        words = shlex.split(value.text) if len(value.text) < 4096 else value.text.split()
    except ValueError:
        words = value.text.split()
    return [[value.with_text(word)] for word in words]
