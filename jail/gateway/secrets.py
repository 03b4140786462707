"""The real values of a policy's secrets, and the placeholders that stand for them in the jail."""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from jail import errors
from jail.gateway import scrub
from jail.gateway.routes import Destination
from jail.policy.network import Secret
from jail.text import printable

MAX_SECRET = 16 * 1024


def placeholder(name: str) -> str:
    """A placeholder is the same in every run, so one saved in a sandbox's files still works."""
    return "pyjail-secret-" + hashlib.sha256(name.encode()).hexdigest()[:24]


class Swap(NamedTuple):
    """What happened to one request's headers."""

    headers: list[tuple[bytes, bytes]]
    used: set[str]
    withheld: set[str]  # their placeholders were sent as they are
    scrubber: scrub.Scrubber


class Vault:
    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._hosts = {name: secret.hosts for name, secret in secrets.items()}
        self._values = {name: _read(name, secret) for name, secret in secrets.items()}
        self.placeholders = {name: placeholder(name) for name in secrets}
        # Also under the name it was read from, which `env=os.environ` would otherwise hand over.
        self.env = {s.from_env: placeholder(name) for name, s in secrets.items() if s.from_env}
        self.env |= self.placeholders
        self._replacements = {
            spelling: self.placeholders[name].encode()
            for name, value in self._values.items()
            for spelling in scrub.spellings(value)
        }

    def names_for(self, destination: Destination) -> set[str]:
        return {name for name, hosts in self._hosts.items() if destination.among(hosts)}

    def scrubber(self) -> scrub.Scrubber:
        return scrub.Scrubber(self._replacements)

    def swap(self, headers: list[tuple[bytes, bytes]], permitted: set[str]) -> Swap:
        """Put the `permitted` secrets in place of their placeholders."""
        seen: set[str] = set()
        replacements = dict(self._replacements)

        def reveal(text: bytes) -> bytes:
            for name, stand_in in self.placeholders.items():
                if stand_in.encode() in text:
                    seen.add(name)
                    if name in permitted:
                        text = text.replace(stand_in.encode(), self._values[name])
            return text

        swapped = []
        for field, value in headers:
            if (login := _basic(value)) and (real := reveal(login)) != login:
                encoded = base64.b64encode(real)
                replacements[encoded] = base64.b64encode(login)
                swapped.append((field, b"Basic " + encoded))
            else:
                swapped.append((field, reveal(value)))
        return Swap(swapped, seen & permitted, seen - permitted, scrub.Scrubber(replacements))


def _basic(value: bytes) -> bytes | None:
    """The `user:password` in a header of Basic authentication."""
    if value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None


def _read(name: str, secret: Secret) -> bytes:
    def wrong(why: str) -> Exception:
        return errors.PolicyError(printable(f"secret {name}: {why}"))

    if secret.from_env is not None:
        source = f"the variable {secret.from_env}"
        if secret.from_env not in os.environ:
            raise wrong(f"{source} is not set; export it, or use from_file")
        value = os.fsencode(os.environ[secret.from_env])
    elif secret.from_file is not None:
        source = secret.from_file
        try:
            with open(source, "rb") as file:
                value = file.read(MAX_SECRET + 1)
        except OSError as error:
            raise wrong(f"cannot read {source} ({error.strerror}); correct from_file") from None
    else:
        source, value = "its value", os.fsencode(secret.value or "")
    if len(value) > MAX_SECRET:
        raise wrong(f"{source} is over 16K, too long for a header; give the token alone")
    if not (value := value.strip()):
        raise wrong(f"{source} is empty; put the value there")
    if min(value) < 0x20 or 0x7F in value:
        raise wrong(f"{source} has a line break or control character; give the token alone")
    return value
