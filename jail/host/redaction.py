"""A file of settings without its credentials: INI, git's config, properties, TOML, YAML or XML.

A credential is told by the name of its setting or by its place in a URL. A file with none comes
back byte for byte, since any difference makes the caller mask the file. Importing `re` would slow
every start, so the scanning is done by hand.
"""

from __future__ import annotations

from itertools import pairwise

_SECRET_WORDS = (
    *(b"token", b"password", b"passwd", b"passphrase", b"secret", b"apikey", b"accesskey"),
    *(b"privatekey", b"authident", b"extraheader", b"authorization", b"signinginmemorykey"),
)
_SECRET_ENDINGS = (b"_auth", b"_key", b"pass", b"_pwd", b"_pat", b"_credentials")
# A name that ends like this says where a secret is kept or how it is used.
_HARMLESS_ENDINGS = (
    *(b"file", b"path", b"dir", b"version", b"registry", b"provider", b"helper", b"command"),
    *(b"cmd", b"eval", b"askpass", b"bypass", b"compass", b"public_key"),
)
_HARMLESS_VALUES = (b"", b"true", b"false", b"yes", b"no", b"null")
_SECRET_PARAMETERS = (b"auth", b"sig", b"signature", b"x-amz-signature", b"x-amz-credential")
_SECRET_OPTIONS = (b"sshpass -p", b"--password ", b"--token ", b"bearer ")
# Bundler names a login after its host, as in BUNDLE_GEMS__EXAMPLE__COM. These are not hosts.
_BUNDLER_SETTINGS = (b"bundle_build__", b"bundle_local__", b"bundle_mirror__", b"bundle_gem__")
# These hosts put the account's name in the URLs that they offer for cloning.
_HOSTS_WITH_ACCOUNT = (b"bitbucket.org", b"dev.azure.com")
_SHORTEST_TOKEN = 24
_SHORTEST_PATH_TOKEN = 16
_MAX_NAME = 256  # bytes to look back for a name, which keeps the work on a huge line linear
_BOM = b"\xef\xbb\xbf"
_QUOTES = (b'"""', b"'''", b'"', b"'")


def without_credentials(text: bytes) -> bytes:
    """Remove each value whose name marks it as secret, and the login and tokens of each URL."""
    bom = _BOM if text.startswith(_BOM) else b""
    text = _without_url_secrets(text[len(bom) :])
    is_xml = text.lstrip().startswith(b"<")
    text = _without_xml_secrets(text) if is_xml else _without_secret_settings(text)
    # A key under a name that gave no hint may span lines in any way, so nothing is shown.
    return b"" if b"PRIVATE KEY-----" in text or b"PRIVATE KEY BLOCK-----" in text else bom + text


def without_path_tokens(text: bytes) -> bytes:
    """Remove each part of a web URL's path that looks random, as some indexes take a token there.

    That is too rough for a project's own files, whose URLs hold ids that are no secret.
    """
    pieces = text.split(b"://")
    kept = pieces[:1]
    for before, piece in pairwise(pieces):
        end = _find_any(piece, b" \t\r\n\"'<,|?") if before.endswith((b"http", b"https")) else 0
        parts = piece[:end].split(b"/")
        path = [part for above, part in pairwise(parts) if not _is_path_token(part, above)]
        kept.append(b"/".join([parts[0], *path]) + piece[end:])
    return b"://".join(kept)


def _is_path_token(part: bytes, above: bytes) -> bool:
    plain = part.translate(None, b"-_")
    if len(part) < _SHORTEST_PATH_TOKEN or not plain.isalnum():
        return False
    if above in (b"priv", b"auth", b"token"):
        return True
    # A name such as MyTeamFeed2024 starts a new word far less often than random text does.
    words = sum(b.isupper() or b.isdigit() > a.isdigit() for a, b in pairwise(plain.decode()))
    return plain not in (plain.lower(), plain.upper()) and 4 * words >= len(plain)


def _is_secret_name(name: bytes) -> bool:
    name = name.lower().strip(b"\"'\\")
    if name.startswith(b"bundle_") and b"__" in name:
        return not name.startswith(_BUNDLER_SETTINGS)
    name = b"_" + name.rpartition(b"/")[2].translate(bytes.maketrans(b"-.:", b"___"))
    if name.endswith(_HARMLESS_ENDINGS):
        return False
    joined = name.replace(b"_", b"")
    return name.endswith(_SECRET_ENDINGS) or any(word in joined for word in _SECRET_WORDS)


def _is_harmless(value: bytes) -> bool:
    """Naming a variable gives nothing away, and the jail may have been given that variable."""
    value = value.strip().strip(b"\\\"'")
    if value.lower() in _HARMLESS_VALUES:
        return True
    return all(map(_is_variable, value.replace(b":-}", b"}").split(b":")))


def _is_variable(word: bytes) -> bool:
    if word.startswith(b"${") and word.endswith(b"}"):
        name = word[2:-1].rstrip(b"?-")  # a default after the `-` would be a credential
    elif word.startswith(b"%") and word.endswith(b"%"):
        name = word[1:-1]
    elif word.startswith(b"$") and (word.isupper() or b"_" in word):
        name = word[1:]
    else:
        return False
    return name.translate(None, b"_.").isalnum()


def _find_any(text: bytes, marks: bytes, start: int = 0) -> int:
    """The position of the first of these bytes, or the length of the text."""
    return next((at for at in range(start, len(text)) if text[at] in marks), len(text))


def _without_url_secrets(text: bytes) -> bytes:
    pieces = text.split(b"://")
    kept = pieces[:1]
    for before, piece in pairwise(pieces):
        end = _find_any(piece, b' \t\r\n"<')
        url = _without_login(piece[:end], before.lower().rstrip(b"\\").endswith(b"ssh"))
        host, _, path = url.partition(b"/")
        if path.startswith(b"t/") and path.count(b"/") > 1:  # a conda channel's token
            url = host + b"/" + path.split(b"/", 2)[2]
        kept.append(_without_query_secrets(url) + piece[end:])
    return b"://".join(kept)


def _without_login(url: bytes, is_ssh: bool) -> bytes:
    """Take a URL without its scheme. A password may hold an unescaped `@`, `/` or `#`."""
    authority = url.partition(b"/")[0]
    end = authority.rfind(b"@")
    if b":" in authority.partition(b"@")[0]:
        last = url.rfind(b"@")
        port = authority.rpartition(b":")[2].rstrip(b"',]}")
        if _starts_with_host(url[last + 1 :]) or (end < 0 and not port.isdigit()):
            end = last
    if end < 0:
        return url
    user, colon, password = url[:end].partition(b":")
    rest = url[end + 1 :]
    if colon and password:
        return url if _is_variable(password) and len(user) < _SHORTEST_TOKEN else rest
    # On the web a token often stands in the user's place. For ssh, the user is only a name.
    host, _, path = rest.partition(b"/")
    is_account = host in _HOSTS_WITH_ACCOUNT or path.startswith(user + b"/") or user == b"git"
    is_name = is_ssh or _is_variable(user) or (is_account and len(user) < _SHORTEST_TOKEN)
    return url if is_name else rest


def _starts_with_host(text: bytes) -> bool:
    """Tell a host from what else follows an `@` in a URL: an npm scope or a version."""
    labels = text[: _find_any(text, b"/:?',]}")].split(b".")
    return labels == [b"localhost"] or len(labels) > 3 or (len(labels) > 1 and labels[-1].isalpha())


def _without_query_secrets(url: bytes) -> bytes:
    address, mark, query = url.partition(b"?")
    if not mark:
        return url
    end = len(query.rstrip(b"',]}>")) if b"${" not in query else len(query.rstrip(b"',]>"))
    kept = []
    for parameter in query[:end].split(b"&"):
        name, _, value = parameter.removeprefix(b"amp;").partition(b"=")
        if _is_harmless(value) or not (_is_secret_name(name) or name.lower() in _SECRET_PARAMETERS):
            kept.append(parameter)
    return address + (mark + b"&".join(kept).removeprefix(b"amp;") if kept else b"") + query[end:]


def _without_secret_settings(text: bytes) -> bytes:
    lines = _joined_lines(text)
    kept = []
    number = 0
    while number < len(lines):
        line = lines[number]
        number += 1
        if line.lstrip().startswith(b"[") and b"{" not in line:
            # Without a section's heading, its settings would join the section before. git also
            # takes a setting on the heading's own line.
            heading, bracket, rest = line.partition(b"]")
            shown = _without_inner_secrets(rest) if _secret_value(rest) is None else None
            kept.append(heading + bracket + (b"\n" if shown is None else shown))
        elif (value := _secret_value(line)) is None:
            kept.append(_without_inner_secrets(line) or b"")
        elif (end := _end_of_value(lines, number, value)) > number:
            number = end
        elif _is_harmless(value.partition(b" #")[0]):
            kept.append(line)
        elif value.startswith(_QUOTES) and value.rstrip(b", ").endswith(b"}"):
            kept.append(_without_inner_secrets(line) or b"")  # the line also closes a table
    return b"".join(kept)


def _joined_lines(text: bytes) -> list[bytes]:
    """The lines of a text, where one that ends in a backslash includes the next."""
    groups: list[list[bytes]] = []
    goes_on = False
    for line in text.splitlines(keepends=True):
        if not goes_on:
            groups.append([])
        groups[-1].append(line)
        bare = line.rstrip(b"\r\n")
        goes_on = (len(bare) - len(bare.rstrip(b"\\"))) % 2 == 1
    return [b"".join(group) for group in groups]


def _secret_value(line: bytes) -> bytes | None:
    """The value, if the line sets a secret. A setting that is commented out counts."""
    setting = line.strip().lstrip(b"#; \t")
    end = _find_any(setting, b"= \t")
    name, rest = setting[:end], setting[end:].lstrip()
    if b"{" in name:
        return None
    if not rest and not name.endswith(b":"):  # properties also allow `name:value`
        name, colon, rest = name.partition(b":")
        if not colon:
            return None
    value = rest[1:].lstrip() if rest.startswith((b"=", b":")) else rest
    if _is_secret_name(name.rstrip(b":")):
        is_comment = line.lstrip().startswith((b"#", b";"))
        has_separator = rest.startswith(b"=") or name.endswith(b":")
        return None if is_comment and not has_separator and b" " in value else value
    # A proxy may be given with no scheme.
    login, at_sign, _ = value.rpartition(b"@")
    is_proxy = b"proxy" in name.lower() and at_sign and b"://" not in login and b":" in login
    return value if is_proxy else None


def _end_of_value(lines: list[bytes], start: int, value: bytes) -> int:
    """The number of the first line after a value that began on the line before `start`."""
    following = range(start, len(lines))
    closing = b""
    if value.startswith(b"<<"):  # a here-document, in Terraform's variables
        closing = value.lstrip(b"<-")
    elif value.startswith(_QUOTES) and _end_of_string(value, 0) < 0:
        closing = next(quote for quote in _QUOTES if value.startswith(quote))
    elif value.startswith((b"[", b"{")) and (depth := _depth(value)) > 0:
        for number in following:
            if (depth := depth + _depth(lines[number])) <= 0:
                return number + 1
        return len(lines)
    if closing:
        return next((n + 1 for n in following if closing in lines[n]), len(lines))
    # In YAML and INI, a value goes on in the lines that are indented further.
    first, end = lines[start - 1], start
    is_yaml = b"=" not in first[: first.rfind(value) if value else None]
    for number in following:
        if not (words := lines[number].split()):
            continue
        is_item = is_yaml and not value and words[0] == b"-"
        if _indent(lines[number]) + is_item <= _indent(first):
            break
        if is_yaml:
            is_setting = not value and end == start and words[0].endswith(b":")
        else:
            # git ignores indentation, so its files may mix tabs and spaces.
            is_aligned = lines[number].startswith(first[: _indent(first)])
            is_setting = not is_aligned or words[0].startswith(b"[") or words[1:2] == [b"="]
        if is_setting:
            break
        end = number + 1
    return end


def _indent(line: bytes) -> int:
    return len(line) - len(line.lstrip())


def _depth(line: bytes) -> int:
    return line.count(b"[") + line.count(b"{") - line.count(b"]") - line.count(b"}")


def _end_of_string(text: bytes, start: int) -> int:
    """The position after the quoted string that begins at `start`, or -1 if it is not closed."""
    quote = next(quote for quote in _QUOTES if text.startswith(quote, start))
    at = start + len(quote)
    while at < len(text):
        if quote == b"'" and text.startswith(b"''", at):  # YAML doubles a quote to escape it
            at += 2
        elif text.startswith(quote, at):
            return at + len(quote)
        else:
            at += 2 if text.startswith(b"\\", at) and b'"' in quote else 1
    return -1


def _without_inner_secrets(line: bytes) -> bytes | None:
    """Empty the secrets of an inline table. None if a command holds one, and the line must go."""
    is_comment = line.lstrip().startswith((b"#", b";"))
    lower = line.lower()
    for option in () if is_comment else _SECRET_OPTIONS:
        for rest in lower.split(option)[1:]:
            if not rest.lstrip(b" \\\"'").startswith(b"$"):
                return None
    kept, done, at = [], 0, -1
    while (at := _find_any(line, b"=:", max(at + 1, done))) < len(line):
        is_colon = line.startswith(b":", at)
        if is_colon and not (line.startswith(b" ", at + 1) or line.endswith(_QUOTES, 0, at)):
            continue
        before = line[max(done, at - _MAX_NAME) : at].rstrip()
        name = before[max(map(before.rfind, b" \t{,=")) + 1 :]
        if not _is_secret_name(name):
            continue
        in_table = before[: -len(name)].rstrip().endswith((b"{", b",")) or not before[: -len(name)]
        start = at + 1 + _indent(line[at + 1 : at + _MAX_NAME])
        is_quoted = line.startswith(_QUOTES, start)
        if is_quoted:
            end = _end_of_string(line, start)
        else:
            end = _find_any(line, b",}\r\n" if in_table and is_colon else b" ;,\r\n", start)
            end += line.startswith(b"${", start) and line.startswith(b"}", end)
        if end >= 0 and (_is_harmless(line[start:end]) or line.startswith(b"$(", start)):
            at = end - 1
        elif end >= 0 and (is_quoted or (in_table and is_colon)):
            kept += [line[done:start], b'""']
            done = end
        elif not (is_comment and is_colon and b" " in line[start:].strip()):  # not a sentence
            return None
    return b"".join(kept) + line[done:]


def _without_xml_secrets(text: bytes) -> bytes:
    """Empty Maven's `<password>` and NuGet's `<add key="Password" value=...>`, in comments too."""
    kept, done, at = [], 0, -1
    all_secret = False  # within an element whose values are all credentials
    while (at := text.find(b"<", max(at + 1, done))) >= 0:
        name_end = _find_any(text, b"<> \t\r\n", at + 1)
        name = text[at + 1 : name_end]
        if name.lower().lstrip(b"/") in (b"apikeys", b"httpheaders"):
            all_secret = not name.startswith(b"/")
            continue
        if name == b"add":
            tag = text[at : _find_any(text, b"<", name_end)]
            spans = _attributes(tag)
            key = tag[slice(*spans.get(b"key", (0, 0)))]
            is_secret = all_secret or key.lower().endswith(b"password")
            span = spans.get(b"value" if is_secret else b"password")
            if not span:
                continue
            start, end = at + span[0], at + span[1]
        elif b"/" not in name and (_is_secret_name(name) or (all_secret and name == b"value")):
            start = _find_any(text, b">", name_end) + 1
            if text.endswith(b"/>", 0, start):
                continue
            end = _end_of_text(text, start)
            if not text.startswith(b"</" + name, end):  # a comment that only names the element
                at = max(at, end - 1)
                continue
        else:
            continue
        if not _is_harmless(text[start:end]):
            kept.append(text[done:start])
            done = end
    return b"".join(kept) + text[done:]


def _end_of_text(text: bytes, at: int) -> int:
    """The position of the next tag. Comments and CDATA sections are part of the text."""
    while text.startswith((b"<![CDATA[", b"<!--"), at := _find_any(text, b"<", at)):
        at = text.find(b"]]>" if text.startswith(b"<![", at) else b"-->", at)
        if at < 0:
            return len(text)
    return at


def _attributes(tag: bytes) -> dict[bytes, tuple[int, int]]:
    """Where the value of each attribute starts and ends."""
    spans, at = {}, 0
    while (start := _find_any(tag, b"\"'>", at)) < len(tag) and not tag.startswith(b">", start):
        end = _find_any(tag, tag[start : start + 1], start + 1)
        for name in tag[at:start].replace(b"=", b" ").split()[-1:]:
            spans[name.lower()] = (start + 1, end)
        at = end + 1
    return spans
