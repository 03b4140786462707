"""A jail can draw on the user's terminal, and do nothing else with it."""

import os
import subprocess
import tty

import pytest

import jail
from tests.support import PYJAIL, python

CLIPBOARD = b"\x1b]52;c;Y2FuYXJ5\x07"
DRAWING = (
    b"\x1b[?1049h\x1b[2J\x1b[3;4H\x1b[1;38;2;1;2;3mcaf\xc3\xa9 \xc5\x9d\x1b[0m"
    b"\x1b(0q\x1b(B\x1b7\x1b8"
    b"\x1b]8;;https://example.com/\x1b\\link\x1b]8;;\x1b\\\x1b[?25l\x1b[?25h\x1b[?1049l"
)
BEYOND_THE_SCREEN = [
    CLIPBOARD,
    b"\x1b]52;c;?\x1b\\",
    b"\x9d52;c;Y2FuYXJ5\x9c",
    b"\xc2\x9d52;c;Y2FuYXJ5\xc2\x9c",
    b"\x1bPtmux;\x1b\x1b]52;c;Y2FuYXJ5\x07\x1b\\",
    b"\x1b]1337;File=name=eA==:eA==\x07",
    b"\x1b_Ga=q,t=f;eA==\x1b\\",
    b"\x1b]2;title\x07\x1b[21t",
    b"\x1bP$qm\x1b\\",
    b"\x1b[5i\x1b[6n\x05\x1bZ",
]
pytestmark = pytest.mark.usefixtures("ws")


def printing(data, fd=1):
    """A byte at a time, so that sequences are split across reads."""
    code = "import os, sys\nfor byte in bytes.fromhex(sys.argv[1]): os.write(%d, bytes([byte]))"
    return python(code % fd, data.hex())


def shown(start):
    """What a terminal is sent by `start(terminal)`."""
    master, slave = os.openpty()
    tty.setraw(slave)
    with open(master, "rb", 0) as screen, open(slave, "wb", 0) as terminal:
        start(slave)
        terminal.write(b"THE END")
        seen = b""
        while not seen.endswith(b"THE END"):
            seen += screen.read(4096)
    return seen.removesuffix(b"THE END")


def through(data, **keys):
    policy = jail.Policy(runner="jail", **keys)
    return shown(lambda fd: jail.run(printing(data), stdin=jail.DEVNULL, stdout=fd, policy=policy))


@pytest.mark.parametrize("audit", ["off", "full"])
def test_sequences_that_act_beyond_the_screen_are_dropped(audit):
    data = b"|".join(BEYOND_THE_SCREEN)
    assert shown(lambda fd: subprocess.run(printing(data), stdout=fd)) == data
    assert through(data, audit=audit) == b"|" * (len(BEYOND_THE_SCREEN) - 1)


def test_drawing_passes_unchanged():
    assert through(DRAWING) == DRAWING


def test_nothing_is_left_open_at_the_end():
    left = b"\x1b[?1003h\x1b[8m"
    assert through(left + b"a\x1b]52;c;") == left + b"a\x1b[?1003l\x1b[0m"


def test_a_second_terminal_is_filtered_too():
    def start(first):
        def run(second):
            jail.run(printing(CLIPBOARD + b"a", 2), stdin=jail.DEVNULL, stdout=first, stderr=second)

        assert shown(run) == b"a"

    assert shown(start) == b""


def test_a_terminal_in_pass_fds_is_filtered_too():
    assert shown(lambda fd: jail.run(printing(CLIPBOARD + b"a", fd), pass_fds=[fd])) == b"a"


def test_a_sandbox_is_filtered_too():
    with jail.Sandbox() as box:
        assert shown(lambda fd: box.run(printing(CLIPBOARD + b"a"), stdout=fd)) == b"a"


def test_output_is_shown_though_the_input_has_the_terminal_read_only():
    def start(fd):
        with open(os.open(os.ttyname(fd), os.O_RDONLY | os.O_NOCTTY), "rb") as keys:
            jail.run(["printf", "a"], stdin=keys, stdout=fd)

    assert shown(start) == b"a"


def test_a_pipe_and_a_file_get_every_byte(outside):
    data = b"".join(BEYOND_THE_SCREEN)
    assert jail.check_output(printing(data)) == data
    with open(outside / "o", "wb") as file:
        jail.run(printing(data), stdout=file)
    assert (outside / "o").read_bytes() == data


def test_pyjail_resets_attributes_before_its_own_lines():
    command = [*PYJAIL, "exec", "--", "sh", "-c", r"printf '\033[8m'; touch new"]
    seen = shown(lambda fd: subprocess.run(command, stdin=jail.DEVNULL, stdout=fd, stderr=fd))
    assert b"\x1b[0mpyjail: " in seen
