"""The jail's DNS. Each allowed name gets a loopback address of its own, where the gateway listens.

So the address that a program dials says which name it meant, whatever protocol it then speaks.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from ipaddress import IPv4Address

from jail.gateway import any_port, asking, loop, outbound, resets, routing
from jail.gateway.dial import MakeSocket
from jail.gateway.link import Link
from jail.gateway.listeners import Listeners, bound
from jail.gateway.refusal import Refusal, malformed
from jail.gateway.routes import Destination
from jail.gateway.streams import Stream, reset
from jail.launcher import dns
from jail.launcher.spec import NAMESERVER
from jail.policy.network import WEB_PORTS

ADDRESS = NAMESERVER  # the gateway's own
MAX_NAMES = 10_000
MAX_LISTENERS = 128

_FIRST = IPv4Address("127.77.1.1")


class Names:
    def __init__(
        self, link: Link, listeners: Listeners, make_socket: MakeSocket, *, ask_hosts: bool
    ) -> None:
        self._approvals = asking.HostApprovals(link) if ask_hosts else None
        self._takes_any_port = False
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
        if self._approvals:
            try:
                syns = any_port.watch(self._make_socket)
            except OSError:
                return  # only the web's ports can be asked about; others are refused and recorded
            self._takes_any_port = True
            self._listeners.watch(syns, lambda: self._take_syn(syns))

    def _take_syn(self, syns: socket.socket) -> None:
        address, port = any_port.dialled(syn := syns.recv(any_port.MAX_SYN))
        if address in self._names and port:
            destination = Destination(self._names[address], port)
            if destination not in self._open:
                self._listen(destination)
                if destination in self._open:
                    any_port.send_again(syns, syn)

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
        if self._approvals and asking.can_ask_about(name):
            ports |= set(WEB_PORTS)  # a resolver would not wait for the answer, but a client does
        if not ports or "\\" in name:
            self._link.deny("dns", name, Refusal("unlisted", "the policy does not allow this host"))
            return dns.answer(packet, dns.NO_SUCH_NAME, question)
        if question.type != dns.A:
            return dns.answer(packet, dns.NO_ERROR, question)
        if name not in self._addresses:
            if len(self._addresses) >= MAX_NAMES:
                self._link.record("limit", "names", False)
                return dns.answer(packet, dns.SERVER_FAILURE, question)
            first = any_port.NETWORK[1] if self._takes_any_port else _FIRST
            self._addresses[name] = str(first + len(self._addresses))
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
            if self._takes_any_port:
                any_port.exempt(sock)
            bound(sock, self._addresses[destination.name], destination.port)
        except OSError as error:
            why = f"the gateway cannot listen on port {destination.port} ({error.strerror})"
            self._link.record("limit", "listeners", False, host=str(destination), reason=why)
            return
        self._open[destination] = sock
        self._listeners.serve(sock, str(destination), functools.partial(self._serve, destination))

    async def _serve(self, destination: Destination, client: Stream) -> None:
        if not destination.among(self._link.gateway.routes.hosts):
            delivery = self._link.delivery(str(destination))
            delivery.finish()  # the end of the run does not wait for an answer
            try:
                if not (self._approvals and asking.can_ask_about(destination.name)):
                    raise Refusal("unlisted", "the policy does not allow this host and port")
                await self._approvals.require(destination)
            except Refusal as refusal:
                self._link.deny("connect", str(destination), refusal)
                reset(client.sock)
                return
            delivery.begin()
        await outbound.serve(self._link, destination, client)

    def _record_refusal(self, raw: socket.socket) -> None:
        address, port = resets.refused(raw.recv(resets.PACKET_SIZE))
        if address in self._names or not address.startswith("127."):
            destination = Destination(self._names.get(address, address), port)
            if not destination.among(self._link.gateway.routes.hosts):
                refusal = Refusal("unlisted", "the policy does not allow this host and port")
                self._link.deny("connect", str(destination), refusal)
