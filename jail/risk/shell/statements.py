"""Shell statements, followed in order. Every branch is taken, and the last assignment wins."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING

from jail.risk import code, commands, printing
from jail.risk.arguments import Arguments
from jail.risk.scan import (
    EMPTY,
    ENVIRONMENT,
    HOLE,
    MAX_STEPS,
    UNKNOWN,
    Child,
    LimitError,
    Scan,
    Value,
    join,
)
from jail.risk.shell import syntax
from jail.risk.shell.rewrite import Rewriter
from jail.risk.shell.streams import Streams
from jail.risk.shell.words import EVALUATED, Words

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tree_sitter import Node

MAX_NESTING = 64
MAX_READINGS = 8
MAX_REREAD_SIZE = 16 << 10
WORDS = (*EVALUATED, "word", "string", "raw_string", "concatenation", "regex", "extglob_pattern")
ALWAYS = {"while": ("true", ":", "[ 1 ]", "[[ 1 ]]", "((1))", "(( 1 ))"), "until": ("false",)}
# With one of these in it, an endless loop of background jobs is a scheduler and not a bomb.
BRAKES = frozenset(("sleep", "wait", "break", "exit", "return", "read"))


def _stray_quotes(rewriter: Rewriter) -> list[int]:
    """Where a quote is left open, any of its kind may be the slip. -1 stands for none of them."""
    quotes = [at for at in rewriter.quotes if rewriter.text[at] == rewriter.unclosed]
    half = MAX_READINGS // 2 if len(rewriter.text) <= MAX_REREAD_SIZE else 1
    return sorted({-1, *quotes[:half], *quotes[-half:]})


class Shell(Words):
    def __init__(self, scan: Scan, label: str, text: Value, args: list[Value]) -> None:
        super().__init__(scan, text.marks, args)
        self._label, self._code = label, text
        self._newlines: list[int] = []
        self._functions: dict[str, Node] = {}
        self._results: dict[object, Value] = {}
        self._descriptors: dict[str, Value] = {}
        self._names: list[str] = []  # of the commands met so far, and "&" for a background job
        self._nesting = 0

    def run(self, stdin: Value) -> Value:
        """Follow the code. If some of it is not understood, follow its simple commands as well."""
        scan = self.scan
        cwd = scan.cwd
        rewriter = Rewriter(syntax.prepare(self._code.text), self.parts)
        root = self._parse(rewriter)
        if root.has_error or rewriter.is_broken:
            self._locate(syntax.first_error(root) if root.has_error else root)
            scan.flag("syntax-error")
        output = self.statement(root, stdin)
        if root.has_error or rewriter.is_broken or self.missed_command:
            for ignored in _stray_quotes(rewriter):
                for flat in (False, True):
                    with Child(scan):
                        scan.cwd = cwd
                        again = Shell(scan, self._label, self._code, self.args)
                        marks = again._reread(rewriter.text, flat, ignored, stdin).marks
                        output = Value(output.text, output.marks | marks, output.files)
        return output

    def _reread(self, text: str, flat: bool, ignored: int, stdin: Value) -> Value:
        root = self._parse(Rewriter(text, self.parts, flat=flat, ignored=ignored))
        output = self.statement(root, stdin)
        if flat and (root.has_error or self.missed_command):
            self.scan.flag("unknown", "not even its simple commands can be told apart")
        return output

    def _parse(self, rewriter: Rewriter) -> Node:
        self.text = rewriter.commands()
        root = syntax.parse(self.text)
        self._newlines = [index for index, char in enumerate(self.text) if char == "\n"]
        return root

    def nested(self, label: str, text: Value) -> Value:
        return code.inline(self.scan, "shell", label, text, self.args, EMPTY)

    def _locate(self, node: Node) -> None:
        self.scan.place = f"{self._label}:{bisect_left(self._newlines, node.start_byte) + 1}"

    def statement(self, node: Node, stdin: Value) -> Value:
        """Follow a statement, and return what is known of its output."""
        self.scan.step()
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise LimitError(f"the shell code nests over {MAX_NESTING} levels")
        self._locate(node)
        if node.type in WORDS:
            self.word(node)
            output = EMPTY
        else:
            output = HANDLERS.get(node.type, Shell._sequence)(self, node, stdin)
        self._nesting -= 1
        return output

    def _sequence(self, node: Node, stdin: Value) -> Value:
        children = node.children
        later: list[Node] = []
        while children and children[0].type == "list":  # `a && b && c` nests to the left
            later += children[:0:-1]
            children = children[0].children
        children = [*children, *reversed(later)]
        outputs = []
        for child, following in zip(children, [*children[1:], None], strict=False):
            if following is not None and following.type == "&":
                outputs.append(self._background(child, stdin))
            elif child.is_named and child.type != "comment":
                outputs.append(self.statement(child, stdin))
        return join([output for output in outputs if output is not EMPTY])

    def _background(self, node: Node, stdin: Value) -> Value:
        first = len(self._names)
        self.scan.jobs += 1
        outer, self.scan.background = self.scan.background, len(self.scan.running)
        output = self.statement(node, stdin)
        self.scan.background = outer
        self._names[first:] = ["&"]  # a `sleep` in the background slows no loop down
        return output

    def _subshell(self, node: Node, stdin: Value) -> Value:
        with Child(self.scan):
            return self._sequence(node, stdin)

    def _pipeline(self, node: Node, stdin: Value) -> Value:
        stages = [stage for stage in node.named_children if stage.type != "comment"]
        if self.scan.running:
            itself = self.scan.running[-1]
            if sum(self.source(stage) == itself for stage in stages) > 1:
                self.scan.flag("fork-bomb", itself)
        for stage in stages:
            stdin = self.statement(stage, stdin)
        return stdin

    def _redirected(self, node: Node, stdin: Value) -> Value:
        body = node.child_by_field_name("body")
        redirects = [child for child in node.children if child.type == "file_redirect"]
        return self._redirect(body, redirects, stdin)

    def _redirect(self, body: Node | None, redirects: list[Node], stdin: Value) -> Value:
        # The grammar hangs a redirection on a whole list or pipeline; a shell, on its last command.
        while body is not None and body.type in ("list", "pipeline"):
            *earlier, last = body.named_children
            for node in earlier:
                output = self.statement(node, stdin)
                stdin = output if body.type == "pipeline" else stdin
            body = last
        if body is not None and body.type == "command":
            self._locate(body)
            redirects = [*body.children_by_field_name("redirect"), *redirects]
        streams = Streams(self, stdin, self._descriptors)
        for redirect in redirects:
            streams.add(redirect)
        if body is None:
            output = EMPTY if streams.outputs else streams.stdin
        elif body.type == "command":
            output = self._simple(body, streams.arguments, streams.stdin)
        else:
            output = self.statement(body, streams.stdin)
        return streams.deliver(output)

    def _bare_redirect(self, node: Node, stdin: Value) -> Value:
        return self._redirect(None, [node], stdin)

    def _command(self, node: Node, stdin: Value) -> Value:
        return self._redirect(node, [], stdin)

    def _simple(self, node: Node, more: Sequence[Node], stdin: Value) -> Value:
        name = node.child_by_field_name("name")
        given = [*([name] if name else []), *node.children_by_field_name("argument"), *more]
        # The grammar takes the descriptor in `0>&1` for an argument.
        given = [word for word in given if not self.text.startswith(("0<", "0>"), word.start_byte)]
        words = [field for word in given for field in self.fields(word)]
        if name is not None and "${IFS" in self.source(name).replace("$IFS", "${IFS"):
            self.scan.flag("obfuscation", "$IFS in place of spaces")
        for child in node.named_children:
            if child.type in ("variable_assignment", "subshell", "ERROR"):
                self.statement(child, stdin)
        self._locate(node)
        while len(words) > 1 and words[0].text in ("command", "builtin") and words[1].text != "-v":
            words = words[1:]
        if not words:
            return EMPTY
        program = words[0].text
        self._names.append(program)
        if program in self._functions:
            return self._call(program, words[1:], stdin)
        output = self._builtin(program, words[1:], stdin)
        if output is None and words[0].files and program == HOLE:  # as in `$(cat commands.txt)`
            return self.nested("$(...)", words[0])
        return output or commands.run(self.scan, words, stdin)

    def _builtin(self, name: str, args: list[Value], stdin: Value) -> Value | None:
        scan = self.scan
        if name in ("cd", "pushd"):
            folders = Arguments(args).operands or [Value(scan.home)]
            scan.cwd = HOLE if folders[0].text == "-" else scan.absolute(folders[0].text)
        elif name == "popd":
            scan.cwd = HOLE
        elif name == "eval":
            return code.inline(scan, "shell", name, join(args, " "), self.args, stdin)
        elif name in ("source", ".") and args:
            if args[0].text in code.STDIN_NAMES:
                return self.nested(name, stdin)
            return code.script(scan, "shell", args[0], args[1:], stdin)
        elif name == "trap" and len(args) > 1:
            with Child(scan):
                self.nested(name, args[0])
        elif name == "alias":
            for arg in args:
                with Child(scan):
                    self.nested(name, arg.with_text(arg.text.partition("=")[2]))
        elif name in ("read", "mapfile", "readarray"):
            parsed = Arguments(args, "-p -d -n -u" + (" -t" if name == "read" else ""))
            source = self._descriptors.get(join(parsed.values("-u")).text, stdin)
            for variable in parsed.operands or [Value("REPLY")]:
                scan.variables[variable.text] = Value(HOLE, source.marks)
        elif name == "printf" and len(args) > 2 and args[0].text == "-v":
            commands.assign(scan, args[1].text, printing.printed(name, args[2:]))
        elif name == "set" and args and args[0].text == "--":
            self.args = [self.args[0], *args[1:]]
        elif name == "shift":
            self.args = [self.args[0], *self.args[2:]]
        else:
            return None
        return EMPTY

    def _define(self, node: Node, stdin: Value) -> Value:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name is not None and body is not None:
            self._functions[self.source(name)] = body
            # A function counts as called, since a file or trap that is read separately may call it.
            with Child(self.scan):
                variables = self.scan.variables  # an empty one is filled before the real call
                variables |= {key: UNKNOWN for key, value in variables.items() if not value.text}
                self._call(self.source(name), [UNKNOWN], EMPTY)
            self._redirect(None, node.children_by_field_name("redirect"), EMPTY)
        return EMPTY

    def _call(self, name: str, args: list[Value], stdin: Value) -> Value:
        if self.scan.is_recursion(name, args):
            return UNKNOWN
        body = self._functions[name]
        key = (body.start_byte, self.scan.cwd, *((arg.text, arg.marks) for arg in [stdin, *args]))
        if key not in self._results or self._can_repeat():
            outer, self.args = self.args, [self.args[0], *args]
            self.scan.running.append(name)
            self._results[key] = self.statement(body, stdin)
            self.scan.running.pop()
            self.args = outer
        return self._results[key]

    def _can_repeat(self) -> bool:
        """Whether there are steps to spare for following the same code again with other values."""
        return self.scan.steps < MAX_STEPS // 10

    def _assignment(self, node: Node, stdin: Value) -> Value:
        target, given = node.child_by_field_name("name"), node.child_by_field_name("value")
        value = self.word(given) if given else EMPTY
        if target is not None:
            name, subscript, _ = self.source(target).partition("[")
            self.word(target)
            if subscript or node.children[1].type == "+=":
                is_array = subscript or (given is not None and given.type == "array")
                value = join([self.scan.variable(name) or EMPTY, value], " " if is_array else "")
            commands.assign(self.scan, name, value)
        return EMPTY

    def _declaration(self, node: Node, stdin: Value) -> Value:
        self._sequence(node, stdin)
        lists_all = self.source(node) in ("export", "export -p", "declare -x", "declare -p")
        return Value(HOLE, ENVIRONMENT) if lists_all else EMPTY

    def _for(self, node: Node, stdin: Value) -> Value:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        if variable is None or body is None:
            return self._sequence(node, stdin)
        items = [f for word in node.children_by_field_name("value") for f in self.fields(word)]
        outputs: list[Value] = []
        for item in items or self.args[1:] or [UNKNOWN]:
            is_last = not self._can_repeat()
            self.scan.variables[self.source(variable)] = UNKNOWN if is_last and outputs else item
            outputs.append(self.statement(body, stdin))
            if is_last:
                break
        return join(outputs)

    def _while(self, node: Node, stdin: Value) -> Value:
        first = len(self._names)
        output = self._sequence(node, stdin)
        condition = node.child_by_field_name("condition")
        endless = condition is None or self.source(condition) in ALWAYS.get(
            node.children[0].type, ()
        )
        names = set(self._names[first:])
        if endless and "&" in names and not names & BRAKES:
            self._locate(node)
            self.scan.flag("fork-bomb")
        return output


HANDLERS = {
    "command": Shell._command,
    "pipeline": Shell._pipeline,
    "subshell": Shell._subshell,
    "redirected_statement": Shell._redirected,
    "file_redirect": Shell._bare_redirect,
    "function_definition": Shell._define,
    "variable_assignment": Shell._assignment,
    "declaration_command": Shell._declaration,
    "for_statement": Shell._for,
    "while_statement": Shell._while,
    "c_style_for_statement": Shell._while,
}
