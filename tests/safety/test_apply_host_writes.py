"""An apply loses nothing that the host writes, holds open, or has set on its files."""

import contextlib
import mmap
import os
import random
import shutil
import signal
import struct
import subprocess
import sys

import pytest

import jail
from tests.support import IS_ROOT, PATIENCE, PYJAIL, bare, eventually, jailed, pyjail

pytestmark = pytest.mark.usefixtures("state")

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
SCRIPT = "echo jail >> a; echo jail >> z; rm gone; rm -r dir; echo jail > new; rm -r was; echo >was"
SEED = "mkdir dir was; for f in a z gone dir/f was/f; do echo host > $f; done"
TARGETS = ["a", "z", "gone", "new", "dir/f", "dir/mine", "was/f", "was/mine"]


def changes(script, **keys):
    done = jailed(script, keys={"changes": "keep"} | keys)
    assert done.returncode == 0, done.stderr
    return done.changes


def acl(user, mask, other):
    """As `setfacl -m u:4321:...` stores it."""
    nobody = 2**32 - 1
    entries = [(1, 7, nobody), (2, user, 4321), (4, 4, nobody), (16, mask, nobody)]
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", *entry) for entry in (*entries, (32, other, nobody))
    )


@contextlib.contextmanager
def between_system_calls(act):
    def profile(_frame, event, function):
        if event == "c_call" and function.__module__ in ("posix", "fcntl"):
            act()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class Host:
    """Writes unique lines: by appending, through descriptors opened earlier, and by renaming."""

    def __init__(self, folder, seed, calls):
        self.folder, self.random = folder, random.Random(seed)
        self.lines, self.held = [], []
        self.calls, self.calm = calls, self.random.randrange(calls)

    def maybe_write(self):
        self.calm -= 1
        if self.calm < 0:
            self.calm = self.random.randrange(self.calls // 5)
            self.write()

    def write(self):
        path = self.folder / self.random.choice(TARGETS)
        way = self.random.choice(["append", "append", "hold", "save"])
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if way == "save" and not any(
                os.path.samefile(file.fileno(), path) for file in self.held
            ):
                shutil.copy(path, draft := self.folder / "draft")
                self.add_line(draft.open("ab", 0)).close()
                draft.rename(path)
            elif way == "hold":
                self.held.append(path.open("ab", 0))
            else:
                self.add_line(path.open("ab", 0)).close()

    def add_line(self, file):
        self.lines.append(b"<line %d>\n" % len(self.lines))
        file.write(self.lines[-1])
        return file

    def lost(self):
        while self.held:
            self.add_line(self.held.pop()).close()
        found = b"".join(path.read_bytes() for path in self.folder.rglob("*") if path.is_file())
        return [line for line in self.lines if line not in found]


def reset(ws):
    assert bare(f"find . -mindepth 1 -delete; {SEED}", cwd=ws).returncode == 0


def calls_to_apply(made):
    """How many system calls it takes undisturbed, so that disturbances can cover all of them."""
    calls = []
    with between_system_calls(lambda: calls.append(None)):
        made.apply()
    return len(calls)


def test_no_write_at_any_moment_of_an_apply_is_lost(ws):
    reset(ws)
    changes("touch loads-the-code").apply()
    made, outcomes = changes(SCRIPT), set()
    calls = calls_to_apply(made)
    for seed in range(60):
        reset(ws)
        host = Host(ws, seed, calls)
        try:
            with between_system_calls(host.maybe_write):
                made.apply()
            outcomes.add("applied")
        except jail.ConflictError:
            outcomes.add("conflict")
        assert host.lost() == [], seed
        assert list(ws.rglob(".pyjail-*")) == [], seed
    assert outcomes == {"applied", "conflict"}


@pytest.mark.filterwarnings("ignore:pyjail", "ignore:.*fork")
def test_no_write_after_a_crash_or_during_recovery_is_lost(ws, outside):
    reset(ws)
    changes("touch loads-the-code").apply()
    made, half_way = changes(SCRIPT), 0
    calls = calls_to_apply(made)
    for seed in range(60):
        reset(ws)
        if (pid := os.fork()) == 0:
            left = iter(range(calls * seed // 60))
            try:
                with between_system_calls(lambda c=left: next(c, None) is None and os._exit(0)):
                    made.apply()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        half_way += any(ws.rglob(".pyjail-*"))
        host = Host(ws, seed, calls)
        host.write()
        with between_system_calls(host.maybe_write):
            jailed(["true"], cwd=outside)
        assert host.lost() == [], seed
        assert list(ws.rglob(".pyjail-*")) == [], seed
    assert half_way > 5


def test_appending_to_the_first_and_last_of_many_files(ws):
    files = [ws / f"f{number:04}" for number in range(1000)]
    for file in files:
        file.write_text("host\n")
    made, appended = changes('for f in f*; do echo jail >> "$f"; done'), []

    def append_once_the_first_is_in():
        if not appended and files[0].stat().st_size > len("host\n"):
            appended.append(bare(f"echo first >> {files[0]}; echo last >> {files[-1]}"))

    with pytest.raises(jail.ConflictError, match=r"f0999.*f0000 stays applied"):
        with between_system_calls(append_once_the_first_is_in):
            made.apply()
    assert files[0].read_text() == "host\njail\nfirst\n"
    assert files[-1].read_text() == "host\nlast\n"
    assert {file.read_text() for file in files[1:-1]} == {"host\n"}
    assert sorted(ws.iterdir()) == files


@pytest.mark.parametrize("script", ["echo jail >> d/log", "rm d/log", "rm -r d; touch d"])
@pytest.mark.parametrize("how", ["open", "mapped"])
def test_a_file_that_is_open_for_writing_is_a_conflict(ws, script, how):
    (ws / "d").mkdir()
    (log := ws / "d/log").write_text("host\n")
    made = changes(script + "; touch other")
    with log.open("r+b") as file, contextlib.ExitStack() as stack:
        if how == "mapped":
            stack.enter_context(mmap.mmap(file.fileno(), 0))
            file.close()
        with pytest.raises(jail.ConflictError, match="open for writing"):
            made.apply()
        assert (log.read_text(), os.listdir(ws)) == ("host\n", ["d"])
    with log.open():  # a reader is no obstacle
        assert len(made.apply().applied) == len(made)


def test_force_replaces_an_open_file_and_says_so(ws):
    with (ws / "log").open("w"):
        changes("echo jail >> log")
        done = pyjail("apply", "--force")
    assert done.returncode == 0 and "log open must open it again" in done.stderr
    assert (os.listdir(ws), (ws / "log").read_text()) == (["log"], "jail\n")


def test_an_edited_file_keeps_its_acl_attributes_owner_and_group(ws):
    for name in ("shared", "plain"):
        (ws / name).write_text("host\n")
    shared = ws / "shared"
    os.setxattr(shared, "user.origin", b"mine")
    os.setxattr(shared, ACL, acl(6, 6, 0))
    if IS_ROOT:
        os.chown(shared, 4322, 4323)
    os.setxattr(ws, DEFAULT_ACL, acl(7, 7, 5))
    was = shared.stat()
    changes("echo jail >> shared; echo jail >> plain", workspace_mode="copy").apply()
    assert shared.read_text() == "host\njail\n"
    assert os.getxattr(shared, ACL) == acl(6, 6, 0)
    assert os.getxattr(shared, "user.origin") == b"mine"
    now = shared.stat()
    assert (now.st_mode, now.st_uid, now.st_gid) == (was.st_mode, was.st_uid, was.st_gid)
    assert ACL not in os.listxattr(ws / "plain")


def test_new_files_get_what_the_default_acl_gives(ws):
    os.setxattr(ws, DEFAULT_ACL, acl(7, 7, 0))
    script = "umask 22; mkdir {0}; touch {0}/f {0}/key; chmod 600 {0}/key"
    made = changes(script.format("jailed"), workspace_mode="copy")
    made.apply()
    bare(script.format("direct"))
    for name in ("", "f", "key"):
        assert os.getxattr(ws / "jailed" / name, ACL) == os.getxattr(ws / "direct" / name, ACL)
    made.apply()  # the modes that the ACL chose are no conflict


def test_other_hard_links_are_left_alone_and_named(ws, outside):
    (ws / "f").write_text("host\n")
    os.link(ws / "f", outside / "cached")
    changes("echo jail >> f")
    done = pyjail("apply")
    assert "other hard links to f keep the old content" in done.stderr
    assert ((ws / "f").read_text(), (outside / "cached").read_text()) == ("host\njail\n", "host\n")


def test_hard_links_that_change_together_stay_one_file(ws):
    (ws / "f").write_text("host\n")
    os.link(ws / "f", ws / "g")
    assert changes("echo jail >> f", workspace_mode="copy").apply().notes == ()
    assert (ws / "g").samefile(ws / "f") and (ws / "g").read_text() == "host\njail\n"


STOPS_HALF_WAY = """
import os, signal, sys, jail
made = jail.run(["touch", "sub/first"], policy=jail.Policy(runner="jail")).changes
def stop(frame, event, function):
    if os.path.exists("sub/first"):
        sys.setprofile(None)
        os.kill(os.getpid(), signal.SIGSTOP)
sys.setprofile(stop)
made.apply()
"""


@pytest.mark.parametrize("command", ["apply", "exec --changes apply -- touch second"])
def test_a_stopped_apply_holds_up_only_its_own_folders(ws, outside, tmp_path, command):
    (sub := ws / "sub").mkdir()
    with subprocess.Popen([sys.executable, "-c", STOPS_HALF_WAY]) as stopped:
        try:
            assert os.WIFSTOPPED(os.waitpid(stopped.pid, os.WUNTRACED)[1])
            jailed("touch other", cwd=outside)
            assert pyjail("apply", cwd=outside, timeout=PATIENCE).returncode == 0
            assert (outside / "other").exists()

            jailed("touch second", cwd=sub)
            with (said := tmp_path / "said").open("w") as stderr:
                waiting = subprocess.Popen(
                    [*PYJAIL, *command.split()],
                    cwd=sub,
                    stdin=subprocess.DEVNULL,
                    stderr=stderr,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                )
            try:
                eventually(lambda: "waiting for another apply" in said.read_text())
                waiting.send_signal(signal.SIGINT)
                assert waiting.wait(PATIENCE) in (128 + signal.SIGINT, -signal.SIGINT)
            finally:
                waiting.kill()
                waiting.wait()
            assert "Traceback" not in said.read_text() and not (sub / "second").exists()
        finally:
            stopped.send_signal(signal.SIGCONT)
    assert stopped.returncode == 0 and os.listdir(sub) == ["first"]
