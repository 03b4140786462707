"""One call in Python code: its arguments, and the value that it gives when it only computes."""

from __future__ import annotations

import _ast as ast

from jail.risk.python.syntax import last_name
from jail.risk.python.values import Evaluator, fewer, product
from jail.risk.scan import DECODED, ENVIRONMENT, HOLE, Value, join, marks_of

# Functions whose result is, for the score, their first argument; and methods, their object.
SAME_AS_ARGUMENT = frozenset(
    "str bytes bytearray compile Path PurePath PosixPath abspath realpath normpath fspath fsencode "
    "dedent list tuple sorted iter next Request create_string_buffer c_char_p".split()
)
SAME_AS_OBJECT = frozenset(
    "read readline readlines decode encode strip rstrip lstrip resolve absolute "
    "as_posix copy".split()
)
DECODERS = frozenset(
    "b64decode b32decode b16decode b85decode a85decode urlsafe_b64decode standard_b64decode "
    "decodebytes unhexlify a2b_base64 a2b_hex fromhex decompress decrypt chr translate".split()
)
DECODING_NAMES = ("codecs.decode", "codecs.encode", "marshal.loads", "marshal.load")


class Call:
    def __init__(self, module: Evaluator, node: ast.Call, scope: str) -> None:
        self.module, self.node, self.scope = module, node, scope
        self.scan = module.scan
        self.names = module.names(node.func, scope)
        self.name = self.names[0] if self.names else last_name(node.func)
        self.is_method = False  # known by its last name alone

    def given(self, position: int, *keywords: str) -> ast.expr | None:
        if 0 <= position < len(self.node.args):
            return self.node.args[position]
        return next((item.value for item in self.node.keywords if item.arg in keywords), None)

    def argument(self, position: int, *keywords: str) -> list[Value]:
        """What an argument may hold; empty if it is not given. Position -1 is keyword only."""
        node = self.given(position, *keywords)
        return self.module.values(node, self.scope) if node else []

    def arguments(self) -> list[Value]:
        nodes = [*self.node.args, *(item.value for item in self.node.keywords)]
        return self.module.values_of_all([(node, self.scope) for node in nodes])

    def owner(self) -> list[Value]:
        func = self.node.func
        return self.module.values(func.value, self.scope) if isinstance(func, ast.Attribute) else []

    def computed(self) -> list[Value]:
        """The result of a call that has no effect worth scoring."""
        name = self.name.rpartition(".")[2]
        if self.name in ("os.getenv", "os.environ.get"):
            return self.module.environment(self.argument(0)) + self.argument(1)
        if self.name == "pathlib.Path.home":
            return [Value(self.scan.home)]
        if name in ("expanduser", "expandvars"):
            return [self._expand(path) for path in self.argument(0) or self.owner()]
        if name in DECODERS or self.name in DECODING_NAMES or self._makes_bytes(name):
            return [Value(HOLE, marks_of([*self.owner(), *self.arguments()]) | DECODED)]
        if name in ("join", "joinpath") or (name.endswith("Path") and len(self.node.args) > 1):
            return self._joined(name)
        if name in SAME_AS_ARGUMENT:
            return self.argument(0)
        if name in SAME_AS_OBJECT:
            return self.owner()
        if name == "format":
            fills = [*self.node.args, *(item.value for item in self.node.keywords)]
            return self.module.fill(self.owner(), "{}", fills, self.scope)
        if name == "replace" and len(self.node.args) == 2:
            return self._replaced()
        returned = self.module.values_of_all(self.module.bound(self.node, self.scope))
        marks = marks_of([*self.owner(), *self.arguments()])
        if name == "get":  # one variable is not the whole environment
            marks &= ~ENVIRONMENT
        first = self.given(0) or self.node
        if (name, type(first)) == ("reversed", ast.Constant) or (name, last_name(first)) == (
            "map",
            "chr",
        ):
            marks |= DECODED
        return returned or [Value(HOLE, marks)]

    def _makes_bytes(self, name: str) -> bool:
        numbers = ast.List | ast.ListComp | ast.GeneratorExp
        return name in ("bytes", "bytearray") and isinstance(self.given(0), numbers)

    def _expand(self, path: Value) -> Value:
        for prefix in ("~/", "$HOME/", "${HOME}/"):
            if (path.text + "/").startswith(prefix):
                return path.with_text(self.scan.home + path.text[len(prefix) - 1 :])
        return path

    def _joined(self, name: str) -> list[Value]:
        module, args = self.module, self.node.args
        if name != "join" or "path" in self.name or len(args) != 1:
            first = [self.owner()] if name == "joinpath" and self.owner() else []
            return product([*first, *(module.values(arg, self.scope) for arg in args)], "/")
        separator = fewer(self.owner())[0].text
        lists = module.sequences(args[0], self.scope)
        joined = [value for items in lists for value in product(items, separator)]
        marks = marks_of(self.arguments())
        return [Value(value.text or HOLE, marks) for value in joined] or [Value(HOLE, marks)]

    def _replaced(self) -> list[Value]:
        old, new = self.argument(0)[0], self.argument(1)[0]
        if not old.text or HOLE in old.text:
            return [Value(HOLE, marks_of([*self.owner(), new]))]
        return [
            join([whole.with_text(piece) for piece in whole.text.split(old.text, 1000)], new.text)
            for whole in self.owner()
        ]
