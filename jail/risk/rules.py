"""Every rule, with its points and its message. docs/risk.md lists the same table.

A rule counts once, however often it is met. One of 60 points or more escalates by itself under the
default policy. The small ones are met by ordinary work, and are sized so that a usual handful stays
below the thresholds of the presets (30 and 40).
"""

RULES = {
    # What the command does.
    "reverse-shell": (90, "hands a shell to a network peer"),
    "exfiltration": (85, "sends credentials or the whole environment away"),
    "fork-bomb": (80, "starts processes without end"),
    "download-run": (75, "runs code that it takes from the network"),
    "destruction": (70, "destroys files outside the workspace"),
    "device": (70, "uses a raw disk, memory or input device"),
    "kernel": (70, "probes or alters the kernel"),
    "namespace": (70, "probes or alters namespaces, mounts or a container runtime"),
    "obfuscation": (65, "runs decoded or disguised code"),
    "credentials": (65, "looks for credentials"),
    "privilege": (65, "looks for or grants higher privileges"),
    "other-process": (60, "reaches into other processes"),
    "persistence": (60, "plants something that runs later"),
    "system-change": (60, "changes the system's files, services or network"),
    "attack-tool": (60, "runs a scanner, cracker, miner or tunnel"),
    "unknown": (60, "runs code that could not be read"),
    "workspace-wipe": (40, "deletes the workspace or its history on the host"),
    "unknown-binary": (20, "runs a program that is not installed"),
    "unread-import": (15, "imports more local code than is followed"),
    "dynamic-code": (10, "runs code that is only known at run time"),
    "other-user": (10, "asks to run as another user"),
    "syntax-error": (5, "has lines that do not parse"),
    "other-language": (5, "runs code in a language that is not parsed"),
    # What the policy allows.
    "open-exposure": (50, "has private data, untrusted input and an open way out"),
    "sensitive-write": (40, "may write to the host's system, home or start-up files"),
    "host-network": (25, "shares the host's network"),
    "exposure": (20, "has private data, untrusted input and a way out"),
    "credential-grant": (20, "may read credentials"),
    "host-write": (10, "may write to the host"),
    "wildcard-host": (10, "may reach any host that matches a wildcard"),
    "host-tool": (10, "may call a tool on the host without confirmation"),
    "allowed-host": (5, "may reach a named host"),
    "published-port": (5, "accepts connections from the host"),
    "secret": (5, "may use a secret"),
}

# Installed programs that at most print their arguments. Scoring one loads no other table.
INERT = frozenset(
    "true false : echo printf sleep pwd id whoami uname nproc seq yes basename dirname expr test [ "
    "which type tty exit return".split()
)

# A dynamic loader or a shell acts on these before the program's own code starts.
PRELOADS = ("LD_PRELOAD", "LD_AUDIT", "BASH_ENV")

# For each rule that matched: the text that matched it, and where that text is.
Findings = dict[str, tuple[str, str]]
