"""Awkward workspaces, and the rule that a jail built ahead of time is never out of date."""

import os
import shutil
import sys

import pytest

import jail
from jail.host.user import kernel_version
from tests.support import IS_ROOT, bare, jailed, pyjail, with_own_mounts

pytestmark = pytest.mark.core
MODES = ["overlay", "copy", "empty", "read-only", "direct"]


def mode_of(done):
    return next(m["access"] for m in done.receipt.mounts if m["path"] == done.receipt.cwd)


@pytest.mark.parametrize("mode", MODES)
def test_awkward_names_and_symlinks(tmp_path, mode):
    real = tmp_path / os.fsdecode(b"a b,c:d\\e\n\xff")
    real.mkdir()
    (real / "file").write_text("content")
    (tmp_path / "link").symlink_to(real)
    for cwd in (real, tmp_path / "link"):
        command = ["sh", "-c", 'pwd -P; cat file "$0/file"', cwd]
        done = jailed(command, cwd=cwd, text=False, keys={"workspace_mode": mode})
        assert done.stdout == os.fsencode(real) + b"\n" + b"content" * 2 * (mode != "empty")


def test_the_shells_spelling_of_the_folder_works_too(tmp_path, ws):
    (tmp_path / "link").symlink_to(ws)
    (ws / "file").write_text("content")
    done = bare(f'cd {tmp_path}/link && {sys.executable} -m jail exec -- cat "$PWD/file"')
    assert done.stdout == "content"


def test_arguments_arrive_byte_for_byte(ws):
    arguments = [b"", b"a b", b"'\"\n!$x", b"\xff\xfe", *[b"x" * 100_000] * 10]
    done = jailed(["printf", "%s\\0", *arguments], text=False)
    assert done.stdout.split(b"\0")[:-1] == arguments


def test_cwd_lies_inside_the_workspace(ws, outside):
    (ws / "sub").mkdir()
    (ws / "top").write_text("top")
    assert jailed("pwd; cat ../top", cwd="sub", keys={"workspace": ws}).stdout == f"{ws}/sub\ntop"
    assert jailed("pwd", keys={"workspace": outside}).stdout == f"{outside}\n"
    with pytest.raises(jail.PolicyError, match="outside the workspace"):
        jailed("true", cwd=outside, keys={"workspace": ws})


def test_from_the_root_the_workspace_is_empty_and_it_says_so():
    done = pyjail("exec", "--", "sh", "-c", "pwd; ls -A", cwd="/")
    assert done.stdout == "/workspace\n"
    assert "empty" in done.stderr


def test_each_run_sees_the_newest_files(ws):
    def run():
        return jailed("cat sub/file; cat extra; stat -c %a .", cwd=ws).stdout

    (ws / "sub").mkdir()
    ws.chmod(0o755)
    for text in "abcd":
        (ws / "sub/new").write_text(text)
        os.replace(ws / "sub/new", ws / "sub/file")
        assert run() == f"{text}755\n"
    (ws / "extra").write_text("+")
    ws.chmod(0o750)
    assert run() == run() == run() == "d+750\n"
    for replace in (lambda: ws.rename(ws.with_name("old")), lambda: shutil.rmtree(ws)):
        replace()
        (ws / "sub").mkdir(parents=True)
        ws.chmod(0o750)
        (ws / "sub/file").write_text(text := os.urandom(4).hex())
        assert run() == run() == run() == f"{text}750\n"


def test_grants_and_masks_are_fresh_too(ws, outside):
    (ws / "deep").mkdir()
    keys = {"read": [outside / "file"], "hide": ["deep/key"], "workspace_mode": "direct"}
    for text in "abcd":
        for path in (outside / "file", ws / "deep/key"):
            (path.parent / "new").write_text(text)
            os.replace(path.parent / "new", path)
        assert jailed(f"cat {outside}/file deep/key", keys=keys).stdout == text


def test_a_mount_beneath_the_workspace(ws):
    done = with_own_mounts(
        "mkdir sub; mount -t tmpfs none sub; echo inner > sub/file\n"
        "$J -- sh -c 'cat sub/file; echo changed > sub/file'; cat sub/file\n"
        "$J --workspace-mode read-only -- cat sub/file\n"
        "$J --workspace-mode overlay -- true || echo $?"
    )
    assert done.stdout == "inner\ninner\ninner\n125\n"
    assert "use --workspace-mode copy" in done.stderr


def test_a_mount_made_after_the_launcher_started_is_seen(ws, outside):
    code = (
        "import jail, subprocess, sys\n"
        "policy = jail.Policy(read=[sys.argv[1]])\n"
        "for step in ('true', 'mount -t tmpfs none $0; touch $0/mounted', 'umount $0'):\n"
        "    subprocess.run(['sh', '-c', step, sys.argv[1]], check=True)\n"
        "    for _ in range(3): jail.run(['ls', sys.argv[1]], policy=policy)"
    )
    (outside / "below").touch()
    (ws / "caller.py").write_text(code)
    done = with_own_mounts(f"{sys.executable} caller.py {outside}")
    assert done.stdout.split() == ["below"] * 3 + ["mounted"] * 3 + ["below"] * 3


def test_a_mount_with_locked_flags_can_be_read(ws, outside):
    done = with_own_mounts(
        f"mount -t tmpfs -o noatime,nosuid,nodev none {outside}; echo data > {outside}/file\n"
        f"$J --read {outside} -- sh -c 'cat {outside}/file; touch {outside}/new' || true"
    )
    assert done.stdout == "data\n"
    assert "Read-only file system" in done.stderr


def test_a_filesystem_without_id_mapping_still_serves(ws):
    """Root then stays uid 0 on the host, without capabilities, and the other promises hold."""
    probe = "cat file; echo more >> file; cat file; ls /etc/shadow; find /proc/sys/kernel -writable"
    done = with_own_mounts(
        "mkdir ram; mount -t ramfs none ram; cd ram; echo old > file; chmod 600 file\n"
        f"$J -- sh -c '{probe}; head -c1 /proc/slabinfo; true'; cat file"
    )
    assert done.stdout == "old\nold\nmore\nold\n"


@pytest.mark.guest
def test_removing_and_remaking_a_folder_works_on_every_kernel(ws):
    (ws / "build").mkdir()
    (ws / "build/old").touch()
    done = jailed("rm -r build && mkdir build && touch build/new && ls build")
    assert done.stdout == "new\n"
    assert [(c.path, c.kind) for c in done.changes] == [
        ("build/new", "added"),
        ("build/old", "deleted"),
    ]
    assert mode_of(done) == ("overlay" if IS_ROOT or kernel_version() >= (6, 6) else "copy")


if IS_ROOT:  # only root can make files of other owners

    def test_another_users_folder_is_worked_on_as_that_user(ws):
        (ws / "file").write_text("a")
        for path in (ws, ws / "file"):
            os.chown(path, 12345, 54321)
            path.chmod(0o700)
        assert jailed("printf b >> file; cat file").stdout == "ab"
        jailed("touch new", keys={"workspace_mode": "direct"})
        assert ((ws / "new").stat().st_uid, (ws / "new").stat().st_gid) == (12345, 54321)

    def test_each_call_in_a_new_folder_of_a_new_owner(tmp_path):
        for owner in range(12345, 12351):
            (folder := tmp_path / str(owner)).mkdir(0o700)
            os.chown(folder, owner, owner)
            assert jailed("touch new && echo made", cwd=folder).stdout == "made\n"

    def test_files_of_mixed_owners_are_copied(ws):
        (ws / "foreign").write_text("a")
        os.chown(ws / "foreign", 12345, 12345)
        done = jailed("printf b >> foreign; cat foreign")
        assert (done.stdout, mode_of(done)) == ("ab", "copy")
        failed = pyjail("exec", "--workspace-mode", "overlay", "--", "sh", "-c", "echo >> foreign")
        assert "another owner" in failed.stderr


def test_a_hidden_folder_is_one_mount_whatever_it_holds(ws):
    (ws / "big").mkdir()
    for number in range(500):
        (ws / f"big/{number}").touch()
    for pattern in ("big", "big/**"):
        done = jailed("ls big", keys={"hide": [pattern]})
        masked = [m["path"] for m in done.receipt.mounts if m["access"] == "masked"]
        masked = [path for path in masked if path.startswith(f"{ws}/")]  # not a toolchain's
        assert (done.stdout, masked) == ("", [f"{ws}/big"])


def test_no_placeholder_is_made_on_the_host(ws, outside):
    (outside / "fake").touch()
    keys = {"workspace_mode": "direct", "substitute": {"absent": outside / "fake"}}
    with pytest.raises(jail.PolicyError, match="must exist already"):
        jailed("true", keys=keys)
    assert os.listdir(ws) == []
