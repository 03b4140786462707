"""A sandbox as a stand-in for `subprocess`."""

import pytest

import jail


def test_each_function_reads_what_the_last_wrote(box):
    assert box.call("echo a > log; exit 3", shell=True) == 3
    assert box.check_call("echo b >> ../log", shell=True, cwd="src") == 0
    assert box.check_output(["cat", "log"]) == b"a\nb\n"
    assert box.check_output(["cat", "log", "-"], input=None, text=True) == "a\nb\n"
    assert box.getoutput("cat log; echo c >&2") == "a\nb\nc"
    assert box.getstatusoutput("cat log; exit 4") == (4, "a\nb")
    for checked in (box.check_call, box.check_output):
        with pytest.raises(jail.CalledProcessError) as raised:
            checked(["false"])
        assert raised.value.receipt.returncode == 1


def test_write_file_sets_a_mode(box):
    box.write_file("bin/tool", "#!/bin/sh\necho ran", mode=0o777)
    box.write_file("-", "x", mode=0)
    box.write_file("numbers", "x", mode=0o640)
    box.write_file("numbers", "kept")
    assert box.getoutput("bin/tool; stat -c %a bin/tool ./- numbers") == "ran\n777\n0\n640"
    for mode, error in ((755, ValueError), (-1, ValueError), ("755", TypeError)):
        with pytest.raises(error, match="0o755"):
            box.write_file("numbers", "lost", mode=mode)
    with pytest.raises(IsADirectoryError):
        box.write_file("src", "x", mode=0o600)
    assert box.read_file("numbers") == b"kept"
