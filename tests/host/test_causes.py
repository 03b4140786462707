"""Each way in which a host refuses namespaces is brought about for real, and has to be named."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from jail.host import mounts, restrictions, user
from tests.host import restricted
from tests.support import IS_ROOT, PROJECT, PYJAIL, bare, python

MANUAL = (PROJECT / "docs/hosts.md").read_text()
CAUSES = {
    "filter": (
        restricted.filtered(),
        "a seccomp filter around pyjail forbids",
        "seccomp=unconfined",
    ),
    "later call": (restricted.filtered("pivot_root"), "pyjail probably forbids it", "@mount"),
    "sysctl": (
        restricted.limited("user", 0),
        "the sysctl user.max_user_namespaces is 0",
        "sysctl -w user.max_user_namespaces=",
    ),
    "network sysctl": (restricted.limited("net", 0), "the sysctl", "-w user.max_net_namespaces="),
    "used up": (restricted.limited("user", 1), "user namespaces is used up", "fewer jails"),
    "masked": (
        restricted.masked_proc(),
        "parts of this /proc are masked",
        "systempaths=unconfined",
    ),
    "chroot": (restricted.chrooted(), "pyjail runs in a chroot", "pivot_root"),
}


def run(prefix, *args):
    return bare([*prefix, *PYJAIL, *map(str, args)], stdin=subprocess.DEVNULL)


def refusal(prefix, ws):
    done = run(prefix, "exec", "--workspace-mode", "direct", "--", "touch", "marker")
    assert (done.returncode, done.stdout, list(ws.iterdir())) == (125, "", []), done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("pyjail: cannot ")
    assert line.endswith("; or use --fallback landlock")
    return line


@pytest.mark.parametrize("cause", CAUSES)
def test_exec_names_the_cause_and_its_fix(cause, ws):
    prefix, why, fix = CAUSES[cause]
    line = refusal(prefix, ws)
    assert fix in line.partition(why)[2], line
    assert why in MANUAL


@pytest.mark.parametrize("cause", ["sysctl", "masked", "chroot"])
def test_the_fallback_that_the_error_offers_works(cause, ws):
    flags = "--fallback", "landlock", "--receipt", "receipt"
    done = run(CAUSES[cause][0], "exec", *flags, "--", "echo", "hello")
    assert (done.returncode, done.stdout) == (0, "hello\n"), done.stderr
    assert json.loads((ws / "receipt").read_text())["runner"] == "landlock"


@pytest.mark.core
def test_the_fallback_is_announced_once_and_never_replaces_a_runner_that_was_named(ws, monkeypatch):
    monkeypatch.setenv("PYJAIL_FALLBACK", "landlock")
    code = """if True:
        import jail, warnings
        warnings.simplefilter("always")
        print(*(jail.run(["true"]).receipt.runner for _ in range(2)))
        try:
            jail.run(["true"], policy=jail.Policy(runner="jail"))
        except jail.UnavailableError:
            print("refused")
    """
    done = bare([*restricted.filtered(), *python(code)])
    assert done.stdout == "landlock landlock\nrefused\n", done.stderr
    assert done.stderr.count("weaker landlock runner") == 1


def test_the_fallback_is_not_used_where_a_jail_works(ws):
    run([], "exec", "--fallback", "landlock", "--receipt", "receipt", "--", "true")
    assert json.loads((ws / "receipt").read_text())["runner"] == "jail"


@pytest.mark.parametrize(
    ("pretence", "words"),
    [
        ("sys.platform = 'darwin'", "pyjail needs Linux, and this is darwin"),
        ("os.uname = lambda: os.uname_result([*'1234', 'riscv64'])", "and this is riscv64"),
    ],
)
def test_another_system_is_an_error_of_ours(pretence, words):
    code = f"""if True:
        import os, sys, subprocess, click
        {pretence}
        import jail
        try:
            jail.run(["true"])
        except jail.UnavailableError as error:
            print(error)
        sys.argv[1:] = ["doctor"]
        import jail.__main__, jail.cli
        jail.cli.main()
    """
    done = bare(python(code))
    assert (done.returncode, done.stdout.count(words), done.stderr) == (1, 2, "")


def test_unfamiliar_mount_lines_are_no_cause(monkeypatch):
    table = mounts.parse(
        "1 0 8:1 / / rw - ext4 /dev/sda rw\nnot a mount\n"
        "2 1 0:4 mnt:[4026532] /run/snapd/ns/lxd.mnt rw - nsfs nsfs rw\n"
        "3 1 0:5 / /mnt/c rw - 9p C:\\134 rw,aname=drvfs;path=C:\\Program Files\n"
        "4 1 0:6 / /proc/sys/fs/binfmt_misc rw - binfmt_misc  rw\n"
    )
    monkeypatch.setattr(mounts, "current", lambda: table)
    assert "masked" not in restrictions.explain("mount /proc", errno.EPERM, "proc")


def test_ubuntus_switch_leads_to_a_profile_for_the_command_alone(monkeypatch, tmp_path):
    """Only Ubuntu's kernels have this sysctl, so here it is made up."""
    read, switch = user.read, "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    ordinary = user.current()._replace(privileged=False)
    monkeypatch.setattr(user, "read", lambda path: "1\n" if path == switch else read(path))
    monkeypatch.setattr(user, "current", lambda: ordinary)
    (script := tmp_path / '*{"x' / "pyjail").parent.mkdir()
    script.touch(0o755)
    monkeypatch.setattr(sys, "argv", [str(script)])
    cause = restrictions.diagnose(errno.EACCES, "namespaces")
    assert cause.why == "AppArmor restricts unprivileged user namespaces"
    assert (
        f'profile pyjail "{tmp_path}/???x/pyjail" flags=(unconfined) {{ userns, }}' in cause.recipe
    )


@pytest.fixture
def podman(tmp_path, ws):
    """A container with podman's default confinement, whose files are this Python and pyjail."""
    (root := tmp_path / "root").mkdir()
    runtime = Path(tempfile.mkdtemp())  # podman takes at most 50 characters
    shown = {"/usr", "/etc/ld.so.cache", sys.prefix, sys.base_prefix, str(PROJECT)}
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    parent = f"pyjail-test-{os.getpid()}"
    prefix = [
        *("env", f"XDG_RUNTIME_DIR={runtime}", "podman", "--runtime=runc", "--log-level=error"),
        *(f"--root={tmp_path}/store", f"--runroot={runtime}/store", f"--tmpdir={runtime}/tmp"),
        *("--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"),
        *(
            "run",
            "--rm",
            "--network=none",
            "--cgroups=no-conmon",
        ),
        *("--ulimit=nofile=1024", "--ulimit=nproc=4096"),  # root may lack the right to raise them
        *([f"--cgroup-parent={parent}"] if IS_ROOT else []),
        *(f"--volume={path}:{path}:ro" for path in sorted(shown)),
        *(f"--volume={ws}:/ws", "--workdir=/ws", f"--env=PYTHONPATH={PROJECT}", "--env=HOME=/root"),
    ]
    yield lambda *flags: [*prefix, *flags, "--rootfs", str(root)]
    for record in runtime.rglob("pause.pid"):
        psutil.Process(int(record.read_text())).send_signal(signal.SIGKILL)
    shutil.rmtree(runtime)
    for folder, _, _ in os.walk("/sys/fs/cgroup"):
        if Path(folder).name == parent:
            os.rmdir(folder)


def test_in_a_default_podman_container(podman, ws):
    fix = refusal(podman(), ws).split("`")[1].split()
    assert "parts of this /proc are masked" in refusal(podman(*fix[:2]), ws)
    command = "--receipt", "receipt", "--", "cat", "/proc/self/status"
    for flags, options, runner in [
        ([], ["--fallback", "landlock"], "landlock"),
        (fix, ["--processes", "none"] if IS_ROOT else [], "jail"),
    ]:
        done = run(podman(*flags), "exec", *options, *command)
        assert "CapEff:\t0000000000000000" in done.stdout, done.stderr
        assert json.loads((ws / "receipt").read_text())["runner"] == runner
