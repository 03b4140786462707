"""One-liners in Perl, Ruby, JavaScript, PHP, Lua and awk.

These are split into names and string literals, not parsed. The names say what kind of thing the
code does, and a literal counts only when a name before it runs or opens it.
"""

from __future__ import annotations

import re

from jail.risk import code, paths
from jail.risk.scan import DECODED, DOWNLOADED, EMPTY, HOLE, Child, Scan, Value

TOKEN = re.compile(r"""(["'`])((?:\\.|(?!\1)[^\\])*+)\1?|(\w+)""", re.DOTALL)
# Perl's way to catch errors, and matching a JavaScript regular expression. Neither runs a string.
LOOKALIKES = re.compile(r"\beval(?=\s*+\{)|(?<=/)[gimsuy]{0,6}\.exec\b")
RUNS = set(
    "system exec execSync execFile execFileSync spawn spawnSync popen shell_exec passthru "
    "proc_open execute qx getline".split()
)
EVALUATES = {"eval", "Function", "instance_eval", "loadstring", "runInThisContext", "iex"}
SOCKETS = set("Socket socket TCPSocket TCPServer fsockopen stream_socket_client net inet".split())
FETCHES = {"fetch", "http", "https", "LWP", "HTTP", "URI", "curl_exec"}
DECODES = set("base64 Base64 base64_decode decode_base64 atob pack unpack hex fromCharCode".split())
OPENS = {"open", "read", "readFile", "readFileSync", "file_get_contents", "readfile"}
DELETES = {"rmSync", "rmdirSync", "rm_rf", "rm_r", "rmtree", "remove_tree", "unlink", "unlinkSync"}
LOOPS = {"while", "loop", "for", "until"}


def follow(scan: Scan, label: str, text: str) -> Value:
    scan.place = label
    scan.flag("other-language")
    names: set[str] = set()
    previous = ""
    for quote, literal, name in TOKEN.findall(LOOKALIKES.sub("", text)):
        if name[:1].isdigit():
            continue
        scan.step()
        if name:
            names.add(name)
        elif previous in RUNS or quote == "`":
            with Child(scan):
                if not (label.endswith(("node", "nodejs")) and previous not in RUNS):
                    code.inline(scan, "shell", previous or "`", Value(literal), [], EMPTY)
        elif previous in OPENS and "://" not in literal:
            paths.read(scan, Value(literal))
        elif previous in DELETES:
            paths.delete(scan, Value(literal))
        else:  # a module, an encoding or an address, such as "net", "base64" or "/inet/tcp/..."
            names.add(re.split("[:/]", literal.removeprefix("node:").lstrip("/"), maxsplit=1)[0])
        previous = name
    marks = (DOWNLOADED if names & FETCHES else 0) | (DECODED if names & DECODES else 0)
    if names & SOCKETS and names & (RUNS | EVALUATES):
        scan.flag("reverse-shell")
    elif names & EVALUATES or (names & RUNS and marks & DECODED):
        code.check_origin(scan, Value(HOLE, marks))
    if "fork" in names and names & LOOPS and not names & {"wait", "waitpid", "exit"}:
        scan.flag("fork-bomb")
    return Value(HOLE, marks)
