"""Renaming a folder of an overlay's lower layer, and other things that an overlay does oddly."""

import contextlib
import json
import os
import shutil
import struct
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest

import jail
from tests.support import bare, eventually, jailed, pyjail, python

pytestmark = pytest.mark.core
OVERLAY = {"workspace_mode": "overlay"}
MOVED = [
    ("new/file", "added"),
    ("new/sub/deep", "added"),
    ("old/file", "deleted"),
    ("old/sub/deep", "deleted"),
]
PRELUDE = """
import ctypes, errno, os, stat, sys, threading, time
def renameat2(old, new, flags):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(-100, old.encode(), -100, new.encode(), flags):
        raise OSError(ctypes.get_errno(), "")
def attempt(call, *args):
    try:
        call(*args)
    except OSError as error:
        return errno.errorcode[error.errno]
def describe(top):
    rows = []
    for above, folders, files in os.walk(top):
        for path in [above, *(f"{above}/{name}" for name in files)]:
            found = os.lstat(path)
            keys = {k: os.getxattr(path, k) for k in os.listxattr(path, follow_symlinks=False)}
            size = None if path == above else (found.st_size, found.st_nlink)
            rows.append((path[len(top):], oct(found.st_mode), found.st_mtime_ns, size, keys))
    return sorted(rows)
"""


def script(code):
    return python(PRELUDE + textwrap.dedent(code))


def listed(done):
    return [(change.path, change.kind) for change in done.changes]


@pytest.fixture
def old(ws):
    (ws / "old/sub").mkdir(parents=True)
    (ws / "old/file").write_text("file\n")
    (ws / "old/sub/deep").write_text("deep\n")
    return ws / "old"


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"workspace_mode": "copy"},
        {"seccomp": "strict"},
        {"audit": "full"},
        {"audit": "trace"},
        {"rlimits": {"nofile": 64}},
        *({"runner": "container", "runtime": name} for name in ("runc", "runsc")),
    ],
    ids=str,
)
def test_a_folder_is_renamed_however_the_program_starts(old, keys):
    done = jailed(python("import os; os.rename('old', 'new'); print(os.listdir())"), keys=keys)
    assert (done.stdout, done.stderr) == ("['new']\n", "")
    assert listed(done) == MOVED


def test_in_warm_python(old):
    with jail.Interpreter(policy=jail.Policy(runner="jail")) as warm:
        done = warm.run("import os; os.rename('old', 'new')", capture_output=True)
    assert listed(done) == MOVED


def test_a_profile_of_the_users_own_still_decides(old, outside):
    def run(*rules):
        path = outside / f"{len(rules)}.json"
        path.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}))
        code = script("print(attempt(os.rename, 'old', 'new'))")
        return jailed(code, keys={"seccomp": str(path)})

    assert listed(run()) == MOVED
    done = run({"names": ["rename", "renameat", "renameat2"], "action": "SCMP_ACT_ERRNO"})
    assert (done.stdout, listed(done)) == ("EPERM\n", [])


def test_git_mv_is_applied(old, ws):
    git = "git -c user.name=a -c user.email=a@example.com"
    bare(f"git init -q && git add . && {git} commit -qm first", check=True)
    (old / "empty").mkdir()
    (old / "link").symlink_to("file")
    done = jailed("git mv old new", keys={"changes": "apply"})
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(os.listdir(ws)) == [".git", "new"]
    assert sorted(os.listdir(ws / "new")) == ["empty", "file", "link", "sub"]
    assert bare("git status --short -uno").stdout == (
        "R  old/file -> new/file\nR  old/sub/deep -> new/sub/deep\n"
    )


def test_a_file_that_is_held_back_stays_at_its_old_path(old, ws):
    def files():
        return sorted(str(path.relative_to(ws)) for path in ws.rglob("*") if path.is_file())

    (old / ".vscode").mkdir()
    (old / ".vscode/tasks.json").write_text("{}")
    done = jailed("mv old new")
    done.changes.apply()
    assert files() == ["new/file", "new/sub/deep", "old/.vscode/tasks.json"]
    done.changes.apply(force=True)
    assert files() == ["new/.vscode/tasks.json", "new/file", "new/sub/deep"]
    assert not old.exists()


@pytest.mark.parametrize("keys", [{}, {"audit": "full"}], ids=["spawned", "forked"])
@pytest.mark.parametrize(
    "code",
    [
        "os.rename(os.path.abspath('old') + '/', os.path.abspath('new'))",
        "os.chdir('other'); os.rename('../old', 'new'); os.chdir('..')",
        "fd = os.open('old', 0); os.rename('sub', 'moved', src_dir_fd=fd, dst_dir_fd=fd)",
        "os.rename(f'/proc/self/fd/{os.open(\"old\", 0)}/sub', 'new')",
        "os.symlink(os.path.abspath('old'), 'link'); os.rename('link/sub', 'new')",
        "os.rename('old', 'new'); os.rename('new', 'old')",
        "os.rename('old', 'empty')",
        "renameat2('old', 'other', 2); renameat2('plain', 'empty', 2)",
        "renameat2('old', 'new', 1); print(attempt(renameat2, 'other', 'empty', 1))",
        "print([attempt(os.rename, 'old', to) for to in ('other', 'plain', 'old/sub/x', 'a/b')])",
        "f = open('old/file', 'a'); os.rename('old', 'new'); f.write('more'); f.close()",
        "os.remove('old/file'); os.mkdir('old/made'); os.rename('old', 'new'); os.mkdir('old')",
    ],
)
def test_the_result_is_that_of_no_jail(old, ws, outside, code, keys):
    for name in ("other", "empty"):
        (ws / name).mkdir()
    (ws / "other/file").write_text("other")
    (ws / "plain").write_text("plain")
    control = shutil.copytree(ws, outside / "control")
    command = script(f"{code}\nprint([(row[0], row[3]) for row in describe('.')])")
    done = jailed(command, keys=OVERLAY | keys)
    assert (done.stdout, done.stderr) == (bare(command, cwd=control).stdout, "")
    if "symlink" not in code:  # whose target names the workspace
        done.changes.apply()
        assert bare(["diff", "-r", ws, control]).stdout == ""


def test_modes_times_links_and_xattrs_are_kept(old):
    os.link(old / "file", old / "sub/second")
    (old / "link").symlink_to("nowhere")
    os.mkfifo(old / "fifo")
    for path in (old, old / "file"):
        os.setxattr(path, "user.note", b"kept")
    for path, mode in ((old / "sub", 0o555), (old, 0o2750)):
        os.utime(path, (1, 2))
        path.chmod(mode)
    done = jailed(script("os.rename('old', 'new'); print(describe('new'))"), keys=OVERLAY)
    assert (done.stdout, done.stderr) == (bare(script("print(describe('old'))")).stdout, "")


def test_a_folder_that_the_program_made_stays_its_current_folder(ws):
    done = jailed("mkdir a && cd a && mv ../a ../b && touch file && pwd -P")
    assert (done.stdout, listed(done)) == (f"{ws}/b\n", [("b/file", "added")])


def test_renaming_the_current_folder(old, ws):
    code = "os.chdir('old/sub'); os.rename('../../old', '../../new')"
    assert listed(jailed(script(code))) == MOVED


UNCHANGED = """
before = describe("old")
print(attempt(os.rename, "old", "new"), describe("old") == before, os.listdir())
"""


def test_a_mask_stops_the_rename_and_is_named(old):
    (old / "sub/.env").write_text("TOKEN=canary")
    done = jailed(script(UNCHANGED))
    assert (done.stdout, listed(done)) == ("EXDEV True ['old']\n", [])
    assert f"could not rename {old}," in pyjail("exec", *script("os.rename('old', 'x')")).stderr
    said = pyjail("exec", "mv", "old", "x").stderr
    assert "sub/.env is masked" in said and "could not rename" not in said


@pytest.mark.parametrize("megabytes", [3, 12], ids=["midway", "never fits"])
def test_a_full_disk_leaves_the_folder_as_it_was(old, megabytes):
    for number in range(megabytes):
        (old / str(number)).write_bytes(os.urandom(1 << 20))
    fill = "open('/tmp/fill', 'wb').write(bytes(6 << 20))"
    done = jailed(script(fill + UNCHANGED), keys=OVERLAY | {"disk": "8M"})
    assert (done.stdout, listed(done)) == ("EXDEV True ['old']\n", [])
    assert ("limit", "disk") in [(event.kind, event.target) for event in done.receipt.events]


def many_files(folder, count):
    for number in range(count):
        (folder / str(number)).touch()


@pytest.mark.parametrize("keys", [{}, {"audit": "full"}], ids=["spawned", "forked"])
@pytest.mark.parametrize("victim", ["helper", "run"])
def test_a_kill_in_the_middle_leaves_the_folder_as_it_was(old, ws, victim, keys):
    shutil.rmtree(old / "sub")
    many_files(old, 2000)
    policy = jail.Policy(runner="jail", **OVERLAY, **keys)
    for _ in range(20):  # on a busy machine, the helper may be done before it is caught
        with jail.Popen(script(UNCHANGED), policy=policy, stdout=subprocess.PIPE, text=True) as run:
            if not (helper := catch_helper(run, ws)):
                continue
            (run if victim == "run" else helper).kill()
            assert run.stdout.read() == ("" if victim == "run" else "EXDEV True ['old']\n")
        assert listed(run) == []
        return
    pytest.fail("the helper was never caught")


def catch_helper(run, ws):
    """The helper, stopped while it has moved some of the files. None if that moment was missed."""
    view = Path(f"/proc/{run.pid}/root{ws}")
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        while run.poll() is None and not any(view.glob(".pyjail-rename-*/1*")):
            pass
        program = psutil.Process(run.pid)
        (helper,) = set(program.parent().children()) - {program}
        helper.suspend()
        eventually(lambda: helper.status() in ("stopped", "zombie"))
        if any(view.glob(".pyjail-rename-*")):
            return helper
        helper.resume()
    return None


def test_writers_that_race_with_the_rename_lose_nothing(old):
    many_files(old, 300)
    code = """
        def write(name):
            count = 0
            try:
                while True:
                    with open(f"old/{name}", "a") as file:
                        file.write("x")
                    count += 1
            except FileNotFoundError:
                os.write(1, b"%d\\n" % (os.path.getsize(f"new/{name}") == count))
        if not (child := os.fork()):
            write("0")
            os._exit(0)
        threading.Thread(target=write, args=["1"]).start()
        while not (os.path.getsize("old/0") and os.path.getsize("old/1")):
            time.sleep(0.001)
        os.rename("old", "new")
        assert os.waitpid(child, os.WUNTRACED)[1] == 0
        assert len(os.listdir("new")) == 302
    """
    done = jailed(script(code), keys={"timeout": 30})
    assert (done.stdout, done.stderr) == ("1\n1\n", "")


def test_a_rename_from_another_filesystem_gets_no_hint(old):
    done = pyjail("exec", *script("open('/tmp/f', 'w'); os.rename('/tmp/f', 'f')"))
    assert "Invalid cross-device link" in done.stderr
    assert "--workspace-mode" not in done.stderr


def test_files_are_on_their_folders_filesystem(old, outside):
    shutil.copytree(old, outside / "old")
    command = f"echo new > made; du -ax . {outside} | wc -l"
    done = jailed(command, keys=OVERLAY | {"read": [str(outside)]})
    assert done.stdout == bare(command).stdout


def test_appending_to_a_file_with_an_acl(old):
    entries = [(1, 6, -1), (2, 4, 12345), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(old / "file", "system.posix_acl_access", acl)
    done = jailed("echo more >> old/file", keys={"changes": "apply"})
    assert (done.stderr, (old / "file").read_text()) == ("", "file\nmore\n")
    assert os.getxattr(old / "file", "system.posix_acl_access") == acl
