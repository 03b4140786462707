"""Small habits of ordinary programs that a jail must not break."""

import shlex

import pytest

from tests.support import PYJAIL, bare, jailed, python

PING = """
import socket
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as s:
    s.settimeout(20)
    s.sendto(bytes([8, 0, 0, 0, 0, 0, 0, 1]) + b"hello", ("127.0.0.1", 0))
    print(s.recv(64)[8:].decode())
"""


def test_the_jails_loopback_answers_ping():
    assert jailed(python(PING)).stdout == "hello\n"


def test_psutil_finds_no_battery():
    assert jailed(python("import psutil; print(psutil.sensors_battery())")).stdout == "None\n"


def test_dev_shm_is_mounted_once():
    assert jailed("grep -c ' /dev/shm ' /proc/self/mountinfo").stdout == "1\n"


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("cat <(echo a) <(echo b)", "a\nb\n"),
        ("dd status=none if=<(echo a) of=>(tr a b)", "b\n"),
        ("sh -c 'ls /dev/fd/7 || echo closed' 7< <(echo unnamed)", "closed\n"),
    ],
)
def test_process_substitution(tmp_path, command, printed):
    line = f"{shlex.join(PYJAIL)} exec -- {command}"
    assert bare(["bash", "-c", line], cwd=tmp_path, input="").stdout == printed


@pytest.mark.parametrize("options", [{}, {"rlimits": {"nofile": 20}}])
def test_cp_keeps_a_folders_set_gid_bit_but_no_file_gets_one(tmp_path, options):
    tmp_path.chmod(0o2775)
    bare("mkdir -p a/b; touch a/b/file", cwd=tmp_path, check=True)
    keys = {"workspace_mode": "direct"} | options  # with a tight rlimit, init keeps its rights
    done = jailed("cp -a a copy", keys=keys, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "copy/b").stat().st_mode == (tmp_path / "a/b").stat().st_mode
    assert jailed("chmod g+s a/b/file", keys=keys, cwd=tmp_path).returncode == 1
    assert not (tmp_path / "a/b/file").stat().st_mode & 0o2000


def test_a_read_only_set_gid_folder_keeps_its_mode(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    folder.chmod(0o2755)
    keys = {"workspace_mode": "direct", "read": [str(folder)], "rlimits": {"nofile": 20}}
    assert jailed("chmod 2777 shared", keys=keys, cwd=tmp_path).returncode == 1
    assert folder.stat().st_mode & 0o7777 == 0o2755
