import os
import pathlib
import pickle
import shutil

import pytest

from jail import errors
from jail.workspace import changes
from jail.workspace.diff import kept
from jail.workspace.layer import list_changes
from tests.workspace.trees import brief, sh

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


def test_read_file_gives_only_new_files_and_follows_nothing(host, run):
    made = run("echo x > src/new; ln -s /etc/passwd out; mkdir d; rm numbers; truncate -s 9G big")
    for path in ("src/new", "./src//new", host / "src/new", b"src/new"):
        assert made.read_file(path) == b"x\n"
    for path in ("numbers", "run.sh", "../host/src/new", "/etc/passwd"):
        with pytest.raises(FileNotFoundError):
            made.read_file(path)
    with pytest.raises(IsADirectoryError):
        made.read_file("d")
    with pytest.raises(OSError, match="not followed"):
        made.read_file("out")
    with pytest.raises(errors.JailError, match="limit is 1G"):
        made.read_file("big")


def test_holes_and_hard_links_are_stored_and_applied_small(host, run, state):
    made = run(
        "truncate -s 1T big; echo x >> big; seq 99999 > a; mkdir d;"
        "for n in $(seq 40); do ln a d/$n; ln a src/$n; done"
    )
    assert (state / "changes/run0.pack").stat().st_size < 700_000
    made.apply()
    assert int(sh(host, "du -sk .").split()[0]) < 1000
    assert sh(host, "tail -c 2 big; tail -n 1 src/40; stat -c %s big") == f"x\n99999\n{2**40 + 2}\n"


def test_empty_and_discarded_changes(make_layer):
    assert (len(changes.NONE), changes.NONE.diff(), changes.NONE.apply().applied) == (0, "", [])
    gone = changes.discarded(list_changes(make_layer("touch x")))
    assert (brief(gone), repr(gone)) == ("+x", "<Changes: added 'x'>")
    for use in (gone.diff, gone.apply, lambda: gone.read_file("x")):
        with pytest.raises(errors.JailError, match="discarded"):
            use()


@pytest.mark.parametrize("run_id", [None, "run"])
def test_without_a_state_folder_changes_still_work(host, make_layer, state, run_id):
    state.write_text("in the way")
    layer = make_layer("seq 400000 > big")
    descriptors = len(os.listdir("/proc/self/fd"))
    made = changes.keep(layer, list_changes(layer), run_id)
    assert not changes.is_stored(made)
    made.apply()
    assert (host / "big").read_bytes() == made.read_file("big")
    with pytest.raises(errors.JailError, match="only in the process"):
        pickle.loads(pickle.dumps(made)).diff()
    del made
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_stored_changes_pickle_and_are_private(run, state):
    made = run("echo x > x")
    assert changes.is_stored(made)
    assert pickle.loads(pickle.dumps(made)).read_file("x") == b"x\n"
    assert (state / "changes/run0.pack").stat().st_mode & 0o077 == 0


def test_listing_and_expiry(host, run, state, tmp_path):
    assert list(kept.runs(str(host))) == []
    made = [run(f"seq 1000 > {number}") for number in range(4)]
    (state / "changes/junk.pack").write_text("junk")
    (state / "changes/dead.pack.part").touch()
    sh(state / "changes", "touch -d '-3 days' run0.pack dead*; touch -d '-2 days' junk.pack")
    assert list(kept.runs(str(host))) == ["run3", "run2", "run1", "run0"]
    assert list(kept.runs(str(tmp_path))) == []
    assert [pack.run for pack in kept.expire(86400, 10**9)] == ["junk", "run0"]
    assert [pack.run for pack in kept.expire(86400, 10_000)] == ["run1"]
    assert [pack.run for pack in kept.expire(86400, 1)] == ["run2"]
    assert os.listdir(state / "changes") == ["run3.pack"]
    with pytest.raises(errors.JailError, match="expired"):
        made[0].diff()
    kept.remove("run3")
    assert list(kept.runs()) == []


def test_applied_packs_are_evicted_first_and_then_the_largest(run):
    lines = [10, 9000, 3000, 2000, 100]
    made = [run(f"seq {count} > {count}") for count in lines]
    made[3].apply()
    made[0].apply([])
    order = []
    for _ in range(3):
        room = sum(map(kept.size, kept.runs())) - 1
        order += [(pack.run, pack.applied) for pack in kept.expire(86400, room)]
    assert order == [("run3", True), ("run1", False), ("run2", False)]
    run("seq 90000 > more-than-the-whole-room")
    assert list(kept.expire(86400, 10_000)) == []


def test_bad_ids_and_damage_give_one_line_and_apply_nothing(host, run, state):
    run("echo precious > x")
    with pytest.raises(errors.PolicyError):
        changes.load("../run0")
    whole = (path := state / "changes/run0.pack").read_bytes()
    flipped = [whole[:at] + b"\xff" + whole[at + 1 :] for at in range(len(whole) - 1, 0, -7)]
    for data in (*flipped, *(whole[:end] for end in range(0, len(whole), 7))):
        path.write_bytes(data)
        try:
            assert changes.load("run0").read_file("x") == b"precious\n"
        except errors.JailError as error:
            assert "\n" not in str(error)
    path.write_bytes(whole.replace(b"precious", b"poisoned"))
    with pytest.raises(errors.JailError, match="damaged"):
        changes.load("run0").apply()
    assert not [name for name in os.listdir(host) if name == "x" or name.startswith(".")]
    path.write_bytes(whole.replace(b'"format":1', b'"format":9'))
    with pytest.raises(errors.JailError, match="upgrade"):
        changes.load("run0")


def test_format_1_still_opens(state):
    shutil.copytree(FIXTURES / "format-1/changes", state / "changes")
    made = changes.load("example")
    assert brief(made) == "~link +new -run.sh ~src/main.py"
    assert "-main\n+mine\n" in made.diff()
