"""Boot QEMU, relay the guest's output, and collect its status before a deadline."""

import contextlib
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from guest import GuestError, call, find, images

SCRATCH_BYTES = 8 << 30  # A sparse file.
PORTS = ["stdout", "stderr", "status"]
KERNEL_OPTIONS = [
    "cgroup_no_v1=all",
    "panic=-1",  # With -no-reboot, a panic ends QEMU.
    "no_timer_check",  # The check fails when the host is busy.
    "norandmaps",  # At a new address, every library would be translated again by every process.
    "mitigations=off",
    "cryptomgr.notests",
    "quiet",
]


class Board(NamedTuple):
    program: str
    options: str
    console: str


BOARDS = {
    # Nehalem is the oldest processor that NumPy accepts, and emulated AVX is slower than none.
    "amd64": Board("qemu-system-x86_64", "-machine q35 -cpu Nehalem,+rdrand", "ttyS0"),
    "arm64": Board("qemu-system-aarch64", "-machine virt -cpu cortex-a72", "ttyAMA0"),
}


def run(series: str, arch: str, files: dict[str, bytes], timeout: float) -> int:
    boot = images.kernel(series, arch)
    with contextlib.ExitStack() as stack:
        # These have no names, so nothing is left behind even after SIGKILL.
        initramfs, disk, console = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        initramfs.write((boot / "initramfs").read_bytes() + images.cpio(files))
        initramfs.flush()
        disk.truncate(SCRATCH_BYTES)
        call("mkfs.ext4", "-q", "-m0", "-O^has_journal", "-Enodiscard", _path(disk))

        command = _command(arch, disk)
        command += ["-kernel", str(boot / "kernel"), "-initrd", _path(initramfs)]
        try:
            with _started(command, console) as ports:
                return _relay(ports, timeout)
        except GuestError:
            console.seek(0)
            sys.stderr.buffer.writelines(console.readlines()[-40:])
            raise


def _path(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _kvm_is_usable() -> bool:
    """Some virtual machines offer a /dev/kvm without hardware behind it, and Debian hangs there."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return bool(flags & {"vmx", "svm"}) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def _command(arch: str, disk: IO[bytes]) -> list[str]:
    board = BOARDS[arch]
    share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    return [
        *(find("setpriv"), "--pdeathsig", "KILL", find(board.program), *board.options.split()),
        *("-accel", "kvm" if arch == "amd64" and _kvm_is_usable() else "tcg"),
        *("-smp", "2", "-m", "3G"),
        *("-nodefaults", "-no-reboot", "-nic", "none", "-display", "none", "-serial", "stdio"),
        *("-append", " ".join([f"console={board.console}", *KERNEL_OPTIONS])),
        *("-virtfs", share, "-device", "virtio-serial-pci"),
        *("-drive", f"file={_path(disk)},format=raw,if=virtio,cache=unsafe"),
    ]


@contextlib.contextmanager
def _started(command: list[str], console: IO[bytes]) -> Iterator[dict[int, str]]:
    """Run QEMU with a pipe behind each port, and yield the ports' names by descriptor."""
    pipes = {name: os.pipe() for name in PORTS}
    writers = [writer for _, writer in pipes.values()]
    for number, (name, (_, writer)) in enumerate(pipes.items(), start=1):
        command = [*command, "-chardev", f"file,id={name},path=/dev/fd/{writer}"]
        command += ["-device", f"virtserialport,chardev={name},nr={number}"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, pass_fds=writers
    ) as qemu:
        try:
            for writer in writers:
                os.close(writer)
            yield {reader: name for name, (reader, _) in pipes.items()}
        finally:
            qemu.kill()


def _relay(ports: dict[int, str], timeout: float) -> int:
    """Copy output until QEMU exits."""
    deadline = time.monotonic() + timeout
    streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    status = b""
    while ports:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise GuestError(f"still running after {timeout:g} s; raise --timeout", 124)
        for port in select.select(list(ports), [], [], remaining)[0]:
            data = os.read(port, 1 << 16)
            if not data:
                del ports[port]
                os.close(port)
            elif ports[port] == "status":
                status += data
            else:
                streams[ports[port]].write(data)
                streams[ports[port]].flush()
    if not status.strip().isdigit():
        raise GuestError("stopped before its commands finished; its console is above")
    return int(status)
