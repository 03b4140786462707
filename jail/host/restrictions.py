"""Why this host refused a namespace, and the exact fix. It must import on any system."""

from __future__ import annotations

import errno
import os
import sys

from jail import errors
from jail.host import user
from jail.record import Record
from jail.text import printable

FALLBACK = "; or use --fallback landlock"
PROFILE_PATH = "/etc/apparmor.d/pyjail"

_KINDS = {"user": "user", "mnt": "mount", "pid": "PID", "net": "network"}
_KINDS |= {"ipc": "IPC", "uts": "UTS", "cgroup": "cgroup"}
_ROOMY = 65536  # namespaces of one kind
_EMPTY_IN_PROC = ("/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd")  # a mount on these hides nothing
_DOCKER = " ".join(f"--security-opt {n}=unconfined" for n in ("seccomp", "apparmor", "systempaths"))
# podman's filter allows namespaces, but not sethostname.
_PODMAN = "--security-opt seccomp=unconfined --security-opt unmask=ALL"
_NO_FLAG_OF_UNSHARE = 1
_OLDEST_KERNEL = (5, 12)  # mount_setattr


class Cause(Record):
    why: str
    fix: str
    recipe: tuple[str, ...] = ()  # shell lines, where the fix is too long for an error


def require_platform() -> None:
    if sys.platform != "linux":
        raise errors.UnavailableError(
            f"pyjail needs Linux, and this is {sys.platform}; run it in a Linux virtual machine"
            " (WSL 2 on Windows, Lima on macOS)"
        )
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        raise errors.UnavailableError(
            f"pyjail needs x86-64 or arm64, and this is {machine}; run it on one of those"
        )


def explain(what: str, code: int, step: str) -> str:
    """One line, for a `step` ("namespaces", "proc" or "root") that failed with errno `code`."""
    cause = diagnose(code, step)
    return printable(f"cannot {what}: {cause.why}; {cause.fix}{FALLBACK}")


def diagnose(code: int, step: str) -> Cause:
    """Most causes give the same errno, so look for each in the order that the kernel meets them."""
    if code == errno.ENOSPC:
        return _filter() or _limit()
    if step == "root":
        return _root_without_limits()
    if step == "proc":
        found = _masked_proc() or _apparmor()
    else:
        found = _filter() or _kernel() or _debian_switch() or _chroot() or _apparmor()
    if found:
        return found
    if _is_filtered():  # it let `unshare` pass, and may have stopped a later call
        return _filter_cause("probably forbids it")
    return Cause(os.strerror(code), "look for a security module's denial in `sudo dmesg`")


def _filter() -> Cause | None:
    if not _is_filtered():
        return None
    from jail.kernel import process

    try:  # the kernel itself would object to the last flag, before it did anything
        process.unshare(process.CLONE_NEWUSER | process.CLONE_NEWNS | _NO_FLAG_OF_UNSHARE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            return _filter_cause("forbids namespaces")
    return None


def _is_filtered() -> bool:
    return user.status_field("Seccomp") == "2"


def _in_podman() -> bool:
    return os.path.exists("/run/.containerenv")


def _filter_cause(verdict: str) -> Cause:
    why = f"a seccomp filter around pyjail {verdict}"
    if _in_podman():
        return Cause(why, f"start the container with `{_PODMAN}`")
    return Cause(
        why,
        f"start a Docker container with `{_DOCKER}`, or give a systemd unit"
        " `RestrictNamespaces=no` and `SystemCallFilter=@mount`",
    )


def _root_without_limits() -> Cause:
    """Root in a container. This failure comes first, so name the next obstacle along with it."""
    why = "this host gives it no pids cgroup and no other uid"
    fix = "run pyjail as an ordinary user, or pass --processes none"
    further = _filter() or _masked_proc()
    if further is None:
        return Cause(why, fix)
    return Cause(f"{why}, and {further.why}", f"{fix}, and {further.fix}")


def _kernel() -> Cause | None:
    if not os.path.exists("/proc/self/ns/user"):
        return Cause("this kernel has no user namespaces", "use one built with CONFIG_USER_NS")
    if user.kernel_version() < _OLDEST_KERNEL:
        return Cause(f"Linux {os.uname().release} is too old", "use 5.12 or later")
    return None


def _sysctl(name: str) -> str:
    return user.read(f"/proc/sys/{name.replace('.', '/')}").strip()


def _switched_off(name: str, value: int) -> Cause:
    return Cause(
        f"the sysctl {name} is 0",
        f"run `sudo sysctl -w {name}={value}`, and keep that in /etc/sysctl.d",
    )


def _debian_switch() -> Cause | None:
    name = "kernel.unprivileged_userns_clone"
    is_off = _sysctl(name) == "0" and not user.current().privileged
    return _switched_off(name, 1) if is_off else None


def _limit() -> Cause:
    """The kernel does not say which kind ran out, so the scarcest is named."""
    limits = {kind: _sysctl(f"user.max_{kind}_namespaces") for kind in _KINDS}
    kind = min(limits, key=lambda kind: int(limits[kind] or sys.maxsize))
    name, most = f"user.max_{kind}_namespaces", int(limits[kind] or 0)
    if most == 0:
        return _switched_off(name, _ROOMY)
    if most >= (1 << 31) - 1:  # what a new user namespace starts with
        return Cause(
            "a namespace limit outside this container is used up",
            "on the host, raise the lowest of `sysctl -a -r 'user.max_.*_namespaces'`",
        )
    return Cause(
        f"the limit of {most} {_KINDS[kind]} namespaces is used up",
        f"run fewer jails at once, or run `sudo sysctl -w {name}={max(_ROOMY, most * 2)}`",
    )


def _chroot() -> Cause | None:
    from jail.host import mounts

    root = mounts.current().by_point.get("/")
    # If our root is a mount, only a process outside the chroot can see that it is not the top.
    pid = "self"
    while root is not None and pid not in ("", "0"):
        theirs = mounts.parse(user.read(f"/proc/{pid}/mountinfo")).by_point.values()
        if any(mount.id == root.id and mount.point != "/" for mount in theirs):
            break
        pid = user.read(f"/proc/{pid}/status").partition("\nPPid:")[2].partition("\n")[0].strip()
    if pid in ("", "0"):
        return None
    return Cause(
        "pyjail runs in a chroot, where the kernel forbids that",
        "enter the folder with `systemd-nspawn -D` or `pivot_root` instead",
    )


def _masked_proc() -> Cause | None:
    from jail.host import mounts

    covered = [m.point for m in mounts.current().beneath("/proc") if m.point not in _EMPTY_IN_PROC]
    if not covered:
        return None
    return Cause(
        f"parts of this /proc are masked, such as {covered[0]}",
        f"start the container with `{_PODMAN}`"
        if _in_podman()
        else "start a Docker container with `--security-opt systempaths=unconfined`, or give a"
        " systemd unit `ProtectKernelTunables=no` and `ProtectKernelLogs=no`",
    )


def _apparmor() -> Cause | None:
    """Ubuntu lets the namespace be made, then moves its maker to a profile without capabilities."""
    label = user.read("/proc/self/attr/apparmor/current").strip()
    if label.endswith(("(enforce)", "(kill)")) and "unprivileged_userns" not in label:
        return Cause(
            f"the AppArmor profile {label.rpartition(' (')[0]} forbids it",
            "allow `userns`, `capability`, `mount`, `umount` and `pivot_root` in that profile, or"
            " start a container with `--security-opt apparmor=unconfined`",
        )
    restricts = _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1"
    if "unprivileged_userns" in label or (restricts and not user.current().privileged):
        return Cause(
            "AppArmor restricts unprivileged user namespaces",
            "install the profile that `pyjail doctor` prints",
            apparmor_recipe(),
        )
    return None


def apparmor_recipe() -> tuple[str, ...]:
    """The profile is attached to the `pyjail` script, and its launcher inherits it.

    Attached to the interpreter, it would lift the restriction for every Python program.
    """
    return (
        f"sudo tee {PROFILE_PATH} <<'EOF'",
        "abi <abi/4.0>,",
        f'profile pyjail "{_as_pattern(_command_path())}" flags=(unconfined) {{ userns, }}',
        "EOF",
        f"sudo apparmor_parser -r {PROFILE_PATH}",
        "# for the library, or `python -m jail`: aa-exec -p pyjail -- python app.py",
    )


def _command_path() -> str:
    import shutil

    beside = os.path.join(os.path.dirname(sys.executable), "pyjail")
    running = sys.argv[0] if os.path.basename(sys.argv[0]) == "pyjail" else beside
    return os.path.realpath(shutil.which(running) or shutil.which("pyjail") or beside)


def _as_pattern(path: str) -> str:
    """AppArmor reads a path as a glob. Any odd byte becomes `?`, which matches just one."""
    plain = b"/._- +"
    return "".join(
        chr(byte) if bytes([byte]).isalnum() or byte in plain else "?" for byte in os.fsencode(path)
    )
