"""Callers that have threads, fork, are interrupted, exit, or have an unusual process state."""

import gc
import json
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import jail
from jail.runners.namespace import pool
from tests.support import (
    IS_ROOT,
    PATIENCE,
    bare,
    eventually,
    pyjail,
    python,
    sleepers,
    unique_seconds,
)

pytestmark = pytest.mark.core

PRELUDE = """
import os, signal, sys, threading, time, warnings
import jail
warnings.filterwarnings("ignore", ".*multi-threaded")

def works():
    assert jail.check_output("cat", input=b"run") == b"run"
    process = jail.Popen("cat; exit 3", shell=True, stdin=jail.PIPE, stdout=jail.PIPE)
    assert (process.communicate(b"popen")[0], process.returncode) == (b"popen", 3)

def in_a_child(job):
    if (pid := os.fork()) == 0:
        try:
            job()
            os._exit(0)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
    return pid

if True:
"""


def caller(code, *args):
    """Run it in a Python of its own, which must end well and complain of nothing."""
    done = bare(python(PRELUDE + code, *args), timeout=PATIENCE * 3)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_many_threads():
    def echo(number):
        if number % 2:
            return jail.check_output("cat", input=str(number), text=True)
        process = jail.Popen("cat", stdin=jail.PIPE, stdout=jail.PIPE, text=True)
        return process.communicate(str(number))[0]

    with ThreadPoolExecutor(12) as threads:
        assert list(map(int, threads.map(echo, range(96)))) == list(range(96))


def test_many_threads_wait_for_one_process():
    process = jail.Popen(["sleep", "99"])
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(process.wait) for _ in range(4)]
        process.terminate()
    assert [wait.result() for wait in waits] == [-15] * 4


def test_a_jail_outlives_the_thread_that_started_it_and_the_launcher():
    caller("""
        started = []
        start = lambda: started.append(jail.Popen("cat", stdin=jail.PIPE, stdout=jail.PIPE))
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        works()
        assert started[0].communicate(b"alive")[0] == b"alive"
    """)


def test_a_forked_child_leaves_a_live_popen_alone():
    caller("""
        process = jail.Popen(["head", "-c5"], stdin=jail.PIPE, stdout=jail.PIPE)
        if os.fork() == 0:
            works()
            process.kill()
            process.wait()
            sys.exit()  # with its exit handlers
        assert os.wait()[1] == 0
        assert (process.communicate(b"alive")[0], process.returncode) == (b"alive", 0)
    """)


def test_forks_while_other_threads_run_jails():
    caller("""
        works()
        stop, (read, write) = threading.Event(), os.pipe()
        def busy():
            while not stop.is_set():
                assert jail.check_output("echo") == b"\\n"
                assert jail.Popen("echo", stdout=jail.PIPE).communicate()[0] == b"\\n"
        threads = [threading.Thread(target=busy) for _ in range(3)]
        for thread in threads:
            thread.start()
        # The children stay, so that whatever they kept open would hang the threads.
        children = []
        for _ in range(6):
            time.sleep(0.013)
            children.append(in_a_child(lambda: (works(), os.close(write), os.read(read, 1))))
        stop.set()
        for thread in threads:
            thread.join()
        os.close(write)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 6
    """)


@pytest.mark.parametrize("module", ["jail/api/calls.py", "jail/risk/shell/__init__.py"])
def test_a_fork_while_another_thread_is_in_one_of_our_imports(module):
    code = """
        def linger(event, details):
            if event == "exec" and sys.argv[1] in getattr(details[0], "co_filename", ""):
                inside.set()
                time.sleep(0.2)
        inside = threading.Event()
        sys.addaudithook(linger)
        (thread := threading.Thread(target=works)).start()
        inside.wait()
        assert os.waitpid(in_a_child(lambda: (signal.alarm(20), works())), 0)[1] == 0
        thread.join()
    """
    caller(code, module)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessing_workers(ws, method):
    (ws / "main.py").write_text(f"""if __name__ == "__main__":
        import jail, multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        jail.run("true")
        with ProcessPoolExecutor(2, multiprocessing.get_context({method!r})) as pool:
            options = dict(shell=True, check=True, policy=jail.Policy())
            good = pool.submit(jail.run, "echo 1 > new", **options)
            bad = pool.submit(jail.run, "exit 3", **options)
        print(good.result().changes.read_file("new"), bad.exception().receipt.returncode)
    """)
    done = bare([sys.executable, "main.py"])
    assert (done.stdout, done.stderr) == ("b'1\\n' 3\n", "")


if IS_ROOT:

    def test_a_caller_that_drops_root_loses_roots_reach(tmp_path):
        # The system's Python, since this one may lie where the new user cannot run it.
        code = """
        import shutil, tempfile
        works()
        import jail.host.package_copies, jail.host.package_files, jail.seccomp.compiler
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o777)
            os.mkdir(folder + "/ws", 0o755)
            os.chdir(folder + "/ws")
            os.close(os.open("roots", os.O_CREAT, 0o600))
            assert jail.call(["cat", "roots"]) == 0
            def dropped():
                assert jail.call(["cat", "roots"]) == 0
                os.setgroups([]), os.setgid(54321), os.setuid(54321)
                os.environ |= {"HOME": folder, "PYJAIL_HOME": folder + "/state", "PATH": "/usr/bin"}
                sys.executable = "/usr/bin/python3"
                works()
                assert jail.call(["cat", "roots"], stderr=jail.DEVNULL) == 1
            assert os.waitpid(in_a_child(dropped), 0)[1] == 0
        """
        caller(code)


def test_interrupts_at_random_moments():
    seconds = unique_seconds()
    code = """
        import random, psutil
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        works()
        moments, command, kept = random.Random(7), ["sleep", sys.argv[1]], []
        began = time.monotonic()
        jail.run("true")
        span = (time.monotonic() - began) * 2
        for turn in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.00001, span))
                jail.run(command, capture_output=True)
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)  # as a prompt keeps it, with all that its frames hold
            if turn % 10 == 0:
                works()
        assert len(kept) == 60
        print(sum(p.info["cmdline"] == command for p in psutil.process_iter(["cmdline"])))
    """
    assert caller(code, seconds) == "0\n"


def test_a_run_is_not_live_after_an_interrupt_at_its_very_end(state, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jail.audit.writer.finish", interrupt)
        jail.run(["true"])
    assert json.loads(pyjail("ps", "--json").stdout) == []
    assert "interrupted" in pyjail("log").stdout


def test_an_interrupted_wait_can_be_taken_up_again():
    caller("""
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        moments, process = random.Random(7), jail.Popen(["sleep", "99"])
        def wait_for_the_alarm():  # in 3.13.0, a `try` does not cover the end of a loop inside it
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.00001, 0.0002))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                try:
                    process.wait(0.00001)
                except jail.TimeoutExpired:
                    process.poll()
            time.sleep(0.1)  # it is due
        for _ in range(1000):
            try:
                wait_for_the_alarm()
            except KeyboardInterrupt:
                pass
        process.terminate()
        assert process.wait() == -15
    """)


def test_exit_ends_a_live_popen_and_handlers_can_still_run_jails():
    seconds = unique_seconds()
    code = """
        import atexit
        def last():
            works()
            print(process.wait(), process.receipt.reason)
            print(warm.run("print(1)", capture_output=True).stdout)
        atexit.register(last)  # before pyjail's own handlers, so it runs after them
        process = jail.Popen(["sleep", sys.argv[1]])
        warm = jail.Interpreter()
        atexit.register(works)
        threading.Thread(target=lambda: (threading.main_thread().join(), works())).start()
    """
    assert caller(code, seconds) == "-9 interrupted\nb'1\\n'\n"
    assert not sleepers(seconds)


def test_the_first_use_may_be_in_an_exit_handler():
    caller("""
        import atexit
        atexit.register(works)
    """)


def test_a_popen_that_nobody_waits_for_is_finished(ws):
    before = set(threading.enumerate())
    jail.Popen("sleep 0.1; echo 1 > new", shell=True, policy=jail.Policy(changes="apply"))
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert (ws / "new").read_text() == "1\n"


def test_no_descriptor_of_the_callers_reaches_the_launcher():
    caller("""
        def inheritable_pipe():
            ends = os.pipe()
            os.set_inheritable(ends[1], True)
            return ends
        early = inheritable_pipe()
        works()
        late = inheritable_pipe()
        process = jail.Popen(["sleep", "99"], close_fds=False)
        for read, write in (early, late):
            os.close(write)
            assert os.read(read, 1) == b""  # so nobody else holds it
    """)


def test_no_descriptor_leaks():
    def everything():
        jail.run("cat", input=b"x", capture_output=True)
        jail.Popen("cat", stdin=jail.PIPE, stdout=jail.PIPE, stderr=jail.PIPE).communicate()
        for start in (jail.run, jail.Popen):
            with pytest.raises(FileNotFoundError):
                start("no-such-program", stdin=jail.PIPE, stdout=jail.PIPE)
        with pytest.raises(jail.TimeoutExpired):
            jail.run(["sleep", "99"], timeout=0.001, capture_output=True)
        jail.run("true")
        pool.shared._drop_spares()  # how many they hold depends on how far they have got
        return psutil.Process().num_fds()

    gc.disable()  # they must be closed, not collected
    try:
        assert [everything() for _ in range(3)][-1] >= [everything() for _ in range(4)][-1]
    finally:
        gc.enable()


STATES = {
    "closed streams": "os.dup2(2, 99); sys.stderr = open(99, 'w'); os.closerange(0, 3)",
    "SIGCHLD ignored": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "SIGPIPE fatal": "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
    "signals blocked": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "socket timeout": "import socket; socket.setdefaulttimeout(0)",
    "high descriptors": "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (2000, 2000));"
    " held = [os.dup(2) for _ in range(1100)]",
}


@pytest.mark.parametrize("state", STATES)
def test_unusual_process_states(state):
    caller(f"""
        {STATES[state]}
        works()
        assert jail.call("echo $(cat) > /dev/null", shell=True, timeout=9, stdin=jail.DEVNULL) == 0
        if {state == "closed streams"}:
            assert jail.call("cat; echo out; echo err >&2", shell=True, timeout=9) == 0
        assert jail.call("kill $$", shell=True) == -15
        read, write = os.pipe()
        jail.run(["bash", "-c", f"echo hi >&{{write}}"], pass_fds=[write])
        assert os.read(read, 9) == b"hi\\n"
        with jail.Interpreter() as warm:
            assert warm.run("print(input())", input=b"1", capture_output=True).stdout == b"1\\n"
    """)
