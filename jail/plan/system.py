"""The allowlist of the system's files: what every jail sees, whatever its policy."""

from __future__ import annotations

import os
import stat

from jail.host.stat_cache import StatCache
from jail.host.toolchains import SYSTEM_TREES
from jail.launcher.spec import Mount
from jail.paths import within

USER_NAME = "jail"
HOSTS = b"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 pyjail\n"

# /etc is where a host keeps its secrets, so only what programs need in order to run is shown.
_ETC = frozenset(
    "R alternatives bash.bashrc ca-certificates crypto-policies debian_version fonts gai.conf"
    " groff inputrc java ld.so.cache locale.alias localtime lsb-release magic manpath.config"
    " matplotlibrc mime.types mono os-release papersize perl protocols redhat-release services"
    " shells terminfo texmf timezone vim".split()
)
_ETC_PREFIXES = ("java-", "python3", "ImageMagick-", "ld-musl-")
_DEEPER = {
    "/etc/ssl": ("cert.pem", "certs", "openssl.cnf"),
    "/etc/pki": ("ca-trust", "java"),
    "/etc/pki/tls": ("cert.pem", "certs", "openssl.cnf"),
    "/etc/maven": ("logging", "m2.conf"),  # settings.xml holds passwords
}
_CPUS = "/sys/devices/system/cpu"  # numeric libraries read their topology there
_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
_DEV_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def system_mounts(relied_on: StatCache, inside: tuple[int, int], home: str) -> tuple[Mount, ...]:
    """Only folders go into `relied_on`: replacing a file changes its folder, and they are few."""
    stats = StatCache()
    mounts = [mount for tree in SYSTEM_TREES for mount in _tree(stats, tree)]
    mounts.append(Mount("folder", "/etc"))
    mounts += [Mount("file", f"/etc/{n}", mode=0o644, data=d) for n, d in _generated(inside, home)]
    mounts.append(Mount("link", "/etc/mtab", "/proc/self/mounts"))
    present = relied_on.names("/etc")
    wanted = [f"/etc/{n}" for n in present if n in _ETC or n.startswith(_ETC_PREFIXES)]
    for folder, entries in _DEEPER.items():
        if folder.split("/")[2] in present:
            wanted += [f"{folder}/{name}" for name in relied_on.names(folder) if name in entries]
    mounts += [mount for path in wanted for mount in _etc_entry(stats, path)]

    mounts.append(Mount("folder", "/dev"))
    mounts += [
        Mount("device", f"/dev/{n}", f"/dev/{n}") for n in _DEVICES if stats.lstat(f"/dev/{n}")
    ]
    mounts += [Mount("link", f"/dev/{name}", text) for name, text in _DEV_LINKS.items()]
    mounts += [Mount("folder", "/dev/pts"), Mount("folder", "/dev/shm")]
    if stats.lstat(_CPUS):
        mounts += [Mount("folder", "/sys"), Mount("system", _CPUS, _CPUS)]
    return tuple(mounts)


def _tree(stats: StatCache, path: str) -> list[Mount]:
    status = stats.lstat(path)
    if status is None:
        return []
    if stat.S_ISLNK(status.st_mode):
        return [Mount("link", path, os.readlink(path))]
    if path in ("/nix", "/gnu"):  # beside the store lies the build daemon's socket
        store = f"{path}/store"
        return [Mount("folder", path), Mount("system", store, store)] if stats.lstat(store) else []
    return [Mount("system", path, path)]


def _etc_entry(stats: StatCache, path: str) -> list[Mount]:
    real = os.path.realpath(path)
    status = stats.lstat(real)
    if status is None or not status.st_mode & stat.S_IROTH:
        return []
    if any(within(real, tree) for tree in SYSTEM_TREES):
        return [Mount("link", path, real)]  # the time zone's name is read from this link
    return [Mount("system", path, real, identity=(status.st_dev, status.st_ino))]


def _generated(inside: tuple[int, int], home: str) -> list[tuple[str, bytes]]:
    uid, gid = inside
    home = home if home.isprintable() and ":" not in home else "/tmp"
    users = (
        f"{USER_NAME}:x:{uid}:{gid}::{home}:/bin/sh\n"
        "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    )
    return [
        ("passwd", os.fsencode(users)),
        ("group", f"{USER_NAME}:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n".encode()),
        ("hosts", HOSTS),
        ("hostname", b"pyjail\n"),
        ("nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n"),
        ("resolv.conf", b""),
    ]
