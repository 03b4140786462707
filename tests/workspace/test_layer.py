import os
import resource
import subprocess
import sys

import pytest

from jail import errors
from jail.workspace import changes
from jail.workspace.files import tree
from jail.workspace.layer import Layer, list_changes
from tests.workspace.trees import EDITS, brief, directly, in_child, picture, python, sh

both_modes = pytest.mark.parametrize("mode", ["overlay", "copy"])


@both_modes
@pytest.mark.parametrize("case", EDITS)
def test_edits_are_listed_and_apply_as_if_made_directly(host, run, mode, case):
    script, expected = EDITS[case]
    before = picture(host)
    made = run(script, mode)
    assert brief(made) == expected
    assert picture(host) == before
    wanted = directly(host, script)
    for _ in range(2):
        result = (changes.load("run0") if made else made).apply()
        assert (brief(result.applied), result.held_back) == (expected, [])
        assert picture(host) == wanted


@both_modes
def test_fifos_do_not_exist_and_set_id_bits_are_no_change(run, mode):
    made = run("mkfifo pipe; rm numbers; mkfifo numbers; chmod u+s run.sh", mode)
    assert brief(made) == "-numbers"


@both_modes
def test_masked_paths_and_their_mount_points_are_not_listed(host, run, mode):
    masked = ["numbers", "src/pkg", "new/deep/point"]
    made = run("mkdir -p new/deep/point; echo x > numbers; rm -r src", mode, masked)
    assert brief(made) == "-src/main.py"
    made.apply(force=True)
    assert sh(host, "ls src; cat src/pkg/util.py; wc -l < numbers") == "pkg\nutil\n30\n"
    assert not (host / "new").exists()


@both_modes
def test_locked_files_are_read_and_stay_locked(host, make_layer, mode):
    layer = make_layer("mkdir -p a/b; echo x > a/b/x; chmod 0 a/b/x a/b a .", mode)
    made = changes.keep(layer, list_changes(layer), "run")
    assert made.read_file("a/b/x") == b"x\n"
    assert os.fstat(layer.fd).st_mode & 0o777 == 0
    made.apply()
    assert sh(host, "for p in a a/b a/b/x; do stat -c %a $p; chmod 700 $p; done") == "0\n0\n0\n"


def test_an_opaque_mark_counts_only_in_the_mounts_namespace(host, tmp_path):
    (tmp_path / "upper/docs").mkdir(parents=True)
    os.setxattr(tmp_path / "upper/docs", "user.overlay.opaque", b"y")
    layer = Layer(os.open(tmp_path / "upper", os.O_PATH), str(host), frozenset(), 2**62)
    assert brief(list_changes(layer)) == "-docs/guide.md"
    assert list_changes(layer._replace(xattrs="trusted")) == []
    os.close(layer.fd)


def test_a_write_through_mmap_is_seen(run):
    code = 'import mmap; m = mmap.mmap(os.open("numbers", os.O_RDWR), 0); m[0] = m[0] + 1'
    assert brief(run(python(code), "copy on tmpfs")) == "~numbers"


def test_reading_a_copy_is_no_change_even_if_the_host_moves_on(host, make_layer):
    layer = make_layer("cat numbers")
    sh(host, "echo more >> numbers")
    assert list_changes(layer) == []


def test_depth_beyond_every_limit(host, make_layer, run):
    dig = 'for _ in range(1500): os.mkdir("deep"); os.chdir("deep")\nopen("f", "w").write("x")'
    layer, path = make_layer(python(dig)), "deep/" * 1500 + "f"

    def with_few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 80,) * 2)
        changes.keep(layer, list_changes(layer), "deep")
        assert changes.load("deep").read_file(path) == b"x"
        assert "too long" in changes.load("deep").diff()
        changes.load("deep").apply()

    assert in_child(with_few_descriptors) == 0
    removal = run("rm -r deep")
    assert brief(removal) == "-" + path
    removal.apply()
    assert not (host / "deep").exists()


def test_endless_paths_are_refused(make_layer, monkeypatch):
    monkeypatch.setattr(tree, "MAX_PATH_TEXT", 10)
    with pytest.raises(errors.JailError, match="less deeply"):
        list_changes(make_layer("touch a-long-name another"))


def test_an_untouched_overlay_imports_nothing_heavy(tmp_path):
    code = """if 1:
        import os, sys
        from jail.workspace import changes, layer
        it = layer.Layer(os.open(sys.argv[1], os.O_PATH), "/", frozenset(), 0)
        assert not changes.keep(it, layer.list_changes(it), "run") and not changes.recover()
        print(*{"typing", "re", "json", "enum", "collections", "hashlib"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-S", "-c", code, tmp_path]) == b"\n"
