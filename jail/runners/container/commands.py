"""The command lines of podman and docker."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import resource
import shutil
import subprocess
import tarfile

from jail import seccomp
from jail.host import mounts, user
from jail.launcher.spec import Mount, Setup
from jail.plan.model import Plan
from jail.runners.container import client, inside, staging
from jail.runners.container.bundle import PROC_MASKS

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
# Set to nothing. The first two would load code into init. The others are an image's proxies,
# which may hold passwords.
BLANKED = ("LD_PRELOAD", "LD_AUDIT", *_PROXIES, *map(str.lower, _PROXIES))
_CPU_PERIOD = 100_000
_BIND_RECURSIVE_SINCE = 25  # docker's client, which from 29 on rejects the older spelling


def cgroup_version() -> int:
    return 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1


def can_limit(engine: str) -> bool:
    """Rootless podman gets cgroups only from a systemd user manager."""
    if engine == "docker" or user.current().privileged:
        return True
    manager = f"{os.environ.get('XDG_RUNTIME_DIR')}/systemd/private"
    return cgroup_version() == 2 and os.path.exists(manager)


def start(engine: str, binary: str) -> list[str]:
    if engine == "podman" and cgroup_version() == 1:  # crun, its default, refuses hybrid cgroups
        return [binary, "--cgroup-manager=cgroupfs", *(["--runtime=runc"] * _has("runc"))]
    return [binary]


def _has(program: str) -> bool:
    return shutil.which(program) is not None or os.path.exists(f"/usr/sbin/{program}")


def remove(engine: str, binary: str, stage: staging.Stage) -> list[str]:
    at_once = ["--time=0"] if engine == "podman" else []
    return [*start(engine, binary), "rm", "--force", "--volumes", *at_once, _name(stage)]


def run(
    engine: str,
    binary: str,
    plan: Plan,
    stage: staging.Stage,
    setup: Setup,
    deny_setid: bool,
    client_env: dict[str, str],
) -> list[str]:
    image = plan.policy.image
    program, *arguments = _init(bool(image))
    binds, flat = list(stage.binds.values()), _non_recursive(engine, binary, client_env)
    if image:
        root = [image]
    elif engine == "podman":
        root = ["--rootfs", stage.root]
    else:
        more, links = stage.top_level()
        binds, root = binds + more, [_blank_image(binary, links, client_env)]
    return [
        *start(engine, binary),
        *(client.podman_flags(stage.empty) if engine == "podman" else []),
        *("run", "--rm", f"--name={_name(stage)}", "--pull=never", "--log-driver=none"),
        *("--read-only", "--cap-drop=all", "--security-opt=no-new-privileges", "--init=false"),
        *("--hostname=pyjail", "--workdir=/", "--no-healthcheck", "--ipc=private"),
        f"--user={setup.user[0]}:{setup.user[1]}",
        f"--network={'host' if setup.host_network else 'none'}",
        f"--security-opt=seccomp={_profile(stage, deny_setid) if image else 'unconfined'}",
        *(f"--env={entry}" for entry in ([] if image else inside.environment())),
        *(f"--env={name}=" for name in BLANKED),
        *(_podman_flags(stage) if engine == "podman" else []),
        *_limits(setup),
        *map(_callers_rlimit, ("nofile", "nproc")),
        *(_bind(mount, flat) for mount in binds),
        *(_tmpfs(engine, mount, setup) for mount in stage.private.values()),
        f"--entrypoint={program}",
        *root,
        *arguments,
    ]


def cgroups_left(engine: str, stage: staging.Stage) -> list[str]:
    """The parent that `_podman_flags` names, in each hierarchy. podman does not remove it."""
    if engine != "podman" or not _nests_cgroups():
        return []
    own = {line.split(":", 2)[2] for line in user.read("/proc/self/cgroup").splitlines()}
    points = [point for point in mounts.current().by_point if point.startswith("/sys/fs/cgroup/")]
    return [f"{point}{path}/{_name(stage)}" for point in points for path in own]


def _nests_cgroups() -> bool:
    return user.current().privileged and cgroup_version() == 1


def _name(stage: staging.Stage) -> str:
    return os.path.basename(stage.path)


def _init(in_image: bool) -> list[str]:
    """An image need not have a Python or a libc, so there the host's loader runs the host's."""
    command = [inside.python(), *inside.command("container.engine_init")]
    if not in_image:
        return command
    libraries = [staging.HOSTS_PYTHON + path for path in staging.libraries()]
    loader = [path for path in libraries if os.path.basename(path).startswith("ld-")][:1]
    folders = ":".join(sorted({os.path.dirname(path) for path in libraries}))
    command[0] = staging.HOSTS_PYTHON + command[0]
    return [*loader, "--library-path", folders, *command] if loader else command


def _profile(stage: staging.Stage, deny_setid: bool) -> str:
    """Init runs among an image's files, so there the engine filters it too."""
    path = f"{stage.path}/seccomp.json"
    with open(path, "w") as file:
        json.dump(seccomp.oci("strict", deny_setid=deny_setid), file)
    return path


def _podman_flags(stage: staging.Stage) -> list[str]:
    flags = ["--read-only-tmpfs=false", "--http-proxy=false", "--no-hosts", "--passwd=false"]
    flags += ["--systemd=false", "--image-volume=ignore", "--cgroups=no-conmon"]
    flags += ["--pid=private", "--uts=private", "--cgroupns=private", "--env-host=false"]
    flags += [f"--security-opt=mask={':'.join(PROC_MASKS)}"]
    flags += [f"--cgroup-parent={_name(stage)}"] if _nests_cgroups() else []
    return flags + ([] if user.current().privileged else ["--userns=keep-id"])


def _limits(setup: Setup) -> list[str]:
    asked = {limit for _, _, limits in setup.cgroups for limit in limits}
    flags = []
    if "memory" in asked:
        flags += [f"--memory={setup.memory}", f"--memory-swap={setup.memory}"]
    if "processes" in asked and setup.processes:
        flags += [f"--pids-limit={min(setup.processes + 1, 1 << 22)}"]  # one is init
    if "cpus" in asked and setup.cpus:
        quota = max(round(setup.cpus * _CPU_PERIOD), 1000)
        flags += [f"--cpu-period={_CPU_PERIOD}", f"--cpu-quota={quota}"]
    return flags


def _callers_rlimit(name: str) -> str:
    """As a jail inherits it. An engine's own default may be more than it is allowed to set."""
    soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if name == "nproc":  # podman lowers its own to this before it starts anything
        most = int(user.read("/proc/sys/kernel/pid_max"))
        soft, hard = (most if value < 0 else min(value, most) for value in (soft, hard))
    return f"--ulimit={name}={soft}:{hard}"


def _non_recursive(engine: str, binary: str, env: dict[str, str]) -> str:
    """The client parses this option, and fails on a spelling that it does not know."""
    if engine == "docker":
        major = re.search(rb"version v?(\d+)\.", _ask([binary, "--version"], b"", env).stdout)
        if major is None or int(major[1]) >= _BIND_RECURSIVE_SINCE:  # a build from source has none
            return "bind-recursive=disabled"
    return "bind-nonrecursive"


def _bind(mount: Mount, non_recursive: str) -> str:
    # An engine would leave the mounts beneath a read-only one writable.
    access = "" if mount.writable else f",readonly,{non_recursive}"
    return f"--mount=type=bind,source={mount.source},target={mount.target}{access}"


def _tmpfs(engine: str, mount: Mount, setup: Setup) -> str:
    size, mode, (uid, gid) = setup.disk or 0, f"{mount.mode:o}", setup.user
    if engine == "podman":
        options = f"tmpfs-size={size},tmpfs-mode={mode},U=true,notmpcopyup,exec"
        return f"--mount=type=tmpfs,target={mount.target},{options}"
    return f"--tmpfs={mount.target}:exec,size={size},mode={mode},uid={uid},gid={gid}"


def _blank_image(binary: str, links: dict[str, str], env: dict[str, str]) -> str:
    """docker starts nothing without an image, so it gets one that holds only symlinks."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, text in links.items():
            entry = tarfile.TarInfo(path[1:])
            entry.type, entry.linkname = tarfile.SYMTYPE, text
            archive.addfile(entry)
    name = f"pyjail-blank:{hashlib.sha256(buffer.getvalue()).hexdigest()[:12]}"
    if _ask([binary, "image", "inspect", name], b"", env).returncode:
        made = _ask([binary, "import", "-", name], buffer.getvalue(), env)
        if made.returncode:
            raise inside.CannotStart(inside.last_words(made.stderr))
    return name


def _ask(
    command: list[str], given: bytes, env: dict[str, str]
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            command,
            input=given,
            cwd="/",
            env=env,
            capture_output=True,
            timeout=inside.PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise inside.CannotStart(f"it did not answer within {inside.PATIENCE:g} s") from None
