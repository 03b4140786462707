"""No descriptor or namespace to be had, and no folder to work in."""

import json

import pytest

import jail
from tests.faults.support import is_clear_error
from tests.support import bare, jailed, pyjail, python

# Tries one call with no free descriptor, then with one, and so on until it has worked.
STARVED = """
import gc, json, os, resource, subprocess, sys, warnings
import jail
from jail.runners.namespace import pool

def run():
    done = jail.run("cat > made", shell=True, input=b"ok", capture_output=True, policy=policy)
    return done.changes.read_file("made")

def popen():
    with jail.Popen(["cat"], stdin=jail.PIPE, stdout=jail.PIPE) as process:
        return process.communicate(b"ok")[0]

def interpreter():
    with jail.Interpreter() as warm:
        return warm.run("print(end='ok')", capture_output=True).stdout

def sandbox():
    with jail.Sandbox() as box:
        box.write_file("made", "ok")
        return box.read_file("made")

def at_rest():
    gc.collect()
    pool.shut_down()
    return len(os.listdir("/proc/self/fd"))

warnings.simplefilter("ignore")
call, policy, failures = globals()[sys.argv[1]], jail.Policy(runner="jail"), []
assert call() == b"ok"
before = at_rest()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
for free in range(100):
    taken = []
    try:
        while True:
            taken.append(os.open("/dev/null", os.O_RDONLY))
    except OSError:
        for _ in range(free):
            os.close(taken.pop())
    try:
        assert call() == b"ok"
        break
    except (subprocess.SubprocessError, OSError) as error:
        failures.append(f"{free}: {type(error).__name__}: {error}")
    finally:
        for fd in taken:
            os.close(fd)
        if at_rest() != before:
            failures.append(f"{free}: leaked {at_rest() - before}")
            before = at_rest()
assert call() == b"ok"
print(json.dumps(failures))
"""


@pytest.mark.parametrize("call", ["run", "popen", "interpreter", "sandbox"])
def test_each_shortage_of_descriptors_is_named_and_leaks_none(ws, state, call):
    done = bare(python(STARVED, call))
    assert (done.returncode, done.stderr) == (0, "")
    failures = json.loads(done.stdout)
    assert 0 < len(failures) < 100
    assert [failure for failure in failures if "Too many open files" not in failure] == []


@pytest.mark.parametrize("kind", ["user", "mnt", "pid", "net"])
def test_a_namespace_limit_is_named_and_nothing_runs(own_host, ws, kind):
    refused, after = own_host(
        f"""
        limit=/proc/sys/user/max_{kind}_namespaces  # this user namespace's own
        echo 0 > $limit
        attempt pyjail exec --write . -- touch marker
        echo 1000 > $limit
        attempt pyjail exec -- echo ran
        """
    )
    assert is_clear_error(refused, f"max_{kind}_namespaces"), refused
    assert after == (0, "ran\n") and not (ws / "marker").exists()


CROWDED = """
import contextlib, time, jail
def start():
    return jail.Popen(["cat"], stdin=jail.PIPE, stdout=jail.PIPE)
crowd = []
try:
    while len(crowd) < 20:
        crowd.append(start())
except jail.UnavailableError as error:
    print(error)
assert crowd and all(process.communicate(b"ok")[0] == b"ok" for process in crowd)
for _ in range(400):  # the kernel frees a namespace a little after its last process
    with contextlib.suppress(jail.UnavailableError):
        print(start().communicate(b"again")[0].decode())
        break
    time.sleep(0.05)
"""


def test_reaching_a_namespace_limit_spares_the_running_jails(own_host, ws):
    (ws / "crowded.py").write_text(CROWDED)
    ((status, said),) = own_host(
        f"""
        echo 4 > /proc/sys/user/max_net_namespaces
        attempt {python("")[0]} crowded.py
        """
    )
    assert status == 0 and "max_net_namespaces" in said and said.endswith("\nagain\n"), said


def test_a_deleted_working_folder_is_named_and_another_still_serves(ws, outside):
    assert jailed("true").returncode == 0
    ws.rmdir()
    for start in (lambda: jailed("true"), jail.Interpreter, jail.Sandbox):
        with pytest.raises(jail.JailError, match="current folder has been deleted"):
            start()
    assert jailed("pwd", cwd=outside).stdout == f"{outside}\n"
    for args in (["exec", "--", "true"], ["batch", "-"]):
        done = pyjail(*args)
        assert is_clear_error((done.returncode, done.stderr), "has been deleted"), done.stderr


def test_a_workspace_deleted_under_a_run_costs_none_of_its_changes(ws):
    script = "echo new > made; echo ready; read _"
    pipes = {"stdin": jail.PIPE, "stdout": jail.PIPE}
    with jail.Popen(script, shell=True, policy=jail.Policy(), **pipes) as process:
        process.stdout.readline()
        ws.rmdir()
        process.communicate(b"\n")
    assert process.changes.read_file("made") == b"new\n"
    with pytest.raises(jail.JailError, match=str(ws)):
        process.changes.apply()
    ws.mkdir()
    process.changes.apply()
    assert (ws / "made").read_text() == "new\n"
