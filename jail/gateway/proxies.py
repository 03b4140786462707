"""The caller's own proxy settings. No I/O."""

from __future__ import annotations

import base64
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from jail.gateway.refusal import Unreachable

_PORTS = {"http": 80, "https": 443}


class Proxy(NamedTuple):
    name: str
    port: int
    tls: bool
    headers: list[tuple[bytes, bytes]]


class Proxies:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._settings = {
            name: environ.get(name.lower()) or environ.get(name, "")
            for name in ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
        }

    def tunnel(self, name: str, port: int) -> Proxy | None:
        return self._choose("HTTPS_PROXY", name, port)

    def plain(self, name: str, port: int) -> Proxy | None:
        return self._choose("HTTP_PROXY", name, port)

    def _choose(self, variable: str, name: str, port: int) -> Proxy | None:
        exempt = self._settings["NO_PROXY"].lower().replace(",", " ").split()
        if not self._settings[variable] or any(_covers(entry, name, port) for entry in exempt):
            return None
        return _parse(variable, self._settings[variable].strip())


def _covers(entry: str, name: str, port: int) -> bool:
    """An entry of NO_PROXY is `*`, an address range, or a domain with its subdomains."""
    entry = entry.removesuffix(f":{port}").strip("[]")
    try:
        return ipaddress.ip_address(name) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or f".{name}".endswith("." + entry.lstrip("*").strip("."))


def _parse(variable: str, url: str) -> Proxy:
    try:
        parts = urlsplit(url if "://" in url else "http://" + url)
        name = (parts.hostname or "").encode("idna").decode()
        port = parts.port or _PORTS[parts.scheme]
    except (ValueError, KeyError):
        name = ""
    if not name or parts.scheme not in _PORTS:  # never quoted, since it may hold a password
        raise Unreachable(f"the caller's {variable} is not an http:// or https:// URL")
    headers = []
    if parts.username is not None:
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login)))
    return Proxy(name, port, parts.scheme == "https", headers)
