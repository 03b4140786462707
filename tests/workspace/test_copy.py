import os
import random
import subprocess
import sys

import pytest

from jail import errors
from jail.workspace.copy import copy_tree
from jail.workspace.files import content
from jail.workspace.files.cursor import Cursor
from tests.workspace.trees import picture, sh


def copy(host, fd, masked=(), **named):
    return copy_tree(str(host), fd, masked=frozenset(masked), **{"owner": None} | named)


def test_a_copy_has_the_same_files_modes_and_times(host, tmpfs):
    sh(host, "touch -d 2001-01-01 numbers src; touch -hd 2002-01-01 link; chmod 555 docs")
    seen = []
    copy(host, fd := tmpfs(), progress=lambda *totals: seen.append(totals))
    assert picture(fd) == picture(host)
    for name in ("numbers", "src", "link"):
        assert os.lstat(name, dir_fd=fd).st_mtime_ns == os.lstat(host / name).st_mtime_ns
    assert seen[-1] == (5, 101)


def test_holes_and_hard_links_take_no_room(host, tmpfs):
    sh(host, "truncate -s 100G big; echo x >> big; yes | head -c 600000 > a; ln a b; ln a src/c")
    copy(host, fd := tmpfs("1m"))
    assert sh(fd, "tail -c 2 big; stat -c %h b") == "x\n3\n"


def test_masked_paths_are_empty_and_fifos_are_left_out(host, tmpfs):
    sh(host, "mkfifo pipe")
    copy(host, fd := tmpfs(), ["src/pkg", "numbers", "not/there"])
    assert sh(fd, "ls -A src/pkg; cat numbers src/main.py") == "main\n"
    assert not {"pipe", "not"} & set(os.listdir(fd))


def test_root_hands_the_copy_over_and_a_user_skips_the_unreadable(host, tmp_path):
    sh(host, "chmod 0 numbers docs")
    (into := tmp_path / "into").mkdir()
    owner = (4321, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    copy(host, fd := os.open(into, os.O_PATH), owner=owner)
    os.close(fd)
    assert {os.lstat(into / name).st_uid for name in (".", "link", "src", "run.sh")} == {owner[0]}
    assert (into / "numbers").exists() == (os.geteuid() == 0)


def test_too_large_a_workspace_names_the_ways_out(host, tmpfs):
    sh(host, "yes | head -c 2000000 > big")
    with pytest.raises(errors.PolicyError, match=r"^[^\n]*`disk`.*--workspace-mode overlay.*$"):
        copy(host, tmpfs("1m"))


def test_mounts_are_crossed_unless_they_are_the_kernels(host, tmp_path):
    code = (
        "import os, sys; from jail.workspace.copy import copy_tree;"
        "copy_tree(sys.argv[1], os.open(sys.argv[2], 0), masked=frozenset(), owner=None)"
    )
    script = 'mount -t tmpfs x $1/empty; echo in > $1/empty/f; mount --rbind /proc $1/docs; "$3" -c'
    (into := tmp_path / "into").mkdir()
    command = ["unshare", "-Urm", "sh", "-ec", script + ' "$4" $1 $2', "-"]
    subprocess.run([*command, host, into, sys.executable, code], check=True)
    assert (into / "empty/f").read_text() == "in\n"
    assert not (into / "docs").exists()


def test_pieces_do_not_depend_on_where_the_holes_are(tmpfs):
    folder, chance = tmpfs(), random.Random(1)
    for number in range(30):
        size = chance.choice([0, 1, 4096, 70_000, 3_000_001])
        sparse, dense = (
            os.open(f"{number}{n}", os.O_RDWR | os.O_CREAT, dir_fd=folder) for n in "sd"
        )
        for _ in range(chance.randrange(6)):
            data = chance.choice([b"\0", b"x", b"\0x"]) * chance.randrange(9000)
            os.pwrite(sparse, data, chance.randrange(size + 1))
        os.ftruncate(sparse, size)
        os.write(dense, whole := os.pread(sparse, size, 0))
        assert list(content.pieces(sparse, size)) == list(content.pieces(dense, size))
        assert content.join(size, content.pieces(sparse, size)) == whole
        os.close(sparse)
        os.close(dense)


def test_a_cursor_is_not_led_out_by_a_folder_that_moves(tmp_path):
    sh(tmp_path, "mkdir -p root/" + "d/" * 30)
    with Cursor(str(tmp_path / "root")) as cursor:
        for _ in range(30):
            cursor.enter("d")
        assert cursor.listing() == []
        sh(tmp_path, f"mv root/{'d/' * 29}d outside")
        cursor.leave()
        with pytest.raises(OSError, match="moved"):
            cursor.listing()
