"""One suite, run against `subprocess` and against `jail`."""

import fcntl
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import eventually

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::ResourceWarning")]

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
BOTH = "echo out; echo err >&2; exit 3"


def test_every_public_name_is_there(sp):
    assert all(hasattr(sp, name) for name in subprocess.__all__)
    assert (sp.PIPE, sp.STDOUT, sp.DEVNULL) == (-1, -2, -3)


def test_run(sp):
    done = sp.run(["sh", "-c", BOTH], capture_output=True)
    assert isinstance(done, subprocess.CompletedProcess)
    assert done.args == ["sh", "-c", BOTH]
    assert (done.returncode, done.stdout, done.stderr) == (3, b"out\n", b"err\n")
    with pytest.raises(subprocess.CalledProcessError):
        done.check_returncode()


def test_empty_input_is_no_input_in_any_mode(sp):
    assert sp.check_output(["wc", "-c"], input="") == b"0\n"
    assert sp.check_output(["wc", "-c"], input="", encoding="utf-8-sig") == "0\n"
    assert sp.Popen(["wc", "-c"], **PIPES, encoding="utf-8-sig").communicate() == ("0\n", "")


def test_the_relatives_of_run(sp):
    assert sp.call("exit 4", shell=True) == 4
    assert sp.call(["echo"], stdout=sp.PIPE) == 0
    assert sp.check_call("true") == 0
    assert sp.check_output(["cat"], input=None, text=True) == ""
    assert sp.getstatusoutput(BOTH) == (3, "out\nerr")
    assert sp.getoutput(r"printf '\351'", encoding="latin-1") == "é"
    with pytest.raises(sp.CalledProcessError) as caught:
        sp.check_output(BOTH, shell=True, stderr=sp.PIPE, text=True)
    error = caught.value
    assert (error.cmd, error.returncode, error.output, error.stderr) == (BOTH, 3, "out\n", "err\n")


def test_inherited_streams(sp, capfd):
    sp.run(BOTH, shell=True)
    assert capfd.readouterr() == ("out\n", "err\n")
    sp.run(BOTH, shell=True, stderr=sp.STDOUT)
    assert capfd.readouterr() == ("out\nerr\n", "")
    sp.run(BOTH, shell=True, stdout=sp.DEVNULL, stderr=sp.STDOUT)
    assert capfd.readouterr() == ("", "")


def test_files_as_streams(sp, outside):
    (outside / "in").write_text("skipped\nread\n")
    with open(outside / "in", "rb", 0) as source, open(outside / "out", "wb", 0) as sink:
        source.seek(8)
        sink.write(b"first\n")
        process = sp.Popen("cat; echo err >&2", shell=True, stdin=source, stdout=sink, stderr=sink)
    assert process.wait() == 0
    assert (outside / "out").read_text() == "first\nread\nerr\n"


@pytest.mark.parametrize(
    ("mode", "given", "expected"),
    [
        ({}, b"a\r\n\xff", b"a\r\n\xff"),
        ({}, memoryview(b"abcd").cast("I"), b"abcd"),
        ({"text": True}, "a\r\nb\rc", "a\nb\nc"),
        ({"universal_newlines": True}, "a", "a"),
        ({"encoding": "utf-16"}, "é\n", "é\n"),
        ({"encoding": "ascii", "errors": "replace"}, "é", "?"),
        ({"errors": "surrogateescape"}, "\udcff", "\udcff"),
    ],
)
def test_text_modes(sp, mode, given, expected):
    assert sp.check_output("cat", input=given, **mode) == expected
    assert sp.Popen("cat", **PIPES, **mode).communicate(given) == (expected, expected[:0])


def test_undecodable_output(sp):
    with pytest.raises(UnicodeDecodeError):
        sp.check_output(["printf", r"\377"], encoding="utf-8")
    with pytest.raises(UnicodeDecodeError):
        sp.Popen(["printf", r"\377"], **PIPES, encoding="utf-8").communicate()


def test_much_data_both_ways(sp):
    data = os.urandom(1 << 20)
    command = ["tee", "/dev/stderr"]
    assert sp.Popen(command, **PIPES).communicate(data) == (data, data)
    assert sp.run(command, input=data, capture_output=True).stderr == data
    assert sp.Popen("true", **PIPES).communicate(data) == (b"", b"")


def test_arguments(sp):
    words = ["", "a b", "'\"\n!", b"\xff", Path("p")]
    expected = b"".join(os.fsencode(word) + b"\0" for word in words)
    assert sp.check_output(("printf", r"%s\0", *words)) == expected
    assert sp.call(Path("/bin/true")) == sp.call(b"true") == 0
    assert sp.check_output(["echo $0 $1", "a", "b"], shell=True) == b"a b\n"
    assert sp.check_output(["name", "-c", "echo $0"], executable="sh") == b"name\n"
    assert sp.check_output("echo $0", shell=True, executable="/bin/bash") == b"/bin/bash\n"
    assert sp.Popen("echo", -1, None, None, sp.PIPE).communicate() == (b"\n", None)


def test_cwd_env_and_umask(sp, ws):
    (ws / "sub").mkdir()
    (ws / "sub/tool").write_text('#!/bin/sh\necho "$(/bin/pwd) $A $(umask)"')
    (ws / "sub/tool").chmod(0o755)
    expected = f"{ws}/sub b 0027\n".encode()
    assert sp.check_output("./tool", cwd="sub", env={"A": "b"}, umask=0o27) == expected
    env = {b"A": b"b", b"PATH": bytes(ws / "sub")}
    assert sp.check_output("tool", cwd=ws / "sub", env=env, umask=0o27) == expected


def test_pass_fds(sp):
    near, far = socket.socketpair()
    with near, far, open("/dev/null") as other:
        os.set_inheritable(other.fileno(), True)
        line = f"echo hello >&{far.fileno()}; test -e /dev/fd/{other.fileno()}"
        assert sp.call(["bash", "-c", line], pass_fds=[far.fileno()]) == 1
        assert near.recv(99) == b"hello\n"


@pytest.mark.parametrize(
    ("options", "leads"),
    [({}, "0 0"), ({"process_group": 0}, "1 0"), ({"start_new_session": True}, "1 1")],
)
def test_sessions_and_groups(sp, options, leads):
    line = "set -- $(cat /proc/$$/stat); echo $(($1 == $5)) $(($1 == $6))"
    assert sp.check_output(line, shell=True, text=True, **options).strip() == leads


@pytest.mark.parametrize(
    ("args", "options", "error", "filename"),
    [
        ("no-such-program", {}, FileNotFoundError, "no-such-program"),
        ("true", {"executable": "/no/such"}, FileNotFoundError, "/no/such"),
        ("true", {"cwd": "/no/such"}, FileNotFoundError, "/no/such"),
        ("true", {"cwd": "/etc/passwd"}, NotADirectoryError, "/etc/passwd"),
        ("/etc/passwd", {}, PermissionError, "/etc/passwd"),
        ("true", {"stdout": 999}, OSError, None),
        ([], {}, IndexError, None),
        (["a\0"], {}, ValueError, None),
        (["true", 1], {}, TypeError, None),
        ("true", {"env": {"A=": "b"}}, ValueError, None),
        ("true", {"env": {"A": 1}}, TypeError, None),
        ("true", {"bufsize": "big"}, TypeError, None),
        ("true", {"colour": "red"}, TypeError, None),
        ("true", {"encoding": "none", "stdout": -1}, LookupError, None),
        ("true", {"creationflags": 1}, ValueError, None),
        ("true", {"text": True, "universal_newlines": False}, subprocess.SubprocessError, None),
    ],
)
def test_failures_to_start(sp, args, options, error, filename):
    for start in (sp.run, sp.Popen):
        with pytest.raises(error) as caught:
            start(args, **options)
        assert getattr(caught.value, "filename", None) == filename


def test_conflicting_options(sp):
    for options in ({"input": b"", "stdin": sp.PIPE}, {"capture_output": True, "stderr": sp.PIPE}):
        with pytest.raises(ValueError, match="may not"):
            sp.run("true", **options)
    with pytest.raises(ValueError, match="not allowed"):
        sp.check_output("true", stdout=sp.PIPE)


def test_timeout_of_run(sp):
    with pytest.raises(sp.TimeoutExpired) as caught:
        sp.run(["sleep", "99"], timeout=0.05, capture_output=True)
    assert (caught.value.timeout, caught.value.stdout) == (pytest.approx(0.05, abs=0.05), None)


def test_a_conversation(sp):
    with sp.Popen("cat", **PIPES, text=True, bufsize=1) as process:
        assert isinstance(process, subprocess.Popen)
        for line in ("one\n", "two\n"):
            process.stdin.write(line)
            assert process.stdout.readline() == line
        assert process.poll() is process.returncode is None
    assert process.returncode == 0 and process.stdout.closed
    assert repr(process) == "<Popen: returncode: 0 args: 'cat'>"


@pytest.mark.parametrize("text", [False, True])
def test_communicate_after_readline(sp, text):
    process = sp.Popen(["printf", r"1\n2\n3"], stdout=sp.PIPE, text=text)
    process.wait()
    process.stdout.readline()
    assert process.communicate() == ("2\n3" if text else b"2\n3", None)


def test_communicate_goes_on_after_a_timeout(sp):
    line = "trap 'echo two; exit' TERM; echo one; while :; do sleep 0.01; done"
    process = sp.Popen(line, shell=True, **PIPES, text=True)

    def so_far():
        with pytest.raises(sp.TimeoutExpired) as caught:
            process.communicate(timeout=0.02)
        return caught.value.output

    assert eventually(so_far) == b"one\n"
    with pytest.raises(ValueError, match="after starting"):
        process.communicate("late")
    process.terminate()
    assert process.communicate() == process.communicate() == ("one\ntwo\n", "")


def test_a_pipeline(sp):
    first = sp.Popen("yes", stdout=sp.PIPE)
    second = sp.Popen(["head", "-n2"], stdin=first.stdout, stdout=sp.PIPE)
    first.stdout.close()
    assert second.communicate()[0] == b"y\ny\n"
    assert first.wait() == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda process: process.terminate(), -15),
        (lambda process: process.kill(), -9),
        (lambda process: process.send_signal(signal.SIGUSR1), -10),
        (lambda process: os.kill(process.pid, signal.SIGALRM), -14),
    ],
)
def test_signals(sp, end, status):
    process = sp.Popen(["sleep", "99"])
    with pytest.raises(sp.TimeoutExpired):
        process.wait(0.01)
    end(process)
    assert eventually(process.poll) == process.wait() == status
    process.kill()
    assert process.returncode == status


def test_stop_and_continue(sp):
    with sp.Popen("cat", **PIPES) as process:
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: " T " in Path(f"/proc/{process.pid}/stat").read_text())
        assert process.poll() is None
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"x")[0] == b"x"


def test_pipesize(sp):
    with sp.Popen("cat", **PIPES, pipesize=8192) as process:
        assert fcntl.fcntl(process.stdout, fcntl.F_GETPIPE_SZ) == 8192
