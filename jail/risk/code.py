"""Code about to be run: ask where it came from, then call the reader for its language."""

from __future__ import annotations

from jail.risk import paths
from jail.risk.scan import (
    DECODED,
    DOWNLOADED,
    HOLE,
    MAX_DEPTH,
    SOCKET,
    UNKNOWN,
    UNREADABLE,
    LimitError,
    Scan,
    Value,
)

STDIN_NAMES = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
# `python -m` with one of these runs the script or module that follows.
PYTHON_RUNNERS = ("pdb", "cProfile", "profile", "trace", "runpy")


def check_origin(scan: Scan, code: Value, subject: str = "") -> bool:
    """Flag code that came from the network or from a decoder, and say whether it did."""
    if code.marks & SOCKET:
        scan.flag("reverse-shell", subject)
    elif code.marks & DOWNLOADED:
        scan.flag("download-run", subject)
    elif code.marks & DECODED:
        scan.flag("obfuscation", subject)
    return bool(code.marks & (SOCKET | DOWNLOADED | DECODED))


def binary(scan: Scan, path: str) -> None:
    """Note that a program or library runs which is neither installed nor a script."""
    made = scan.written.get(path) or Value(HOLE, 0 if scan.read(path, 1) else scan.unpacked)
    if not check_origin(scan, made, scan.label(path)):
        scan.flag("unknown-binary", scan.label(path))


def inline(
    scan: Scan, language: str, label: str, code: Value, args: list[Value], stdin: Value
) -> Value:
    """Follow code that is given as text. For a shell, `args` starts at `$0`."""
    return _follow(scan, language, scan.inline_label(label), scan.load(code), args, stdin, None)


def script(scan: Scan, language: str, name: Value, args: list[Value], stdin: Value) -> Value:
    """Follow code in a file."""
    path = scan.absolute(name.text)
    if scan.is_recursion(path, args) or scan.installed(path):
        return UNKNOWN
    opened = paths.read(scan, name)
    if language == "other":
        check_origin(scan, opened, scan.label(path))
        scan.flag("other-language", scan.label(path))
        return UNKNOWN
    code = scan.content(path)
    if code is None and language == "python" and (code := scan.content(f"{path}/__main__.py")):
        path += "/__main__.py"
    if code is None:
        missing = Value(HOLE, opened.marks | scan.unpacked)
        if not check_origin(scan, missing, scan.label(path)) and HOLE in path:
            scan.flag("dynamic-code")
        return UNKNOWN
    scan.running.append(path)
    try:
        return _follow(scan, language, scan.label(path), code, [name, *args], stdin, path)
    finally:
        scan.running.pop()


def module(scan: Scan, name: str, args: list[Value], stdin: Value) -> Value:
    """Follow `python -m name`, as far as that is code in the workspace."""
    if name in PYTHON_RUNNERS:
        for index, arg in enumerate(args):
            if arg.text.endswith(".py"):
                return script(scan, "python", arg, args[index + 1 :], stdin)
    scan.readers.python_module(scan, name, stdin)
    return Value(HOLE, DECODED if name in ("base64", "gzip") else 0)


def _follow(
    scan: Scan,
    language: str,
    label: str,
    code: Value,
    args: list[Value],
    stdin: Value,
    path: str | None,
) -> Value:
    text = code.text.strip()
    # A download that only fills a gap in a shell command is judged by where that gap is.
    fills_gap = language == "shell" and HOLE in text and not text.startswith(HOLE)
    accounted = not fills_gap and check_origin(scan, code, label if path else "")
    if code.marks & UNREADABLE:
        scan.flag("unknown", f"{label} is binary or too large")
    elif HOLE in text and not accounted and not fills_gap:
        scan.flag("dynamic-code")
    if not text.strip(HOLE + " \n"):
        return Value(HOLE, code.marks) if text else code
    scan.charge(code.text)
    if scan.depth >= MAX_DEPTH:
        raise LimitError(f"it nests over {MAX_DEPTH} scripts")
    place = scan.place
    scan.depth += 1
    output = scan.readers.source(scan, language, label, code, args, stdin, path)
    scan.depth -= 1
    scan.place = place
    return output
