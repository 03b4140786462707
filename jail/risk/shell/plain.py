"""A shell command that is only words needs no parser, which takes longer to load than a jail."""

from __future__ import annotations

from jail.risk import commands
from jail.risk.scan import Scan, Value

PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-./:,+=@%")
# First words that the shell itself acts on, or that make the text a syntax error.
SPECIAL = frozenset(
    "cd pushd eval source . trap alias read mapfile readarray set shift printf command builtin "
    "export declare typeset local readonly unset if then elif else fi for select while until do "
    "done case esac function in".split()
)


def follow(scan: Scan, label: str, code: Value, args: list[Value], stdin: Value) -> Value:
    text = code.text.strip()
    words = text.split()
    if PLAIN.issuperset(text) and words[0] not in SPECIAL and "=" not in words[0]:
        scan.place = f"{label}:{code.text.partition(words[0])[0].count(chr(10)) + 1}"
        return commands.run(scan, [Value(word) for word in words], stdin)

    from jail.risk.shell.statements import Shell

    return Shell(scan, label, code, args).run(stdin)
