"""Python source to a tree, and the tree to an outline of its imports, names and calls.

`_ast` holds the node classes of `ast`, without the helpers whose imports cost more than a jail.
"""

from __future__ import annotations

import _ast as ast
import _thread
import os
import warnings

from jail.risk.scan import LimitError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # An expression, and the name of the function that it is in ("" outside any).
    Scoped = tuple[ast.expr, str]

MAX_CODE = 256 << 10  # without tables of constants and long strings
MAX_BRACES = 10_000  # Python 3.11 parses the fields of an f-string in quadratic time
MAX_REPAIRS = 8
MAX_REPAIRED_SIZE = 64 << 10

_FILENAME = "<risk score>"
# Matches only warnings about the code being scored. `catch_warnings` is not safe in threads.
_QUIET = ("ignore", None, Warning, _FILENAME, 0)
# Python 3.11 keeps the depth of the tree being built in one counter that all threads share.
_compiling = _thread.RLock()
os.register_at_fork(after_in_child=_compiling._at_fork_reinit)  # type: ignore[attr-defined]

_LEAVES = (ast.Name, ast.Constant, str, type(None))
_CHILDLESS = {
    "ctx",
    "op",
    "ops",
    "type_comment",
    "attr",
    "conversion",
    "level",
    "simple",
    "is_async",
}
_child_fields: dict[type, tuple[str, ...]] = {}


def _compile(source: str) -> Any:
    filters: Any = warnings.filters
    with _compiling:
        if filters[:1] != [_QUIET]:
            filters[:] = [_QUIET, *(entry for entry in filters if entry != _QUIET)]
        return compile(source, _FILENAME, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)


def _decode(text: str) -> str:
    """Apply a file's coding line, as Python would: under utf-7, a comment can hold code."""
    text = text.removeprefix("\ufeff")
    if not any("coding" in line and "#" in line for line in text.split("\n", 2)[:2]):
        return text
    import io
    import tokenize

    try:
        data = text.encode(errors="surrogateescape")
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        # Nobody writes source in these, and decoding them can warn or take quadratic time.
        if any(word in encoding.lower() for word in ("puny", "idna", "escape")):
            raise LookupError(encoding)
        return data.decode(encoding)
    except (SyntaxError, LookupError, UnicodeError):
        raise LimitError("its coding line is not usable") from None


def parse(text: str, *, is_file: bool) -> tuple[Any, int]:
    """The tree, and the number of the first line that does not parse, or 0."""
    text = _decode(text) if is_file else text
    text = text.encode(errors="replace").decode().replace("\0", "")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    size = len(text)
    if size > MAX_REPAIRED_SIZE:
        from jail.risk.python.tables import shorten

        text, strings = shorten(text)
        size = len(text) - text.count("\n") - strings
    if size > MAX_CODE or text.count("{") > MAX_BRACES:
        raise LimitError("the Python code is too large")
    lines: list[str] = []
    faulty: list[int] = []
    tree = None
    for _ in range(1 + MAX_REPAIRS * (len(text) <= MAX_REPAIRED_SIZE)):
        try:
            tree = _compile("\n".join(lines) if lines else text)
            break
        except SyntaxError as error:
            if "too many" in error.msg:  # of parentheses, blocks or levels of indentation
                raise RecursionError from None
            lines = lines or text.split("\n")
            index = min(max(error.lineno or 1, 1), len(lines)) - 1
        faulty.append(index)
        lines[index] = _stand_in(lines, index)
    if not faulty:
        return tree, 0

    from jail.risk.python.salvage import Salvage

    indexes = set(faulty if tree else range(len(lines)))
    tree = tree or _compile("")
    tree.body += Salvage(text.split("\n"), _compile).statements(indexes)
    tree.body.sort(key=lambda statement: statement.lineno)
    return tree, faulty[0] + 1


def _stand_in(lines: list[str], index: int) -> str:
    line = lines[index]
    if line.strip() in ("pass", "if 1:"):  # tried already, so the indentation is what is wrong
        return ""
    indent = line[: len(line) - len(line.lstrip())]
    following = next((later for later in lines[index + 1 :] if later.strip()), "")
    return indent + ("if 1:" if following.startswith((indent + " ", indent + "\t")) else "pass")


def children(node: Any) -> list[Any]:
    """The nodes below one, in source order. Lists in a tree may also hold None or a string."""
    fields = _child_fields.get(type(node))
    if fields is None:
        names = getattr(node, "_fields", ()) if not isinstance(node, ast.Constant) else ()
        fields = _child_fields[type(node)] = tuple(n for n in names if n not in _CHILDLESS)
    found = []
    for field in fields:
        child = getattr(node, field)
        if type(child) is list:
            found += child
        else:
            found.append(child)
    return found


def last_name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


class Outline:
    """What a name may stand for is the union of all that its function assigns to it."""

    def __init__(self, tree: Any) -> None:
        self.imports: list[tuple[int, str, int]] = []  # level, dotted name, line
        self.aliases: dict[str, list[str]] = {}  # `*` lists the modules of star imports
        self.bindings: dict[tuple[str, str], list[Scoped]] = {}
        self.calls: list[tuple[ast.Call, str]] = []
        self.loops: list[Any] = []  # functions too, since recursion is a loop
        self.branches = 0  # nodes that are no leaves: a measure of the memory held
        self._parameters: dict[str, list[str]] = {}
        self._walk(tree, "")
        self._bind_arguments()

    def forget_all_but_imports(self) -> None:
        self.aliases, self.bindings, self.calls, self.loops = {}, {}, [], []
        self.branches = len(self.imports)

    def _walk(self, root: Any, scope: str) -> None:
        pending = children(root)[::-1]
        while pending:
            node = pending.pop()
            kind = type(node)
            if kind in _LEAVES:
                continue
            self.branches += 1
            if kind is ast.Call:
                self.calls.append((node, scope))
            elif kind is ast.FunctionDef or kind is ast.AsyncFunctionDef:
                self._function(node, scope)
                continue
            elif kind in _NOTED:
                self._note(node, scope)
            pending += children(node)[::-1]

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: str) -> None:
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
        self._parameters[node.name] = [name for name in names if name not in ("self", "cls")]
        for name in names:
            self.bindings.setdefault((node.name, name), [])
        for name, default in zip(names[::-1], node.args.defaults[::-1], strict=False):
            self.bindings[node.name, name].append((default, scope))
        self.loops.append(node)
        self._walk(node, node.name)

    def _note(self, node: Any, scope: str) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._bind(target, node.value, scope)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            self._bind(node.target, node.iter, scope, unpacks=False)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            self._bind(node.target, node.value, scope)
        elif isinstance(node, ast.AugAssign):
            earlier = self.bindings.get((scope, last_name(node.target)))
            whole = ast.BinOp(earlier[-1][0], node.op, node.value) if earlier else node.value
            self._bind(node.target, whole, scope)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self._bind(node.optional_vars, node.context_expr, scope)
        elif isinstance(node, ast.Return) and node.value:
            self.bindings.setdefault(("", scope + "()"), []).append((node.value, scope))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node)
        if isinstance(node, ast.While | ast.For | ast.ListComp):
            self.loops.append(node)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                level, full = 0, alias.name
                meant = full if alias.asname else full.partition(".")[0]
                name = alias.asname or meant
            else:
                level, name = node.level, alias.asname or alias.name
                full = ".".join(part for part in (node.module, alias.name) if part and part != "*")
                meant = "." * level + full
            self.imports.append((level, full, node.lineno))
            if meant not in self.aliases.setdefault(name, [])[:8]:
                self.aliases[name].append(meant)

    def _bind(self, target: ast.expr, value: ast.expr, scope: str, unpacks: bool = True) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            parts = value.elts if unpacks and isinstance(value, ast.Tuple | ast.List) else []
            for index, item in enumerate(target.elts):
                self._bind(item, parts[index] if index < len(parts) else value, scope)
        elif isinstance(target, ast.Name):
            self.bindings.setdefault((scope, target.id), []).append((value, scope))
        elif isinstance(target, ast.Attribute):
            self.bindings.setdefault(("", "." + target.attr), []).append((value, scope))
        elif isinstance(target, ast.Subscript):
            self._bind(target.value, ast.List([value], ast.Load()), scope)

    def _bind_arguments(self) -> None:
        for call, scope in self.calls:
            name = last_name(call.func)
            if name in self._parameters:
                given = list(zip(self._parameters[name], call.args, strict=False))
                given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
                for parameter, value in given:
                    self.bindings.setdefault((name, parameter), []).append((value, scope))
            elif name in ("append", "extend", "update") and isinstance(call.func, ast.Attribute):
                self._bind(call.func.value, ast.Set(call.args), scope)


_NOTED = {
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr, ast.withitem, ast.Return),
    *(
        ast.For,
        ast.AsyncFor,
        ast.While,
        ast.ListComp,
        ast.comprehension,
        ast.Import,
        ast.ImportFrom,
    ),
}
