"""The checksums that the host's package manager keeps for files in /etc, /var/lib and /opt."""

from __future__ import annotations

import base64
import glob
import gzip
import hashlib
import os
import re
import subprocess
import zlib
from collections.abc import Iterator

UCF = "/var/lib/ucf/hashfile"
_DPKG, _PACMAN, _APK = "/var/lib/dpkg/status", "/var/lib/pacman/local", "/lib/apk/db/installed"
_RPM = ("/var/lib/rpm", "/usr/lib/sysimage/rpm")
_PLACES = ("/etc/", "/var/lib/", "/opt/")
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 96: "sha384", 128: "sha512"}  # by hex digits
_RPM_PATIENCE = 60  # seconds

Checksums = Iterator[tuple[str, str]]  # a path and a digest in hex


def databases() -> list[str]:
    """The paths that change when a package is installed or removed."""
    rpm = [f"{top}/{name}" for top in _RPM for name in ("rpmdb.sqlite", "Packages", "Packages.db")]
    return [path for path in (_DPKG, UCF, _PACMAN, _APK, *rpm) if os.path.exists(path)]


def shipped() -> dict[str, str]:
    """The digest of each file as its package holds it. A damaged record vouches for nothing."""
    records = (*_dpkg(), *_pacman(), *_apk(), *_rpm())
    return {path: digest for path, digest in records if path.startswith(_PLACES)}


def generated() -> dict[str, str]:
    """The digest of each file as an install script handed it to Debian's ucf."""
    return {path: digest for digest, path in _find(rb"^(\w{32}) +(/.+)$", _read(UCF))}


def matches(data: bytes, digest: str) -> bool:
    name = _ALGORITHMS.get(len(digest))
    return name is not None and hashlib.new(name, data, usedforsecurity=False).hexdigest() == digest


def _dpkg() -> Checksums:
    digests: set[bytes] = set()
    for file in glob.glob("/var/lib/dpkg/info/*.md5sums"):
        text = _read(file)
        digests.update(line[:32] for line in text.splitlines())
        if any(b"  " + place[1:].encode() in text for place in _PLACES):
            for digest, path in _find(rb"^(\w{32})  ((?:etc|var|opt)/.+)$", text):
                yield f"/{path}", digest
    for path, digest in generated().items():  # most are plain copies of a package's template
        if os.fsencode(digest) in digests:
            yield path, digest
    yield from _find(rb"\n (/.+) ([0-9a-f]{32})\b", _read(_DPKG))  # under Conffiles


def _pacman() -> Checksums:
    for file in glob.glob(f"{_PACMAN}/*/mtree"):
        try:
            text = gzip.decompress(_read(file)).replace(b"\\\n", b"")  # joins continued lines
        except (OSError, EOFError, zlib.error):
            continue
        for path, digest in _find(rb"^\.(/(?:etc|var|opt)/\S+) .*sha256digest=(\w+)", text):
            plain = re.sub(
                rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), os.fsencode(path)
            )
            yield os.fsdecode(plain), digest


def _apk() -> Checksums:
    folder = path = ""
    for field, value in _find(rb"^([FRZ]):(.*)$", _read(_APK)):
        if field == "F":
            folder = value
        elif field == "R":
            path = f"/{folder}/{value}"
        elif re.fullmatch(r"Q1[A-Za-z0-9+/]{27}=", value):  # SHA-1, in base64
            yield path, base64.b64decode(value[2:]).hex()


def _rpm() -> Checksums:
    """Its database has had three formats, so rpm itself is asked."""
    if not any(path.startswith(_RPM) for path in databases()):
        return
    query = ["/usr/bin/rpm", "-qa", "--nosignature", "--qf", "[%{FILEDIGESTS} %{FILENAMES}\n]"]
    try:
        # With no HOME of the user's, it reads no macros that a jail could have written.
        done = subprocess.run(
            query, input=b"", capture_output=True, env={"HOME": "/"}, cwd="/", timeout=_RPM_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired):
        return
    for digest, path in _find(rb"^(\w+) (/(?:etc|var|opt)/.+)$", done.stdout):
        yield path, digest


def _find(pattern: bytes, text: bytes) -> Iterator[tuple[str, str]]:
    for first, second in re.findall(pattern, text, re.MULTILINE):
        yield os.fsdecode(first), os.fsdecode(second)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
