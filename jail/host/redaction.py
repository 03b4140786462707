"""A file of settings without its credentials. It serves INI, TOML, YAML and shell alike."""

from __future__ import annotations

_SECRET_WORDS = (
    *(b"token", b"password", b"passwd", b"passphrase", b"secret", b"apikey", b"accesskey"),
    *(b"privatekey", b"authident", b"extraheader", b"authorization"),
)
_SECRET_ENDINGS = (b"_auth", b"_key", b"-key", b":key", b"pass", b"_pat")
_WEB = (b"http", b"https")


def without_credentials(text: bytes) -> bytes:
    """Drop each setting whose name marks it as secret, and the user and password of each URL."""
    kept = []
    dropped_indent: int | None = None
    is_continued = False
    for line in text.splitlines(keepends=True):
        indent = len(line) - len(line.lstrip())
        # A value goes on after a backslash, or in lines that are indented further.
        goes_on = dropped_indent is not None and (is_continued or indent > dropped_indent)
        if not goes_on:
            dropped_indent = indent if _sets_secret(line) else None
        if dropped_indent is None:
            kept.append(_without_logins(line))
        is_continued = line.rstrip().endswith(b"\\")
    return b"".join(kept)


def _sets_secret(line: bytes) -> bool:
    line = line.strip().lower()
    if line.startswith(b"["):
        return False  # without a section's heading, its settings would join the section before
    for separator in (b"=", b": ", b'" "'):
        *before, value = (line + b" ").split(separator)
        # Naming a variable gives nothing away, and the jail may have been given that variable.
        if len(before) == 1 and value.strip(b" \"'").startswith(b"$"):
            continue
        if any(_is_secret_name(piece.split()[-1]) for piece in before if piece.strip()):
            return True
    return False


def _is_secret_name(name: bytes) -> bool:
    name = name.rpartition(b"/")[2].strip(b"\"'")
    return name == b"key" or name.endswith(_SECRET_ENDINGS) or any(w in name for w in _SECRET_WORDS)


def _without_logins(line: bytes) -> bytes:
    done, *urls = line.split(b"://")
    for url in urls:
        ends = [at for mark in b"/ \t\"'\r\n" if (at := url.find(mark)) >= 0]
        login, at_sign, _ = url[: min(ends, default=len(url))].rpartition(b"@")
        # On the web a token often stands in the user's place. For ssh, the user is just `git`.
        is_secret = b":" in login or done.lower().endswith(_WEB)
        if at_sign and is_secret and b"${" not in login:
            url = url[len(login) + 1 :]
        host, _, path = url.partition(b"/")
        if path.startswith(b"t/") and path.count(b"/") > 1:  # a conda channel's token
            url = host + b"/" + path.split(b"/", 2)[2]
        done += b"://" + url
    return done
