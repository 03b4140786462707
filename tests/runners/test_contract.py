"""What every runner promises alike. Containers are slow to start, so each run checks much."""

import contextlib
import errno
import os
import select
import signal
import socket
import subprocess
import termios

import psutil
import pytest

import jail
from tests.support import PATIENCE, PYJAIL, bare, eventually, python, unique_seconds

ODD_ARGUMENTS = ["", "a b", "'\"\n!$x", os.fsdecode(b"\xff"), "x" * 100_000]


def test_streams_arguments_status_and_receipt(runner, ws):
    (ws / "sub").mkdir()
    read, write = os.pipe()
    script = f"""cat; printf '%s|' "$@" "$GIVEN" "${{PWD##*/}}" "$(umask)" "$(ulimit -n)"
        echo err >/dev/stderr; echo extra >&{write}; exit 137"""
    data = bytes(range(256)) * 1000
    done = runner.run(
        ["bash", "-c", script, "bash", *ODD_ARGUMENTS],
        keys={"workspace": ws, "env": ["GIVEN=yes"], "rlimits": {"nofile": 200}},
        input=data,
        text=False,
        cwd=ws / "sub",
        umask=0o27,
        pass_fds=[write],
    )
    os.close(write)
    with open(read) as extra:
        assert extra.read() == "extra\n"
    words = [*ODD_ARGUMENTS, "yes", "sub", "0027", "200", ""]
    assert (done.stderr, done.stdout) == (b"err\n", data + os.fsencode("|".join(words)))
    receipt = done.receipt
    assert (done.returncode, receipt.returncode, receipt.reason) == (137, 137, "exited")
    assert (receipt.runner, receipt.runtime) == (runner.keys["runner"], runner.keys.get("runtime"))
    assert {"timeout", "memory", "processes", "disk", "max_output"} <= set(receipt.enforced)
    assert receipt.usage.peak_memory > 0


def test_a_program_can_die_of_its_own_signal(runner):
    done = runner.run("kill -TERM $$; echo alive")
    assert (done.returncode, done.stdout, done.receipt.reason) == (-signal.SIGTERM, "", "signaled")


def test_signals_reach_the_program_and_kill_ends_it(runner):
    script = "trap 'echo one' USR1; trap 'echo two' TERM; echo ready; while :; do sleep 0.05; done"
    policy = runner.policy(timeout=PATIENCE)
    with jail.Popen(["sh", "-c", script], stdout=jail.PIPE, text=True, policy=policy) as child:
        assert child.stdout.readline() == "ready\n"
        os.kill(child.pid, signal.SIGUSR1)
        assert child.stdout.readline() == "one\n"
        child.terminate()
        assert child.stdout.readline() == "two\n"
        child.kill()
    assert (child.returncode, child.receipt.reason) == (-signal.SIGKILL, "signaled")


def test_a_missing_program_raises_as_in_subprocess(runner):
    with pytest.raises(FileNotFoundError) as caught:
        runner.run(["no-such-program"])
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "no-such-program")


def test_an_argument_past_the_kernels_limit_raises_as_in_subprocess(runner):
    with pytest.raises(OSError, match="Argument list too long"):
        runner.run(["true", "x" * 32 * os.sysconf("SC_PAGESIZE")])


def test_changes_are_kept_off_the_host_until_applied(runner, ws):
    for name in ("edited", "removed", "same"):
        (ws / name).write_text("old\n")
    done = runner.run("cat same; echo new >>edited; rm removed; mkdir d; echo made >d/added")
    assert (done.returncode, done.stdout, done.stderr) == (0, "old\n", "")
    kinds = {change.path: change.kind for change in done.changes if change.path != "d"}
    assert kinds == {"edited": "modified", "removed": "deleted", "d/added": "added"}
    assert {path.name: path.read_text() for path in ws.iterdir()} == dict.fromkeys(
        ("edited", "removed", "same"), "old\n"
    )
    done.changes.apply()
    assert ((ws / "edited").read_text(), (ws / "d/added").read_text()) == ("old\nnew\n", "made\n")
    assert not (ws / "removed").exists()


PROBES = """
import os, socket, sys
secret, granted, port, path, pid = sys.argv[1:]
def need(value):
    if not value:
        raise OSError
for name, probe in {
    "file": lambda: open(secret).read(),
    "masked": lambda: need(open(".env").read()),
    "variable": lambda: need(os.environ.get("CANARY")),
    "port": lambda: socket.create_connection(("127.0.0.1", int(port)), 5),
    "socket": lambda: socket.socket(socket.AF_UNIX).connect(path),
    "process": lambda: os.kill(int(pid), 0),
    "read": lambda: need(open(granted).read()),
    "write": lambda: open(granted, "a"),
}.items():
    try:
        probe()
        print(name)
    except OSError:
        pass
"""


def test_canaries_are_out_of_reach(runner, ws, outside, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    (shown := outside / "shown").mkdir()
    for path in (outside / "secret", shown / "file", ws / ".env"):
        path.write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(outside / "s"))
        local.listen()
        targets = outside / "secret", shown / "file", server.getsockname()[1], outside / "s"
        probes = python(PROBES, *targets, os.getpid())
        assert len(bare(probes).stdout.split()) == 8
        done = runner.run(probes, keys={"read": [shown]})
    assert (done.stdout, done.stderr) == ("read\n", "")


def test_a_timeout_ends_the_whole_tree(runner):
    read, write = os.pipe()
    done = runner.run("setsid sleep 300 & sleep 300", keys={"timeout": 0.5}, pass_fds=[write])
    assert (done.returncode, done.receipt.reason) == (-signal.SIGKILL, "timeout")
    os.close(write)
    assert read_until(read, None) == b""
    os.close(read)


HOGS = {
    "memory": ("128M", "import time; hog = b'x' * (400 << 20); time.sleep(15)"),
    "cpu_time": (0.5, "import time\nwhile time.process_time() < 15: pass"),
    "max_output": ("100K", "import time; print('x' * 1_000_000); time.sleep(15)"),
}


@pytest.mark.parametrize("limit", HOGS)
def test_a_hog_is_ended_and_named(runner, limit):
    amount, code = HOGS[limit]
    done = runner.run(python(code), keys={limit: amount})
    assert (done.returncode, done.receipt.reason) == (-signal.SIGKILL, limit.removeprefix("max_"))
    assert limit in done.receipt.enforced


FORKS = """
import os, time
room = b"x" * (24 << 20)
del room
made = 0
try:
    while made < 40:
        if os.fork() == 0:
            time.sleep(30)
            os._exit(0)
        made += 1
except BlockingIOError:
    time.sleep(0.3)
print(made)
"""


def test_small_limits_are_all_the_programs_own(runner):
    memory = "96M" if runner.name == "runsc" else "64M"  # gVisor takes some for each process
    # Landlock's rlimit counts from what the user runs at the start. It gives way if what an earlier
    # test left behind ends meanwhile, and then the watchdog kills the run.
    for _ in range(5 if runner.name == "landlock" else 1):
        done = runner.run(python(FORKS), keys={"processes": 8, "memory": memory})
        if done.stdout == "7\n":
            break
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")
    assert ("limit", "processes") in [(event.kind, event.target) for event in done.receipt.events]


def test_the_disk_limit_covers_all_private_space(runner):
    script = 'for f in a "$HOME/b" "${TMPDIR:-/tmp}/c"; do head -c 3M /dev/zero >$f || exit; done'
    done = runner.run(f"{script}; sleep 15", keys={"disk": "8M", "changes": "discard"})
    assert done.returncode != 0
    assert ("limit", "disk") in [(event.kind, event.target) for event in done.receipt.events]


def read_until(fd, wanted):
    """What arrives up to `wanted`, or up to the end if that is None."""
    seen = b""
    while wanted is None or wanted not in seen:
        assert select.select([fd], [], [], PATIENCE)[0], seen
        if not (data := os.read(fd, 4096)):
            assert wanted is None, seen
            break
        seen += data
    return seen


@contextlib.contextmanager
def on_a_terminal(start, runner, script, stdout=None):
    """Run a script that then sleeps. At the end, Ctrl-C must stop it and restore the terminal."""
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (31, 97))
    before = termios.tcgetattr(slave)
    script += "; exec sleep 300"
    command = ["setsid", "--ctty", *start, "exec", *runner.flags, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=slave, stdout=stdout or slave, stderr=slave) as caller:
        try:
            yield master, caller
            os.write(master, b"\x03")
            assert caller.wait(PATIENCE) in (130, -signal.SIGINT)
        finally:
            caller.kill()
    assert termios.tcgetattr(slave) == before
    os.close(master)
    os.close(slave)


def test_a_terminal_has_its_size_its_keys_and_ctrl_c(runner):
    script = 'test -t 0 -a -t 1 && stty size; read line; echo "got $line"'
    with on_a_terminal(PYJAIL, runner, script) as (master, _):
        read_until(master, b"31 97")
        os.write(master, b"hello\n")
        read_until(master, b"got hello")


def test_a_piped_program_gets_the_keys_at_its_first_read(runner):
    # Keys flow after GRACE in any case, which would hide a missing word from init.
    start = python(
        "import runpy, jail.runners.jailed_process as c; c.GRACE = 600; runpy.run_module('jail')"
    )
    script = 'read line; echo "got $line"'
    with on_a_terminal(start, runner, script, subprocess.PIPE) as (master, caller):
        eventually(lambda: not termios.tcgetattr(master)[3] & termios.ICANON)
        os.write(master, b"hello\n")
        read_until(caller.stdout.fileno(), b"got hello")


def test_nothing_survives_a_killed_caller(runner):
    seconds = unique_seconds()
    script = f"setsid sleep {seconds} & echo ready; sleep {seconds}"
    command = [*PYJAIL, "exec", *runner.flags, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as caller:
        try:
            read_until(caller.stdout.fileno(), b"ready\n")
            helpers = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
        # Under gVisor the host sees no `sleep`, but any survivor would hold this pipe open.
        assert read_until(caller.stdout.fileno(), None) == b""
    eventually(lambda: not any(map(is_alive, helpers)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
