"""The launcher, the supervisor and the spare jails: none of them may change what a run does."""

import contextlib
import fcntl
import gc
import os
import signal
import uuid
import warnings
from pathlib import Path

import psutil
import pytest

import jail
from jail.plan_cache import make_plan
from jail.runners.namespace import pool
from tests.api.test_interpreter import SEARCH_MEMORY
from tests.launcher.test_leaves_nothing import BROKEN, is_gone
from tests.support import bare, cgroups_of, eventually, jailed, python

pytestmark = pytest.mark.core
PLAIN = jail.Policy(runner="jail")


def helpers(launcher, name):
    """Its processes of that name. One may end while they are listed."""
    found = []
    for process in psutil.Process(launcher).children(recursive=True):
        try:
            found += [process] if process.name() == name and not is_gone(process) else []
        except psutil.NoSuchProcess:
            pass
    return found


@pytest.fixture
def launcher(ws):
    """A new one, with spares that have this workspace mounted."""
    pool.shut_down()
    for _ in range(3):
        assert jailed("true").returncode == 0
    pid = pool.shared.start().pid
    eventually(lambda: len(helpers(pid, "pyjail-init")) == 3)
    return pid


STATE = r"""
grep -E '^(Uid|Gid|Groups|Cap|NoNew|Seccomp|Sig(Pnd|Blk|Ign)|ShdPnd|THP|PPid)' /proc/self/status
cat /proc/self/oom_score_adj; grep -v processes /proc/self/limits; ls /proc/$$/fd; echo /proc/[0-9]*
cut -d' ' -f5,6 /proc/$$/stat; cut -d' ' -f5,6 /proc/self/mountinfo
"""


def test_a_spawned_program_is_as_a_forked_one_is(launcher):
    """An rlimit is set between the fork and the exec."""
    forked = jailed(STATE, keys={"rlimits": {"core": 0, "rtprio": 0}}).stdout
    assert "NoNewPrivs:\t1" in forked
    assert [jailed(STATE).stdout for _ in range(3)] == [forked] * 3


@pytest.mark.guest
def test_the_program_is_first_to_go_when_memory_runs_out(launcher):
    def score(process):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())

    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN) as running:
        outside = [psutil.Process(launcher), *helpers(launcher, "pyjail-superv")]
        assert [*map(score, outside)] == [score(psutil.Process())] * 2
        assert score(psutil.Process(running.pid)) == 1000
    assert {jailed(["cat", "/proc/self/oom_score_adj"]).stdout for _ in range(10)} == {"1000\n"}


def test_helpers_add_nothing_to_the_hosts_load(launcher):
    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN):
        family = psutil.Process(launcher).children(recursive=True)
        eventually(lambda: {process.status() for process in family} == {psutil.STATUS_SLEEPING})


def test_the_longest_timeout(ws):
    assert jailed("echo soon", keys={"timeout": 365 * 86400}).stdout == "soon\n"


def test_a_plan_without_run_mounts_is_not_taken_for_a_success(ws, monkeypatch):
    monkeypatch.setattr(
        "jail.lifecycle.run_context.make_plan", lambda *a: make_plan(*a)._replace(run_mounts=())
    )
    for _ in range(3):
        with pytest.raises(FileNotFoundError):
            jailed("true")


def test_many_masks_are_not_charged_to_the_program(ws):
    for number in range(600):
        (ws / f"{number}.key").touch()
    keys = {"hide": ["*.key"], "workspace_mode": "copy", "memory": "2M"}
    assert jailed(["true"], keys=keys).receipt.reason == "exited"


def test_a_spare_that_ctrl_c_loses_is_not_left_behind(launcher, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    for _ in range(5):
        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(pool, "_complete", interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                jailed("true")
            gc.collect()
        jailed("true")
    eventually(lambda: len(helpers(launcher, "pyjail-init")) <= 3)


@pytest.mark.parametrize(
    "victim", ["pyjail-superv", pytest.param("pyjail-init", marks=pytest.mark.guest)]
)
def test_idle_helpers_can_be_killed(launcher, victim):
    family = psutil.Process(launcher).children(recursive=True)
    for process in (victims := helpers(launcher, victim)):
        process.kill()
    eventually(lambda: all(map(is_gone, victims)))
    assert [jailed("echo again").stdout for _ in range(4)] == ["again\n"] * 4
    pool.shut_down()
    eventually(lambda: all(map(is_gone, family)))
    assert cgroups_of(launcher) == []


@pytest.mark.parametrize("keys", [{}, {"rlimits": {"nofile": 100}}], ids=["spawn", "fork"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGURG", "SIGTSTP"])
def test_a_signal_to_an_idle_spare_never_reaches_a_job(launcher, name, keys):
    for _ in range(2):
        jailed("true", keys=keys)
    spares = helpers(launcher, "pyjail-init") + helpers(launcher, "pyjail-spare")
    for spare in spares:
        with contextlib.suppress(psutil.NoSuchProcess):
            is_fatal = spare.name() == "pyjail-spare" and name in ("SIGTERM", "SIGHUP")
            spare.send_signal(signal.Signals[name])
            if is_fatal:
                eventually(lambda spare=spare: is_gone(spare))
    assert [jailed("echo again", keys=keys).stdout for _ in range(4)] == ["again\n"] * 4


def test_a_spare_that_was_stopped_for_a_while_still_serves(launcher):
    spares = helpers(launcher, "pyjail-init")
    for spare in spares:
        spare.suspend()
    eventually(lambda: {spare.status() for spare in spares} == {psutil.STATUS_STOPPED})
    for spare in spares:
        spare.resume()
    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN) as running:
        assert psutil.Process(running.pid).parent() in spares
    assert running.returncode == 0


def test_a_run_ends_with_its_supervisor(launcher):
    """Nothing would hold it to its limits."""
    with jail.Popen(["sleep", "60"], policy=PLAIN) as process:
        helpers(launcher, "pyjail-superv")[0].kill()
    assert (process.returncode, process.receipt.reason) == (-9, "error")
    assert jailed("echo next").stdout == "next\n"
    pool.shut_down()
    assert cgroups_of(launcher) == []


def test_the_timeout_holds_while_init_sleeps(ws, monkeypatch):
    """A lease on the program's file holds up its execve."""
    (ws / "script").write_text("#!/bin/sh\n")
    (ws / "script").chmod(0o755)
    with open(ws / "script") as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        # After the risk score has read it.
        lease = leased, fcntl.F_SETLEASE, fcntl.F_WRLCK
        monkeypatch.setattr("jail.audit.writer.begin", lambda *args: fcntl.fcntl(*lease))
        done = jailed(["./script"], keys={"timeout": 0.1, "workspace_mode": "direct"})
    assert (done.returncode, done.receipt.reason) == (-9, "timeout")


def test_nothing_runs_until_its_receipt_has_been_begun(launcher, ws, monkeypatch):
    def fail(*args):
        raise RuntimeError

    direct = jail.Policy(runner="jail", workspace_mode="direct")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr("jail.audit.writer.begin", fail)
        jail.run(["touch", "early"], policy=direct)
    jail.run(["touch", "late"], policy=direct)
    pool.shut_down()
    assert os.listdir(ws) == ["late"]


TOUCH = """
import jail
try: jail.run(["touch", "marker"], policy=jail.Policy(workspace_mode="direct"))
except jail.UnavailableError as error: print(error)
"""


@pytest.mark.parametrize("call", ["setns", "capset", "seccomp", "landlock_restrict_self"])
def test_a_failure_in_confining_runs_nothing(ws, call):
    done = bare(python(BROKEN, call, *python(TOUCH)))
    assert (done.stdout[:7], done.stderr, os.listdir(ws)) == ("cannot ", "", [])


def test_a_warm_program_inherits_nothing_that_init_has_seen(tmp_path, ws):
    halves = uuid.uuid4().hex, uuid.uuid4().hex
    (marked := tmp_path / "".join(halves)).mkdir()
    with jail.Interpreter(policy=PLAIN) as warm:

        def finds(cwd):
            return warm.run(SEARCH_MEMORY, halves, cwd=cwd, capture_output=True).stdout

        assert [finds(marked) for _ in range(4)] == [b"True\n"] * 4
        assert [finds(ws) for _ in range(4)] == [b"False\n"] * 4


def test_a_warm_program_knows_its_cpu(ws):
    code = """if True:
        import ctypes, os
        for cpu in sorted(os.sched_getaffinity(0))[:2] * 2:
            os.sched_setaffinity(0, [cpu])
            assert ctypes.CDLL(None).sched_getcpu() == cpu
    """
    with jail.Interpreter(policy=PLAIN) as warm:
        assert warm.run(code).returncode == 0


def test_a_closed_interpreter_leaves_nobody_to_reap(ws):
    code = """if True:
        import ctypes, jail, psutil
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        with jail.Interpreter() as warm:
            warm.run("pass"), warm.run("pass")
        jail.runners.namespace.pool.shut_down()
        print(psutil.Process().children(recursive=True))
    """
    assert bare(python(code)).stdout == "[]\n"


@pytest.mark.parametrize("surprise", ["", ".env", "symlink", "file"])
def test_a_spare_takes_nothing_from_the_last_workspace(tmp_path, surprise):
    for name in ("a", "b", "c", "real"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "name").write_text(name)
    for name in "ab":
        assert jailed("cat name", cwd=tmp_path / name).stdout == name
    cwd = tmp_path / "c"
    if surprise == ".env":
        (cwd / ".env").write_text("secret")
    elif surprise == "symlink":
        (cwd := tmp_path / "link").symlink_to("real")
    elif surprise == "file":
        (cwd := tmp_path / "file").touch()
        with pytest.raises(NotADirectoryError):
            jailed("true", cwd=cwd)
        cwd = tmp_path / "c"
    expected = "real" if surprise == "symlink" else "c"
    assert jailed("cat name .env", cwd=cwd).stdout == expected


PASS_THE_HIGHEST = """
import json, os, resource, sys, jail
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
read, write = os.pipe()
while write < 20:  # some of these numbers are those of init's own descriptors
    write = os.dup(write)
passed = [*range(read + 1, write + 1), os.dup2(write, 255)]
policy = jail.Policy(runner="jail", **json.loads(sys.argv[1]))
code = f"import os; [os.write(fd, b'x') for fd in {passed}]"
jail.run([sys.executable, "-c", code], pass_fds=passed, policy=policy, check=True)
print(os.read(read, 100) == b"x" * len(passed))
"""


@pytest.mark.parametrize("keys", ["{}", '{"rlimits": {"nofile": 256}}'], ids=["spawned", "forked"])
def test_the_highest_descriptor_can_be_passed(ws, keys):
    done = bare(python(PASS_THE_HIGHEST, keys))
    assert (done.stdout, done.stderr) == ("True\n", "")
