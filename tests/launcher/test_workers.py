"""Workers, whose memory one jail after another borrows, and the spares that they build."""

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
from jail.launcher import wire
from jail.plan.memo import make_plan
from jail.runners.launcher import JAILS_PER_WORKER
from jail.runners.namespace import pool
from tests.api.test_interpreter import SEARCH_MEMORY
from tests.launcher.test_leaves_nothing import BROKEN, is_gone
from tests.support import bare, cgroups_of, eventually, jailed, pyjail, python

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
    eventually(lambda: len(helpers(pid, "pyjail-spare")) == 3)
    return pid


STATE = r"""
grep -E '^(Uid|Gid|Groups|Cap|NoNew|Seccomp|Sig(Pnd|Blk|Ign)|ShdPnd|THP|PPid)' /proc/self/status
cat /proc/self/oom_score_adj /proc/self/limits; ls /proc/$$/fd; echo /proc/[0-9]*
cut -d' ' -f5,6 /proc/$$/stat; cut -d' ' -f5,6 /proc/self/mountinfo
"""


def test_a_workers_program_is_as_a_forked_one_is(launcher):
    forked = pyjail("exec", "--runner", "jail", "--", "sh", "-c", STATE).stdout
    assert "NoNewPrivs:\t1" in forked
    assert [jailed(STATE).stdout for _ in range(3)] == [forked] * 3


@pytest.mark.guest
def test_no_signal_from_a_program_reaches_its_worker(launcher):
    workers = helpers(launcher, "pyjail-worker")
    script = "for n in $(seq 64); do kill -$n 1 2>/dev/null; done; sleep 0.1; echo alive"
    assert [jailed(script).stdout for _ in range(3)] == ["alive\n"] * 3
    assert helpers(launcher, "pyjail-worker") == workers


@pytest.mark.guest
def test_only_the_program_is_first_to_go_when_memory_runs_out(launcher):
    def score(process):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())

    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN) as running:
        program = psutil.Process(running.pid)
        eventually(lambda: {*map(score, program.parents()[:2])} == {score(psutil.Process())})
        assert score(program) == 1000
    assert {jailed(["cat", "/proc/self/oom_score_adj"]).stdout for _ in range(10)} == {"1000\n"}


def test_helpers_add_nothing_to_the_hosts_load(launcher):
    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN):
        family = psutil.Process(launcher).children(recursive=True)
        eventually(lambda: {process.status() for process in family} == {psutil.STATUS_SLEEPING})


def test_the_longest_timeout(ws):
    assert jailed("echo soon", keys={"timeout": 365 * 86400}).stdout == "soon\n"


def test_a_plan_without_late_mounts_is_not_taken_for_a_success(ws, monkeypatch):
    monkeypatch.setattr(
        "jail.lifecycle.run_context.make_plan", lambda *a: make_plan(*a)._replace(late=())
    )
    for _ in range(3):
        with pytest.raises(FileNotFoundError):
            jailed("true")


def test_many_masks_are_not_charged_to_the_program(ws):
    for number in range(600):
        (ws / f"{number}.key").touch()
    keys = {"hide": ["*.key"], "workspace_mode": "copy", "memory": "2M"}
    assert jailed(["true"], keys=keys).receipt.reason == "exited"


def test_another_worker_steps_in_for_one_that_is_stuck(launcher, monkeypatch):
    monkeypatch.setattr(pool, "_PATIENCE", 0.2)
    workers = helpers(launcher, "pyjail-worker")
    for worker in workers:
        worker.suspend()
    try:
        assert [jailed("echo again").stdout for _ in range(5)] == ["again\n"] * 5
    finally:
        for worker in workers:
            worker.resume()


def test_a_spare_that_ctrl_c_loses_takes_its_worker_along(launcher, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    for _ in range(5):
        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(pool, "_complete", interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                jailed("true")
            gc.collect()
        jailed("true")
    eventually(lambda: len(helpers(launcher, "pyjail-worker")) <= 3)


def test_workers_are_reused_and_then_replaced(launcher):
    first = set(helpers(launcher, "pyjail-worker"))
    for number in range(2 * JAILS_PER_WORKER + 10):
        if number % 10 == 3:  # which leaves it as fit as a run does
            with pytest.raises(FileNotFoundError):
                jail.run(["no-such-program"], policy=PLAIN)
        assert jail.call(["true"], policy=PLAIN) == 0
        if number == 2:
            assert set(helpers(launcher, "pyjail-worker")) == first
    assert not first <= set(helpers(launcher, "pyjail-worker"))
    eventually(lambda: len(helpers(launcher, "pyjail-worker")) <= 3)


def test_a_worker_does_not_keep_the_arguments_of_its_jobs(launcher):
    def size():
        return sum(p.memory_info().vms for p in helpers(launcher, "pyjail-worker"))

    command, sizes = ["true", *["x" * 100_000] * 5], []
    for _ in range(2):
        assert {jail.call(command, policy=PLAIN) for _ in range(20)} == {0}
        sizes.append(size())
    assert sizes[1] - sizes[0] < 5 << 20  # they were 10M


@pytest.mark.parametrize(
    "victim",
    ["pyjail-worker", pytest.param("pyjail-init", marks=pytest.mark.guest), "pyjail-spare"],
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


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGURG", "SIGTSTP"])
def test_a_signal_to_an_idle_spare_never_reaches_a_job(launcher, name):
    for spare in (spares := helpers(launcher, "pyjail-spare")):
        spare.send_signal(signal.Signals[name])
    eventually(lambda: all(map(is_gone, spares)))
    assert [jailed("echo again").stdout for _ in range(4)] == ["again\n"] * 4


def test_a_spare_that_was_stopped_for_a_while_still_serves(launcher):
    spares = helpers(launcher, "pyjail-spare")
    for spare in spares:
        spare.suspend()
    eventually(lambda: {spare.status() for spare in spares} == {psutil.STATUS_STOPPED})
    for spare in spares:
        spare.resume()
    with jail.Popen(["cat"], stdin=jail.PIPE, policy=PLAIN) as running:
        assert running.pid in {spare.pid for spare in spares}
    assert running.returncode == 0


def test_a_run_outlives_its_worker(launcher):
    with jail.Popen(["cat"], stdin=jail.PIPE, stdout=jail.PIPE, policy=PLAIN) as process:
        worker = psutil.Process(process.pid).parent().parent()
        assert worker.name() == "pyjail-worker"
        worker.kill()
        assert process.communicate(b"still here")[0] == b"still here"
    assert (process.returncode, jailed("echo next").stdout) == (0, "next\n")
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
def test_a_failure_in_a_workers_jail_runs_nothing(ws, call):
    done = bare(python(BROKEN, call, *python(TOUCH)))
    assert (done.stdout[:7], done.stderr, os.listdir(ws)) == ("cannot ", "", [])


def test_without_room_for_workers_jails_are_forked(ws):
    code = "import jail, psutil\n" + "jail.check_call(['true'])\n" * 3
    code += "with jail.Popen(['cat'], stdin=-1) as cat:\n"
    code += "    print(psutil.Process(cat.pid).parent().parent().name())"
    assert bare(python(code)).stdout == "pyjail-worker\n"
    done = bare(["sh", "-c", 'ulimit -s 1024; exec "$@"', "sh", *python(code)])
    assert done.stdout == "pyjail-launcher\n"


KILLED_CHILD = """
import ctypes, gc, os, signal, sys
from jail.kernel import lodger
def life():
    print("child", flush=True)
    if sys.argv[1] == "with the lock":
        ctypes.PyDLL(None).kill(os.getpid(), 9)
    if sys.argv[1] == "without it":
        ctypes.CDLL(None).kill(os.getpid(), 9)
    if sys.argv[1] == "by an exception":
        raise KeyboardInterrupt
    yield ctypes.CDLL(None).kill, os.getpid(), 9
gc.disable()
lodger.run(life(), signal.SIGURG)
print("parent")
"""


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("with the lock", "child\n"),
        ("without it", "child\n"),
        ("by an exception", "child\n"),
        ("in a step", "child\nparent\n"),
    ],
)
def test_a_parent_never_goes_on_with_an_interpreter_that_a_child_broke(how, said):
    done = bare(python(KILLED_CHILD, how), timeout=60)
    assert (done.stdout, done.stderr) == (said, "")


KILLED_AT_RANDOM = """
import ctypes, gc, os, random, signal, time
from jail.kernel import lodger
def life(tell):
    os.write(tell, b"%d" % os.getpid())
    step = ctypes.CDLL(None).getpid,
    while True:
        yield step
gc.disable()
random.seed(1)
for _ in range(60):
    hear, tell = os.pipe()
    if (parent := os.fork()) == 0:
        signal.alarm(20)
        lodger.run(life(tell), signal.SIGURG)
        os._exit(0)
    child = int(os.read(hear, 16))
    time.sleep(random.random() / 1000)
    os.kill(child, 9)
    assert os.WIFEXITED(os.waitpid(parent, 0)[1]), "the parent hung"
print("done")
"""


def test_no_moment_of_a_childs_death_hangs_its_parent():
    done = bare(python(KILLED_AT_RANDOM), timeout=60)
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_a_warm_program_inherits_nothing_that_init_has_seen(tmp_path, ws):
    halves = uuid.uuid4().hex, uuid.uuid4().hex
    (marked := tmp_path / "".join(halves)).mkdir()
    with jail.Interpreter(policy=PLAIN) as warm:

        def finds(cwd):
            return warm.run(SEARCH_MEMORY, halves, cwd=cwd, capture_output=True).stdout

        assert [finds(marked) for _ in range(4)] == [b"True\n"] * 4
        assert [finds(ws) for _ in range(4)] == [b"False\n"] * 4


def test_a_killed_nursery_is_replaced(ws):
    with jail.Interpreter(policy=PLAIN) as warm:
        assert warm.run("pass").returncode == 0
        launcher = warm._context.pool.start().pid
        eventually(lambda: len(helpers(launcher, "pyjail-spare")) == 2)
        for nursery in helpers(launcher, "pyjail-nursery"):
            nursery.kill()
        assert [warm.run("exit(3)").returncode for _ in range(5)] == [3] * 5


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


def test_ctrl_c_during_a_guess_unmasks_nothing(tmp_path, monkeypatch):
    def interrupted(*args, **named):
        send(*args, **named)
        raise KeyboardInterrupt

    send = wire.order
    for name in "abc":
        (tmp_path / name).mkdir()
    (tmp_path / "c" / ".env").write_text("secret")
    for name in "ab":
        jailed("true", cwd=tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(wire, "order", interrupted)
        jailed("true", cwd=tmp_path / "c")
    for _ in range(3):
        done = jailed("cat .env; sleep 0.05", cwd=f"{tmp_path}/c/")
        assert (done.stdout, done.receipt.reason) == ("", "exited")


@pytest.mark.parametrize("surprise", ["", ".env", "symlink", "file"])
def test_a_guess_at_the_next_workspace_changes_nothing(tmp_path, surprise):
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


def test_a_sibling_workspace_is_mounted_before_its_plan_is_made(tmp_path, monkeypatch):
    order, send = [], wire.order
    for name in "abc":
        (tmp_path / name).mkdir()
    for name in "ab":
        jailed("true", cwd=tmp_path / name)
    monkeypatch.setattr(wire, "order", lambda *a, **k: (order.append(a[1]), send(*a, **k)))
    monkeypatch.setattr(
        "jail.lifecycle.run_context.make_plan", lambda *a: order.append("plan") or make_plan(*a)
    )
    assert jailed("pwd", cwd=tmp_path / "c").stdout == f"{tmp_path}/c\n"
    assert order[:3] == ["mount", "plan", "offer"]
