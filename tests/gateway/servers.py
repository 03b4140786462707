"""Servers on the host's loopback, for the gateway to reach."""

import base64
import contextlib
import gzip
import hashlib
import http.server
import json
import select
import socket
import socketserver
import threading
import urllib.parse
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Server(socketserver.ThreadingTCPServer):
    """Calls `handler(sock)` for each connection, inside TLS if there is a `context`."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handler, context=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.handler, self.context = handler, context
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def serve_forever(self, _):
        with contextlib.suppress(OSError):
            while True:
                request = self.get_request()
                self.connections += 1
                self.process_request(*request)

    def finish_request(self, sock, _):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.context:
                sock = stack.enter_context(self.context.wrap_socket(sock, server_side=True))
            self.handler(sock)

    def server_close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


class Web(Server):
    """Echoes each request as JSON, except at the paths that `Pages` knows, and in `folder`."""

    def __init__(self, context=None, folder=None):
        self.seen = []
        self.proceed = threading.Event()
        self.folder = folder
        super().__init__(lambda sock: Pages(sock, ("", 0), self, directory=self.folder), context)


class Pages(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(self.command, self.path, headers, self.read_body())
        self.server.seen.append(seen)
        echo = json.dumps(seen._replace(body=seen.body.decode("latin-1"))._asdict()).encode()
        name = urllib.parse.urlsplit(self.path).path.strip("/")
        if self.server.folder:
            super().do_GET()
        elif page := getattr(self, f"page_{name}", None):
            page(echo)
        else:
            self.reply(echo, {"X-Echo": self.headers.get("Authorization", "none")})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body, headers):
        self.begin(200, headers | {"Content-Length": len(body)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def page_gzip(self, echo):
        self.reply(gzip.compress(echo), {"Content-Encoding": "gzip"})

    def page_brotli(self, echo):
        self.reply(echo, {"Content-Encoding": "br"})

    def page_drip(self, echo):
        self.begin(200, {"Transfer-Encoding": "chunked"})
        for byte in echo:
            self.chunk(bytes([byte]))
        self.wfile.write(b"0\r\nX-Trailer: %s\r\n\r\n" % self.headers["Authorization"].encode())

    def page_broken(self, echo):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n" + echo + b"\r\n\r\n")

    def page_cut(self, echo):
        self.begin(200, {"Content-Length": 1000})
        self.wfile.write(b"only this")
        self.close_connection = True

    def page_bye(self, echo):
        self.reply(echo, {})
        self.connection.shutdown(socket.SHUT_RDWR)
        self.server.proceed.set()

    def page_events(self, echo):
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.chunk(b"data: one\n\n")
        self.server.proceed.wait(30)
        self.chunk(b"data: two\n\n")
        self.chunk(b"")

    def page_socket(self, echo):
        """A WebSocket that sends the Authorization header in two fragments, then echoes once."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
        self.begin(101, upgrade | {"Sec-WebSocket-Accept": accept})
        token = self.headers["Authorization"].encode()
        self.wfile.write(frame(0x01, token[:5]) + frame(0x80, token[5:]))
        self.wfile.write(frame(*read_frame(self.rfile)))
        self.close_connection = True


def frame(first, payload, masked=False):
    """A short WebSocket frame. A client's mask is all zeros here."""
    return bytes([first, len(payload) | 0x80 * masked]) + bytes(4 * masked) + payload


def read_frame(file):
    first, second = file.read(2)
    file.read(4 if second & 0x80 else 0)
    length = second & 0x7F
    if length >= 126:
        length = int.from_bytes(file.read(2 if length == 126 else 8))
    return first, file.read(length)


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


class CompanyProxy(Server):
    """Leads every request to the loopback port that it names, and notes its head."""

    def __init__(self, context=None, status=200):
        self.heads, self.status = [], status
        super().__init__(self.relay, context)

    def relay(self, sock):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += sock.recv(1) or b"\r\n\r\n"
        self.heads.append(head.decode())
        method, target, _ = head.decode().split(None, 2)
        port = urllib.parse.urlsplit(target if "//" in target else "//" + target).port
        if method == "CONNECT":
            sock.sendall(b"HTTP/1.1 %d Said\r\n\r\n" % self.status)
        if self.status != 200:
            return
        with socket.create_connection(("127.0.0.1", port)) as server:
            if method != "CONNECT":
                server.sendall(head)
            while True:
                source = select.select([sock, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (server if source is sock else sock).sendall(data)
