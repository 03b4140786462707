"""Measure the gateway against the same loopback server used directly. Prints Markdown tables.

    python scripts/bench_gateway.py [--rounds N]

The server and the client are this file too, each in a process of its own. Direct and jailed
rounds alternate, and each figure is the median round.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

GIGABYTE = 1 << 30
BLOCK = 1 << 20
REQUESTS = 1000
STARTS = 200
BUBBLEWRAP = "bwrap --unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev".split()


def serve(certificate: str) -> None:
    """Answer `GET /N` or `SEND /N` with N bytes, inside TLS if the client starts it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    block = memoryview(os.urandom(BLOCK))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        sock = listener.accept()[0]
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            if sock.recv(1, socket.MSG_PEEK) == b"\x16":
                sock = context.wrap_socket(sock, server_side=True)
            while request := sock.recv(65536):
                size = int(request.split()[1][1:])
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size
                sock.sendall(head + block[: size % BLOCK])
                for _ in range(size // BLOCK):
                    sock.sendall(block)
        sock.close()


def fetch(address: str, port: str, protocol: str, size: str, count: str) -> None:
    """Print the median seconds for `count` requests of `size` bytes on one open connection."""
    sock = socket.create_connection((address, int(port)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if protocol == "https":
        sock = ssl.create_default_context().wrap_socket(sock, server_hostname="bench.test")
    buffer = bytearray(BLOCK)

    def timed(size: int) -> float:
        headers = f"Host: bench.test\r\nAccept: */*\r\nAuthorization: {os.environ.get('KEY')}\r\n"
        request = f"SEND /{size}" if protocol == "tcp" else f"GET /{size} HTTP/1.1\r\n{headers}\r\n"
        start = time.perf_counter()
        sock.sendall(request.encode())
        length = sock.recv_into(buffer)
        head, tail = bytes(buffer[: buffer.index(b"\r\n\r\n") + 4]), buffer[length - 7 : length]
        assert head.startswith(b"HTTP/1.1 200"), head
        left = size + len(head) - length
        while tail != b"\r\n0\r\n\r\n" if b"chunked" in head else left > 0:
            length = sock.recv_into(buffer)
            assert length
            left, tail = left - length, (tail + buffer[max(0, length - 7) : length])[-7:]
        return time.perf_counter() - start

    timed(1)
    print(statistics.median(timed(int(size)) for _ in range(int(count))))


@contextlib.contextmanager
def server() -> Iterator[str]:
    from jail.gateway.authority import Authority

    with tempfile.TemporaryDirectory() as folder:
        authority = Authority()
        for name, content in (("ca", authority.pem), ("key", authority.issue("bench.test"))):
            with open(f"{folder}/{name}", "wb") as file:
                file.write(content)
        os.environ.update(SSL_CERT_FILE=f"{folder}/ca", PYJAIL_HOME=f"{folder}/state")
        command = [sys.executable, __file__, "serve", f"{folder}/key"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().strip()
            finally:
                process.kill()


def peak_growth(action: Callable[[], float]) -> tuple[float, int]:
    """The action's result, and how far this process's resident memory rose meanwhile."""
    import psutil

    me, done = psutil.Process(), threading.Event()
    samples = [me.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(me.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    result = action()
    done.set()
    return result, max(samples) - samples[0]


def compare(label: str, port: str, protocol: str, keys: dict[str, Any], rounds: int) -> None:
    import jail

    policy = jail.Policy(resolve={"bench.test": "127.0.0.1"}, runner="jail", **keys)

    def client(jailed: bool, size: int, count: int) -> float:
        address = "bench.test" if jailed else "127.0.0.1"
        argv = [sys.executable, os.path.abspath(__file__), "fetch", address, port, protocol]
        argv += [str(size), str(count)]
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "check": True}
        if not jailed:
            return float(subprocess.run(argv, **options).stdout)
        return float(jail.run(argv, policy=policy, cwd=os.path.dirname(argv[1]), **options).stdout)

    samples = []
    for _ in range(rounds):
        request = client(False, 100, REQUESTS), client(True, 100, REQUESTS)
        direct = client(False, GIGABYTE, 1)
        samples.append((*request, direct, *peak_growth(lambda: client(True, GIGABYTE, 1))))
    near, far, direct, jailed, _ = map(statistics.median, zip(*samples, strict=True))
    print(
        f"| {label} | {(far - near) * 1000:.2f} ms | {1024 / jailed:.0f} MiB/s "
        f"| {direct / jailed:.2f} | {max(sample[-1] for sample in samples) / BLOCK:.1f} MiB |",
        flush=True,
    )


def starts() -> None:
    import jail

    policy = jail.Policy(allow_hosts=["bench.test"])
    with tempfile.TemporaryDirectory() as folder:
        ways: dict[str, Callable[[], object]] = {
            "pyjail with an allowlist": lambda: jail.run(
                ["/bin/true"], policy=policy, cwd=folder, check=True
            ),
            "bubblewrap": lambda: subprocess.run([*BUBBLEWRAP, "/bin/true"], check=True),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(STARTS):
            for name, way in ways.items():
                time.sleep(0.03)
                start = time.perf_counter()
                way()
                times[name].append(time.perf_counter() - start)
    print("\n| `/bin/true`, calls 30 ms apart | median |\n|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {statistics.median(taken) * 1000:.2f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the gateway.")
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with server() as port:
        hosts = [f"bench.test:{port}"]
        secret = {"KEY": {"value": "sk-" + os.urandom(24).hex(), "hosts": hosts}}
        print("| way | added to a request | 1 GiB download | of direct | caller grows |")
        print("|---|---|---|---|---|")
        compare("TCP tunnel", port, "tcp", {"allow_hosts": hosts}, rounds)
        compare("HTTPS tunnel", port, "https", {"allow_hosts": hosts}, rounds)
        compare("plain HTTP", port, "http", {"allow_hosts": hosts}, rounds)
        compare("HTTPS with a rule", port, "https", {"http": hosts}, rounds)
        compare("HTTPS with a secret", port, "https", {"http": hosts, "secrets": secret}, rounds)
        starts()


if __name__ == "__main__":
    roles: dict[str, Callable[..., None]] = {"serve": serve, "fetch": fetch}
    if len(sys.argv) > 1 and sys.argv[1] in roles:
        roles[sys.argv[1]](*sys.argv[2:])
    else:
        main()
