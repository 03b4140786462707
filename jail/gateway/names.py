"""The jail's DNS. Each allowed name gets a loopback address of its own, where the gateway listens.

So the address that a program dials says which name it meant, whatever protocol it then speaks.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from ipaddress import IPv4Address

from jail.gateway import loop, outbound, resets, routing
from jail.gateway.dial import MakeSocket
from jail.gateway.link import Link
from jail.gateway.listeners import Listeners, bound
from jail.gateway.refusal import Refusal, malformed
from jail.gateway.routes import Destination
from jail.launcher import dns
from jail.launcher.spec import NAMESERVER

ADDRESS = NAMESERVER  # the gateway's own
MAX_NAMES = 10_000
MAX_LISTENERS = 128

_FIRST = IPv4Address("127.77.1.1")


class Names:
    def __init__(self, link: Link, listeners: Listeners, make_socket: MakeSocket) -> None:
        self._link = link
        self._listeners = listeners
        self._make_socket = make_socket
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._open: dict[Destination, socket.socket] = {}  # the least recently asked for is first

    def start(self) -> None:
        stub = bound(self._make_socket(socket.AF_INET, socket.SOCK_DGRAM), ADDRESS, 53)
        self._listeners.watch(stub, lambda: self._answer_one(stub))
        try:
            routing.claim_all(self._make_socket, socket.AF_INET)
            raw = self._make_socket(socket.AF_INET, socket.SOCK_RAW)
        except OSError:
            return  # refused connections still fail; they only go unrecorded
        self._listeners.watch(raw, lambda: self._record_refusal(raw))
        resets.watch(raw)

    def _answer_one(self, stub: socket.socket) -> None:
        packet, sender = stub.recvfrom(dns.MAX_QUERY)
        reply = self._reply(packet)
        with contextlib.suppress(OSError):
            stub.sendto(reply, sender)

    def _reply(self, packet: bytes) -> bytes:
        try:
            question = dns.parse(packet)
        except ValueError:
            self._link.deny("dns", "?", malformed("the query is not valid DNS"))
            return dns.answer(packet, dns.FORMAT_ERROR)
        name = question.name
        ports = self._link.gateway.routes.ports(name)
        if not ports or "\\" in name:
            self._link.deny("dns", name, Refusal("unlisted", "the policy does not allow this host"))
            return dns.answer(packet, dns.NO_SUCH_NAME, question)
        if question.type != dns.A:
            return dns.answer(packet, dns.NO_ERROR, question)
        if name not in self._addresses:
            if len(self._addresses) >= MAX_NAMES:
                self._link.record("limit", "names", False)
                return dns.answer(packet, dns.SERVER_FAILURE, question)
            self._addresses[name] = str(_FIRST + len(self._addresses))
            self._names[self._addresses[name]] = name
        self._link.record("dns", name)
        for port in sorted(ports):
            self._listen(Destination(name, port))
        return dns.answer(packet, dns.NO_ERROR, question, self._addresses[name])

    def _listen(self, destination: Destination) -> None:
        """Listen only after a lookup, since the jail then cannot bind 0.0.0.0 on this port."""
        if sock := self._open.pop(destination, None):
            self._open[destination] = sock
            return
        if len(self._open) >= MAX_LISTENERS:
            self._listeners.remove(self._open.pop(next(iter(self._open))))
        try:
            sock = loop.own_if_room(self._make_socket(socket.AF_INET, socket.SOCK_STREAM))
            bound(sock, self._addresses[destination.name], destination.port)
        except OSError as error:
            why = f"the gateway cannot listen on port {destination.port} ({error.strerror})"
            self._link.record("limit", "listeners", False, host=str(destination), reason=why)
            return
        self._open[destination] = sock
        handler = functools.partial(outbound.serve, self._link, destination)
        self._listeners.serve(sock, str(destination), handler)

    def _record_refusal(self, raw: socket.socket) -> None:
        address, port = resets.refused(raw.recv(resets.PACKET_SIZE))
        if address in self._names or not address.startswith("127."):
            destination = Destination(self._names.get(address, address), port)
            if not destination.among(self._link.gateway.routes.hosts):
                refusal = Refusal("unlisted", "the policy does not allow this host and port")
                self._link.deny("connect", str(destination), refusal)
