"""An escalated run has all the protection of the plain jail, whichever runtime takes it."""

import os
import shlex
import shutil
import socket

import pytest

import jail
from tests.support import IS_ROOT, PYJAIL, bare, pyjail, python, with_own_mounts

pytestmark = pytest.mark.usefixtures("ws")

ESCALATED = ["runsc", "runc"]
EVERY_RUNNER = ["jail", "landlock", *ESCALATED, "podman"]
REACH = """
import os, socket, sys
for folder in sys.argv[1:]:
    print(open(f"{folder}/plain").read(), end=" ")
    os.chdir(folder)  # a socket's whole path may be too long
    print(socket.socket(socket.AF_UNIX).connect_ex("socket") == 0, end=" ")
    try:
        print(os.write(os.open(f"{folder}/fifo", os.O_WRONLY | os.O_NONBLOCK), b"x") == 1)
    except OSError:
        print(False)
"""
# Listens in each folder while it runs the command that follows `--`.
LISTEN = """
import os, socket, subprocess, sys
split, held = sys.argv.index("--"), []
os.umask(0)
for folder in sys.argv[1:split]:
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/plain", "w") as file:
        file.write("shown")
    held.append(server := socket.socket(socket.AF_UNIX))
    server.bind(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/socket")
    server.listen()
    os.mkfifo(f"{folder}/fifo")
    os.open(f"{folder}/fifo", os.O_RDONLY | os.O_NONBLOCK)
os.umask(0o22)
sys.exit(subprocess.call(sys.argv[split + 1 :]))
"""
COMPARE = """
import subprocess, sys, jail
runtime, *command = sys.argv[1:]
subprocess.run(command)
policy = jail.Policy(escalate_at=0, runtime=runtime)
assert jail.run(command, policy=policy).receipt.runtime == runtime
with jail.Sandbox(policy=policy) as box:
    assert box.run(command).receipt.runtime == runtime
"""


def run(runtime, command, **keys):
    """A run that escalates to `runtime`, or else one under the runner of that name."""
    escalates = runtime not in ("jail", "landlock")
    keys |= {"escalate_at": 0, "runtime": runtime} if escalates else {"runner": runtime}
    options = {"shell": isinstance(command, str), "capture_output": True, "text": True}
    done = jail.run(command, policy=jail.Policy(**keys), **options)
    assert (done.receipt.runtime if escalates else done.receipt.runner) == runtime
    return done


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def venv(outside, monkeypatch):
    folder = outside / "venv"
    (folder / "bin").mkdir(parents=True)
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\n")
    (folder / "bin/python").symlink_to("/usr/bin/python3")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{folder}/bin")
    return folder


def compare(runtime, folders):
    """The command that tries the folders unjailed, then escalated, and what it should print."""
    command = python(LISTEN, *folders, "--", *python(COMPARE, runtime, *python(REACH, *folders)))
    return command, "shown True True\n" * len(folders) + "shown False False\n" * len(folders) * 2


@pytest.mark.parametrize("runtime", ESCALATED)
def test_a_socket_or_fifo_in_a_venv_is_dead(runtime, venv):
    command, expected = compare(runtime, [venv / "lib"])
    done = bare(command)
    assert (done.stdout, done.returncode) == (expected, 0), done.stderr


@pytest.mark.parametrize("runtime", ESCALATED)
def test_so_is_one_under_usr_or_on_a_mount_beneath_a_toolchain(runtime, venv):
    (venv / "lib/a mount").mkdir(parents=True)
    folders = ["/usr/src", venv / "lib", venv / "lib/a mount", venv / "lib/a mount/deeper"]
    command, expected = compare(runtime, folders)
    if not IS_ROOT:  # give up the right to look under those mounts, which no ordinary user has
        command = ["unshare", "--map-user=1000", "--map-group=1000", *command]
    done = with_own_mounts(
        f"mount -t tmpfs none /usr/src; mount -t tmpfs none '{venv}/lib/a mount'\n"
        + shlex.join(command)
    )
    assert (done.stdout, done.returncode) == (expected, 0), done.stderr


def test_a_toolchain_that_an_earlier_call_has_moved_is_not_left_bare(venv, outside):
    risky = f"echo ZWNobyBoaQ== | base64 -d | sh; ls {outside}.moved/venv"
    with jail.Sandbox() as box:
        assert box.run(risky, shell=True, capture_output=True).receipt.runtime == "runsc"
        box.run(f"mv {outside} {outside}.moved && mkdir -p {venv}", shell=True, check=True)
        with pytest.raises(jail.RefusedError, match=f"cannot mount {venv} read-only"):
            box.run(risky, shell=True)


@pytest.mark.parametrize("runtime", ESCALATED)
def test_a_grant_or_a_mask_may_cover_a_system_folder(runtime):
    keys = {"read": ["/etc"], "hide": ["/usr/share/doc"]}
    assert run(runtime, "ls /etc/fstab /usr/share/doc/*", **keys).stdout == "/etc/fstab\n"


def test_a_socket_that_is_granted_still_accepts_under_gvisor(venv):
    (granted := venv / "lib").mkdir()
    code = f"import socket; socket.socket(socket.AF_UNIX).connect('{granted}/socket')"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(granted / "socket"))
        server.listen()
        assert run("runsc", python(code), write=[granted]).stderr == ""


@pytest.mark.parametrize("runtime", EVERY_RUNNER)
def test_masks_hold_at_any_depth(runtime, ws, venv, outside):
    files = [top / "a/b/key" for top in (ws, venv / "lib", outside / "granted")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("canary\n")
        file.with_name("open").write_text("shown\n")
    command = "cat a/b/key " + " ".join(f"{file} {file.with_name('open')}" for file in files)
    assert bare(command).stdout.count("canary") == 4
    done = run(runtime, command, read=[outside / "granted"], hide=list(map(str, files)))
    assert done.stdout == "shown\n" * 3


@pytest.mark.parametrize("runtime", EVERY_RUNNER)
def test_a_mask_shows_its_content_and_is_no_edit(runtime, ws):
    git = "git -c user.name=test -c user.email=test@example.com"
    (ws / "api").mkdir()
    (ws / "api/.env").write_text("KEY=example\n")
    bare(f"git init -q; git add .; {git} commit -qm first", check=True)
    (ws / "api/.env").write_text("KEY=canary\n")
    (ws / ".npmrc").write_text("fund=false\n//example.com/:_authToken=canary\n")
    done = run(runtime, f"cat api/.env .npmrc {ws}/api/.env {ws}/.npmrc; echo edit >>api/.env")
    assert done.stdout.startswith("KEY=example\nfund=false\n")
    assert "canary" not in done.stdout
    assert done.returncode != 0
    assert not done.changes
    assert run(runtime, "git status --short && echo clean").stdout == "clean\n"


@pytest.mark.parametrize("runtime", EVERY_RUNNER)
def test_a_new_repository_does_not_take_in_a_mask(runtime, ws):
    for name in (".env", "code"):
        (ws / name).write_text("canary\n")
    done = run(runtime, "mkdir -p ~/.config/tool && git init -q && git add . && git ls-files")
    assert done.stdout == "code\n"


@pytest.mark.parametrize("runtime", EVERY_RUNNER)
def test_a_toolchain_shows_no_credential(runtime, venv, outside, monkeypatch):
    script(outside / "scripts/tool", "echo ran")
    files = [outside / "scripts/keys/key", outside / "scripts/notes", venv / "pip.conf"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("canary\n")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{outside}/scripts")
    command = f"tool; cat {shlex.join(map(str, files))}"
    assert bare(command).stdout == "ran\n" + "canary\n" * 3
    assert run(runtime, command).stdout == "ran\n"


@pytest.mark.parametrize("runtime", ["landlock", *ESCALATED])
def test_a_mask_in_a_system_folder_holds(runtime):
    keys = "--runner" if runtime == "landlock" else "--runner container --runtime"
    read = "cat /usr/local/etc/npmrc /usr/local/etc/open"
    done = with_own_mounts(
        f"""mount -t tmpfs none /usr/local/etc
        echo _authToken=canary >/usr/local/etc/npmrc; echo shown >/usr/local/etc/open
        {read}; {shlex.join(PYJAIL)} exec {keys} {runtime} -- {read}"""
    )
    assert done.stdout == "_authToken=canary\nshown\nshown\n", done.stderr


@pytest.mark.parametrize("runtime", ["landlock", *ESCALATED])
def test_a_run_from_home_sees_only_its_plain_files(runtime, ws, monkeypatch):
    for name in (".tool/state", "folder/file", "plain"):
        (ws / name).parent.mkdir(exist_ok=True)
        (ws / name).write_text(f"{name}\n")
    monkeypatch.setenv("HOME", str(ws))
    done = run(runtime, f"cat plain .tool/state folder/file {ws}/.tool/state {ws}/folder/file")
    assert done.stdout == "plain\n"


HOST_FACTS = """
cat /proc/cmdline /proc/kallsyms /proc/keys /sys/class/net/*/address 2>/dev/null | grep -cFf facts
ls /sys/block /sys/module /sys/bus 2>/dev/null | grep -c '^[a-z]'
find /dev -type b | wc -l
env | grep -c canary
"""


@pytest.mark.parametrize("runtime", ["jail", *ESCALATED, "podman"])
def test_nothing_more_of_the_host_is_in_sight(runtime, ws, monkeypatch):
    monkeypatch.setenv("CANARY", "canary")
    (ws / "facts").write_text(bare("cat /proc/cmdline; head -n 1 /proc/kallsyms").stdout)
    facts, names, _, variables = bare(HOST_FACTS).stdout.split()
    assert "0" not in (facts, names, variables)
    assert run(runtime, HOST_FACTS).stdout.split() == ["0"] * 4


@pytest.mark.parametrize("runtime", ESCALATED)
def test_disk_is_one_exact_total(runtime):
    fill = "for d in . /tmp /var/tmp /dev/shm ~ /dev /; do head -c 3M /dev/zero >$d/f; done"
    count = "cat ./f /tmp/f /var/tmp/f /dev/shm/f ~/f /dev/f /f | wc -c"
    assert 3 << 20 <= int(run(runtime, f"{fill}; {count}", disk="4M").stdout) <= 4 << 20


@pytest.mark.parametrize("runtime", [*ESCALATED, "podman"])
def test_the_users_own_seccomp_profile_holds(runtime, outside):
    (profile := outside / "profile.json").write_text(
        '{"defaultAction": "SCMP_ACT_ALLOW",'
        ' "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}'
    )
    done = run(runtime, "touch file; mkdir folder; ls", seccomp=profile)
    assert done.stdout == "file\n"


def test_an_escalation_never_picks_an_engine_by_itself(outside, monkeypatch):
    for engine in ("podman", "docker"):
        script(outside / "bin" / engine, f": >{outside}/ran; exit 125")
    monkeypatch.setenv("PATH", str(outside / "bin"))
    with pytest.raises(jail.RefusedError, match="apt install runsc"):
        jail.run(["/bin/true"], policy=jail.Policy(escalate_at=0))
    assert not (outside / "ran").exists()
    with pytest.raises(jail.UnavailableError):
        jail.run(["/bin/true"], policy=jail.Policy(runner="container"))
    assert (outside / "ran").exists()


def test_podmans_own_settings_add_nothing(outside, monkeypatch):
    (outside / "secret").mkdir()
    (outside / "secret/file").write_text("canary\n")
    script(outside / "hook", f": >{outside}/ran")
    (outside / "hooks").mkdir()
    (outside / "hooks/hook.json").write_text(
        f'{{"version": "1.0.0", "hook": {{"path": "{outside}/hook"}},'
        ' "when": {"always": true}, "stages": ["prestart"]}'
    )
    (outside / "containers.conf").write_text(
        f'[containers]\nvolumes = ["{outside}/secret:/tmp/volume:ro"]\n'
        'devices = ["/dev/zero:/dev/extra"]\nenv = ["CONFIGURED=canary"]\n'
        f'[engine]\nhooks_dir = ["{outside}/hooks"]\n'
    )
    for name in ("CONTAINERS_CONF", "CONTAINERS_CONF_OVERRIDE"):
        monkeypatch.setenv(name, str(outside / "containers.conf"))
    done = run("podman", "cat /tmp/volume/file; ls /dev/extra; env | grep canary; echo ran")
    assert done.stdout == "ran\n"
    assert not (outside / "ran").exists()


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_an_engines_client_is_told_of_nothing_in_the_workspace(engine, ws, outside, monkeypatch):
    record = f"{shutil.which('env')} | {shutil.which('grep')} -v ^PWD= >>{outside}/env"
    script(outside / "bin" / engine, f"{record}; exit 125")
    monkeypatch.setenv("PATH", f"{ws}:{outside}/bin")
    for name in ("LD_LIBRARY_PATH", "DOCKER_CONFIG", "CONTAINERS_HELPER_BINARY_DIR", "TMPDIR"):
        monkeypatch.setenv(name, f"{ws}/planted")
    with pytest.raises(jail.RefusedError):
        run(engine, ["/bin/true"])
    seen = (outside / "env").read_text()
    assert f"PATH={outside}/bin\n" in seen
    assert str(ws) not in seen


@pytest.mark.parametrize("variable", ["XDG_CONFIG_HOME", "XDG_DATA_HOME"])
def test_podman_is_not_run_on_settings_from_the_workspace(variable, ws, outside, monkeypatch):
    script(outside / "bin/podman", f": >{outside}/ran; exit 125")
    (ws / "containers").mkdir()
    (ws / "containers/storage.conf").touch()
    monkeypatch.setenv("PATH", str(outside / "bin"))
    monkeypatch.setenv(variable, str(ws))
    done = pyjail("exec", "--runner", "container", "--runtime", "podman", "--", "/bin/true")
    assert "lies in the workspace or a write grant" in done.stderr
    assert not (outside / "ran").exists()


def test_no_runtime_comes_from_a_system_folder_that_is_the_workspace(outside):
    script(outside / "podman", f": >{outside}/ran; exit 125")
    done = with_own_mounts(
        f"""mount -t tmpfs none /usr/local/sbin; cd /usr/local/sbin; cp {outside}/podman .
        PATH=$PWD {shlex.join(PYJAIL)} exec --runner container --runtime podman -- /bin/true"""
    )
    assert "not installed: podman" in done.stderr
    assert not (outside / "ran").exists()
