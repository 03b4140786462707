"""Refuses and reports the DNS lookups of a sandbox that has no gateway.

In a single run, init does this. A sandbox's processes outlive the calls that have an init to
report through, so here a thread of the caller does.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Callable

from jail.launcher import dns
from jail.launcher.spec import NAMESERVER
from jail.receipt import Event
from jail.runners.connection import JailConnection
from jail.runners.jailed_process import blocked_lookup


class BlockedLookups:
    def __init__(self, jail: JailConnection, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._stub: socket.socket | None = None
        try:
            self._stub = jail.make_socket(socket.AF_INET, socket.SOCK_DGRAM)
            self._stub.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._stub.bind((NAMESERVER, 53))
        except OSError:  # lookups still fail; they only go unrecorded
            if self._stub:
                self._stub.close()
            return
        threading.Thread(
            target=self._serve, args=[self._stub], name="pyjail-lookups", daemon=True
        ).start()

    def _serve(self, stub: socket.socket) -> None:
        with stub:
            poll = select.poll()
            poll.register(stub, select.POLLIN)
            while not poll.poll()[0][1] & (select.POLLHUP | select.POLLNVAL):
                dns.refuse(stub.fileno(), lambda name: self._emit(blocked_lookup(name)))

    def close(self) -> None:
        if self._stub:
            # On a UDP socket this fails with ENOTCONN, and wakes the thread all the same.
            with contextlib.suppress(OSError):
                self._stub.shutdown(socket.SHUT_RDWR)
