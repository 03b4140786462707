"""Byte streams with no buffer of their own: a slow reader slows the writer, and costs no memory."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import select
import socket
import ssl
import struct
import termios

from jail.gateway import loop

CHUNK = 256 * 1024
_READS_PER_TURN = 8
_TCP_CLOSE = 7


class Stream:
    """A connected socket. One task may read while another writes."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._unread = b""
        self._reads = 0
        self._was_reset = False
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def read(self) -> bytes:
        """Some bytes, or none at the end of the stream."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        self._reads += 1
        if self._reads % _READS_PER_TURN == 0:  # a peer that always has more must not starve others
            await asyncio.sleep(0)
        return await self._receive()

    async def _receive(self) -> bytes:
        while True:
            try:
                if not (data := self.sock.recv(CHUNK)) and self._was_reset:
                    raise ConnectionResetError
                return data
            except BlockingIOError:
                await self.readable()

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.sock.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await loop.writable(self.sock.fileno())
            except ConnectionResetError:
                # The kernel reports a reset once, so the reader would now see a clean end.
                self._was_reset = True
                raise

    def has_unsent(self) -> bool:
        """Whether the peer has yet to acknowledge something that was written."""
        return self._queued(termios.TIOCOUTQ) > 1  # the end of the stream counts as a byte

    def has_unread(self) -> bool:
        return bool(self._unread or self._queued(termios.FIONREAD))

    def _queued(self, request: int) -> int:
        if self.sock.fileno() < 0:
            return 0
        return int(struct.unpack("i", fcntl.ioctl(self.sock, request, bytes(4)))[0])

    async def delivered(self) -> bool:
        """Wait until the peer has all that was written. False if it broke off first.

        A socket that is closed sooner drops the rest as soon as the peer sends anything.
        """
        pause = 0.001
        while self.has_unsent():
            if self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE:
                return False
            await asyncio.sleep(pause)  # no poll event says that the queue is empty
            pause = min(pause * 2, 0.05)
        return True

    async def finish(self) -> None:
        """Say that nothing more will be written."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether the peer has neither sent more nor hung up."""
        return not self._unread and not self._shows(select.POLLIN)

    def has_finished(self) -> bool:
        return self._shows(select.POLLRDHUP)

    def _shows(self, condition: int) -> bool:
        poller = select.poll()
        poller.register(self.sock, condition)
        return bool(poller.poll(0))

    async def readable(self) -> None:
        if not self._unread:
            await loop.readable(self.sock.fileno())

    def close(self) -> None:
        self.sock.close()


def reset(sock: socket.socket) -> None:
    """Close so that the peer sees an error, and cannot take a cut stream for a whole one."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


class TlsStream(Stream):
    """TLS over another stream, which may itself be TLS to a proxy."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """With a `server_name` this is the client's end; with None, the server's."""
        super().__init__(inner.sock)
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()

    async def _fill(self) -> None:
        if data := await self._inner.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        await self._inner.write(self._outgoing.read())

    async def _receive(self) -> bytes:
        while (data := self._decrypt()) is None:
            await self._fill()
        return data

    def _decrypt(self) -> bytes | None:
        """All that has arrived; None if that is nothing yet."""
        records = []
        try:
            while record := self._tls.read(16384):
                records.append(record)
        except ssl.SSLWantReadError:
            return b"".join(records) or None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            pass  # many servers hang up without a TLS goodbye; HTTP has its own framing
        return b"".join(records)

    async def readable(self) -> None:
        self.unread(await self.read())

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def finish(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's own goodbye
            self._tls.unwrap()
        with contextlib.suppress(OSError):
            await self._flush()
        await self._inner.finish()
