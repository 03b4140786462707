"""On a terminal, a jailed program behaves as an unjailed one."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import time
from itertools import takewhile

import psutil
import pytest

from tests.support import PATIENCE, PYJAIL, eventually, sleepers, unique_seconds

J = " ".join(PYJAIL) + " exec --"


class Shell:
    """An interactive bash on a terminal of the test's own."""

    def __init__(self):
        self.master, self.slave = os.openpty()
        self.resize(24, 80)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "env", "--default-signal", "bash", "--norc", "--noediting", "-i"],
            env=os.environ | {"PS1": "host> ", "TERM": "dumb", "HISTFILE": ""},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )
        self.seen = b""
        self.expect("host> ")

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], PATIENCE)[0], f"no {text!r} in {self.seen}"
            self.seen += os.read(self.master, 4096)
        before, _, self.seen = self.seen.partition(text.encode())
        return before.decode()

    def status(self):
        self.expect("host> ")
        self.type("echo status=$?.\n")
        self.expect("echo status=$?.")
        self.expect("status=")
        status = int(self.expect("."))
        self.expect("host> ")
        return status

    def modes(self):
        return termios.tcgetattr(self.slave)


@pytest.fixture
def shell(ws):
    shell = Shell()
    before = shell.modes()
    try:
        yield shell
        assert shell.modes() == before
    finally:
        os.close(shell.master)
        os.close(shell.slave)
        shell.process.kill()
        shell.process.wait()


def test_it_has_a_terminal_of_its_own(shell):
    shell.type(f"{J} sh -c 'tty; stty size; echo to-$((1+1)) > /dev/tty; ls /dev/pts | wc -l'\n")
    shell.expect("/dev/pts/0\r\n24 80\r\nto-2\r\n2\r\n")
    assert shell.status() == 0


@pytest.mark.parametrize("redirection", ["", "| cat", "</dev/null"])
def test_ctrl_c(shell, redirection):
    seconds = unique_seconds()
    shell.type(f"set -o pipefail; {J} sh -c 'sleep {seconds}; echo no' {redirection}\n")
    eventually(lambda: sleepers(seconds))
    shell.type("\x03")
    assert shell.status() == 130


@pytest.mark.parametrize("redirection", ["", "| cat"])
def test_ctrl_z_then_fg(shell, redirection):
    shell.type(f"{J} sh -c 'echo up-$((1+1)); read word; echo got-$word' {redirection}\n")
    shell.expect("up-2\r\n")
    eventually(lambda: not shell.modes()[3] & termios.ICANON)
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.expect("host> ")
    shell.type("fg\n")
    eventually(lambda: not shell.modes()[3] & termios.ICANON)
    shell.type("it\n")
    shell.expect("got-it\r\n")
    assert shell.status() == 0


def type_as_it_gets_the_terminal(shell, key):
    """The program's first read stops it. Init is then held up, as on a busy machine."""
    seconds = unique_seconds()
    shell.type(f"set -o pipefail; {J} sh -c 'sleep {seconds}; read word' | cat\n")
    (sleeper,) = eventually(lambda: sleepers(seconds))
    program, init, *_, caller = takewhile(lambda p: p.pid != shell.process.pid, sleeper.parents())
    caller.suspend()
    try:
        eventually(lambda: caller.status() == psutil.STATUS_STOPPED)
        sleeper.kill()
        eventually(lambda: program.status() == psutil.STATUS_STOPPED)
        time.sleep(0.1)  # the stop may be seen an instant before init is woken to report it
        eventually(lambda: init.status() == psutil.STATUS_SLEEPING)
        init.suspend()
        caller.resume()
        eventually(lambda: not shell.modes()[3] & termios.ICANON)
        shell.type(key)
        time.sleep(0.1)  # in which a caller that does not wait would pass it on
    finally:
        init.resume()
        caller.resume()


def test_an_early_ctrl_c_is_not_lost(shell):
    type_as_it_gets_the_terminal(shell, "\x03")
    assert shell.status() == 130


def test_an_early_ctrl_z_is_not_lost(shell):
    type_as_it_gets_the_terminal(shell, "\x1a")
    shell.expect("Stopped")
    shell.expect("host> ")
    shell.type("fg\n")
    eventually(lambda: not shell.modes()[3] & termios.ICANON)
    shell.type("it\n")
    assert shell.status() == 0


def test_a_program_that_stops_itself_does_not_stop_the_caller(shell):
    shell.type(f"{J[:-2]} --timeout 1 -- sh -c 'kill -STOP $$'\n")
    assert shell.status() == 124


def test_resize(shell):
    script = 'trap "stty size; exit" WINCH; echo up-$((1+1)); sleep 60 & wait'
    shell.type(f"{J} sh -c '{script}'\n")
    shell.expect("up-2\r\n")
    shell.resize(31, 113)
    shell.expect("31 113\r\n")
    shell.expect("host> ")


def test_bash_with_job_control(shell):
    shell.type(f"{J} env PS1='in$((1+1))> ' bash --norc\n")
    shell.expect("in2> ")
    seconds = unique_seconds()
    shell.type(f"sleep {seconds}\n")
    eventually(lambda: sleepers(seconds))
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.expect("in2> ")
    shell.type("disown; exit 7\n")
    assert shell.status() == 7


def test_python_prompt(shell):
    shell.type(f"{J} {sys.executable} -q\n")
    shell.expect(">>> ")
    shell.type("import time; print(6 * 7); any(map(time.sleep, [0.05] * 999))\n")
    shell.expect("42\r\n")
    shell.type("\x03")
    shell.expect("KeyboardInterrupt")
    shell.expect(">>> ")
    shell.type("6 * 8\n")
    shell.expect("48\r\n>>> ")
    shell.type("\x04")
    assert shell.status() == 0


def test_the_terminal_is_restored_after_a_program_that_was_killed_in_raw_mode(shell):
    shell.type(f"{J} sh -c 'stty raw -echo; kill -9 $$'\n")
    assert shell.status() == 137


def test_a_captured_run_leaves_the_terminal_and_its_keys_alone(shell, ws):
    (ws / "caller.py").write_text(
        "import jail, os\n"
        "before = os.tcgetpgrp(0)\n"
        "with jail.Popen(['sleep', '60']) as server:\n"
        "    jail.run(['sleep', '0.3'], capture_output=True)\n"
        "    print('same', os.tcgetpgrp(0) == before, input())\n"
        "    server.kill()\n"
        "print(jail.run(['head', '-n1'], capture_output=True).stdout)"
    )
    shell.type(f"{sys.executable} caller.py\nfor-the-caller\n")
    shell.expect("same True for-the-caller\r\n")
    shell.type("for-the-jail\n")
    shell.expect("b'for-the-jail\\n'")
    assert shell.status() == 0


def test_ctrl_c_interrupts_a_python_caller_too(shell, ws):
    seconds = unique_seconds()
    (ws / "caller.py").write_text(f"import jail; jail.run(['sleep', '{seconds}']); input()")
    shell.type(f"{sys.executable} caller.py\n")
    eventually(lambda: sleepers(seconds))
    shell.type("\x03")
    shell.expect("KeyboardInterrupt")
    assert shell.status() == 130


def test_keys_cannot_be_pushed_into_the_terminal(shell, ws):
    (ws / "push.py").write_text("import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b'#')")
    shell.type(f"{J[:-2]} --runner jail -- {sys.executable} push.py\n")
    shell.expect("Operation not permitted")
    assert shell.status() == 1
