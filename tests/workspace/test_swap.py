"""Applying where a filesystem or a caller lacks rename flags, leases or rights."""

import contextlib
import errno
import mmap
import os

import pytest

from jail import errors
from jail.workspace.apply import rename
from jail.workspace.files import writers
from tests.safety.test_apply_host_writes import (
    SCRIPT,
    Host,
    between_system_calls,
    calls_to_apply,
    reset,
)
from tests.workspace.trees import directly, picture, sh


def fails_with(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_without_rename_flags_no_write_is_lost(host, run, monkeypatch):
    monkeypatch.setattr(rename, "renameat2", fails_with(errno.EINVAL))
    reset(host)
    made, wanted = run(SCRIPT), directly(host, SCRIPT)
    calls = calls_to_apply(made)
    assert picture(host) == wanted
    for seed in range(30):
        reset(host)
        user = Host(host, seed, calls)
        with contextlib.suppress(errors.ConflictError), between_system_calls(user.maybe_write):
            made.apply()
        assert user.lost() == [], seed


def test_without_leases_writers_are_found_in_proc(host, run, monkeypatch):
    monkeypatch.setattr(writers, "_try_lease", fails_with(errno.EINVAL))
    made = run("echo a > numbers")
    with (host / "numbers").open("r+b") as file:
        with pytest.raises(errors.ConflictError, match="numbers open for writing"):
            made.apply()
        with mmap.mmap(file.fileno(), 0):
            file.close()
            with pytest.raises(errors.ConflictError, match="numbers open for writing"):
                made.apply()
    with (host / "numbers").open():
        made.apply()


def test_another_users_file_needs_force(host, run, monkeypatch):
    made = run("rm numbers")
    with monkeypatch.context() as patch:
        patch.setattr(writers, "_try_lease", fails_with(errno.EACCES))
        patch.setattr(writers, "os", type("os", (), vars(os) | {"geteuid": lambda: 4321}))
        with pytest.raises(errors.ConflictError, match="another user owns numbers"):
            made.apply()
        made.apply(force=True)
    assert not (host / "numbers").exists()


def test_an_attribute_that_cannot_be_kept_needs_force(host, run, monkeypatch):
    os.setxattr(host / "numbers", "user.origin", b"mine")
    made, before = run("echo a > numbers"), picture(host)
    monkeypatch.setattr(os, "setxattr", fails_with(errno.EPERM))
    with pytest.raises(errors.ConflictError, match=r"attribute user\.origin of numbers"):
        made.apply()
    assert picture(host) == before
    assert "could not keep" in made.apply(force=True).notes[0]
    assert sh(host, "cat numbers") == "a\n"
