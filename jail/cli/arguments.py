"""The options of `pyjail exec` and of the policy, declared as data, and the reading of them.

Importing click takes longer than a whole run, so `pyjail exec` is parsed here. click is given the
same declarations, and supplies help, completion and the wording of usage errors.
"""

from __future__ import annotations

from jail.policy.keys import KEYS
from jail.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.policy import Policy

    # For each option that was given, by name, all its values in order. A switch has none.
    Given = dict[str, list[str]]


class Option(Record):
    name: str
    flags: tuple[str, ...]
    metavar: str  # empty for a switch, which takes no value
    help: str


CWD = Option("cwd", ("--cwd",), "DIR", "Folder to start in.")
YES = Option("yes", ("--yes", "-y"), "", "Approve whatever would be asked.")
POLICY_FILE = Option(
    "policy_file",
    ("--policy",),
    "FILE",
    "A TOML policy. Flags override its values and add to its lists.",
)
POLICY_OPTIONS = (
    POLICY_FILE,
    *(Option(key.name, (key.flag,), key.metavar, key.help) for key in KEYS.values()),
)
EXEC_OPTIONS = (
    CWD,
    Option("receipt", ("--receipt",), "FILE", "Write the receipt there, as JSON."),
    Option("sandbox", ("--sandbox",), "NAME", "Run in this named sandbox, making it if need be."),
    YES,
    Option("quiet", ("--quiet", "-q"), "", "Print nothing of pyjail's own but errors."),
    *POLICY_OPTIONS,
)


def parse_exec(words: list[str]) -> tuple[list[str], Given] | None:
    """The command and the options in the words after `exec`.

    None means that nothing is to be run: the words ask for help, or hold a usage error.
    """
    options = {flag: option for option in EXEC_OPTIONS for flag in option.flags}
    given: Given = {}
    rest = words[::-1]
    while rest and rest[-1].startswith("-") and rest[-1] != "-":
        if (word := rest.pop()) == "--":
            break
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags, attached = [flag], [value] if equals else []
        else:  # short switches can be joined, as in -qy
            flags, attached = [f"-{letter}" for letter in word[1:]], []
        for flag in flags:
            option = options.get(flag)
            if option is None or (attached and not option.metavar) or not rest:
                return None
            values = given.setdefault(option.name, [])
            if option.metavar:
                values += attached or [rest.pop()]
    return (rest[::-1], given) if rest and not repeats_policy_file(given) else None


def repeats_policy_file(given: Given) -> bool:
    """That is refused, since keeping the last file would silently drop the other's limits."""
    return len(given.get(POLICY_FILE.name, ())) > 1


def last_value(given: Given, name: str) -> str | None:
    return given[name][-1] if name in given else None


def read_policy(given: Given) -> Policy | None:
    """None if no option of the policy was given. Bad values raise `PolicyError`."""
    file, names = last_value(given, POLICY_FILE.name), [name for name in KEYS if name in given]
    if file is None and not names:
        return None
    from jail.policy import flags

    words = {name: flags.argument(KEYS[name], given[name]) for name in names}
    return flags.from_flags(words, file)
