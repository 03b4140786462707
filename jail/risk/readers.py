"""The reader for each language, imported only when code in that language is met.

The readers call one another: a shell script starts Python, which starts a shell. They do so through
`Scan.readers`, which is this module, so that none of them has to import the others.
"""

from __future__ import annotations

from jail.risk import commands
from jail.risk.scan import Scan, Value


def command(scan: Scan, words: list[Value], stdin: Value) -> Value:
    return commands.run(scan, words, stdin)


def python_module(scan: Scan, name: str, stdin: Value) -> None:
    from jail.risk.python import modules

    modules.run_module(scan, name, stdin)


def source(
    scan: Scan,
    language: str,
    label: str,
    code: Value,
    args: list[Value],
    stdin: Value,
    path: str | None,
) -> Value:
    if language == "shell":
        from jail.risk.shell import plain

        return plain.follow(scan, label, code, args, stdin)
    if language == "python":
        from jail.risk.python import modules

        return modules.follow(scan, label, code, stdin, path)
    from jail.risk import foreign

    return foreign.follow(scan, label, code.text)
