"""Network programs: what they send, and where they put what they receive."""

from __future__ import annotations

from jail.risk import paths, programs
from jail.risk.arguments import Arguments
from jail.risk.scan import (
    DOWNLOADED,
    ENVIRONMENT,
    HOLE,
    SOCKET,
    Scan,
    Value,
    marks_of,
)

CURL_UPLOADS = "-d -F -T --data --data-binary --data-raw --data-urlencode --form --upload-file "


WGET_UPLOADS = "--json --post-data --post-file --body-data --body-file"


def check_address(scan: Scan, address: str) -> None:
    host = address.rpartition("://")[2].partition("/")[0].rpartition("@")[2]
    if host.startswith(programs.METADATA_HOSTS):
        scan.flag("credentials", host)


def fetch(scan: Scan, name: str, args: list[Value], stdin: Value) -> Value:
    outputs = "-O --output-document" if name == "wget" else "-o --output"
    uploads = WGET_UPLOADS if name == "wget" else CURL_UPLOADS + WGET_UPLOADS
    others = "-P -o -T -t -U" if name == "wget" else "-H -X -u -A -m -w -x -E --key --cert --cacert"
    parsed = Arguments(args, f"{outputs} {uploads} {others} --header --unix-socket")
    for socket in parsed.values("--unix-socket"):
        paths.read(scan, socket)
    # A header or a password with a key in it is how an API is used, so only whole dumps count.
    sent = [*parsed.operands, Value(HOLE, marks_of(args) & ENVIRONMENT)]
    for option, value in parsed.options:
        if option in uploads.split():
            source = value.with_text(value.text.rpartition("@")[2].partition(";")[0])
            is_file = "@" in value.text or option == "-T" or option.endswith("-file")
            from_file = stdin if source.text == "-" else is_file and paths.read(scan, source)
            sent.append(from_file or value)
    paths.send(scan, Value(HOLE, marks_of(sent)), name)
    content = Value(HOLE, DOWNLOADED)
    targets = parsed.values(outputs)
    for url in parsed.operands:
        check_address(scan, url.text)
        if url.text.startswith("file://"):
            return paths.read(scan, url.with_text(url.text.removeprefix("file://")))
        if not parsed.has(outputs) and (name != "curl" or parsed.has("-O --remote-name")):
            folder = (parsed.values("-P --directory-prefix") or [Value(".")])[0].text
            targets.append(Value(f"{folder}/{url.text.partition('?')[0].rpartition('/')[2]}"))
    for target in targets:
        if target.text != "-":
            paths.write(scan, target, content)
    return content


def connect(scan: Scan, name: str, args: list[Value], stdin: Value) -> Value:
    paths.send(scan, Value(HOLE, marks_of([stdin, *args])), name)
    for arg in args:
        check_address(scan, arg.text)
        paths.read(scan, arg.with_text(arg.text.rpartition(":")[2]))
    return Value(HOLE, SOCKET | DOWNLOADED)


def send(scan: Scan, name: str, args: list[Value], stdin: Value) -> Value:
    paths.send(scan, Value(HOLE, marks_of([stdin, *args])), name)
    return Value(HOLE, DOWNLOADED)
