import contextlib
import itertools
import os
import pathlib
import signal

import pytest

from jail import errors
from jail.workspace import changes
from jail.workspace.apply import journal, steps
from jail.workspace.files.lock import tree_locked
from tests.workspace.faults import Fault
from tests.workspace.trees import directly, in_child, path_of, picture, sh

SCRIPT = """
echo a > numbers; rm -r src/pkg; rm link; mkdir -p link/in; ln -s .. link/in/up; chmod 555 link/in
chmod 755 docs; echo b > docs/new; chmod 500 docs; rmdir empty; echo c > empty
"""


@pytest.fixture
def host(tmpfs, monkeypatch):
    """On tmpfs, where hundreds of applies are quick."""
    root = pathlib.Path(path_of(tmpfs("4m")))
    monkeypatch.setenv("PYJAIL_HOME", path_of(tmpfs()) + "/state")
    (folder := root / "host").mkdir()
    sh(
        folder,
        "mkdir -p src/pkg empty; mkdir -m 555 docs; seq 9 >numbers; ln -s x link; :>src/pkg/x",
    )
    return folder


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def apply_with(made, kind, at):
    """Returns whether the fault struck."""
    if kind == "kill":
        code = in_child(lambda: (Fault(pytest.MonkeyPatch(), kind, at), made.apply()))
        assert code in (0, -signal.SIGKILL)
        return code != 0
    with pytest.MonkeyPatch.context() as patch:
        fault = Fault(patch, kind, at)
        with contextlib.suppress(errors.JailError, KeyboardInterrupt):
            made.apply()
    return fault.fired


@pytest.mark.parametrize("kind", ["kill", "full", "stays full", "interrupt"])
def test_a_fault_at_every_step_leaves_all_or_nothing(host, run, kind):
    made, before, after = run(SCRIPT), picture(host), directly(host, SCRIPT)
    sh(host.parent, "cp -a host spare")
    outcomes = []
    for at in itertools.count():
        struck = apply_with(made, kind, at)
        changes.recover()
        assert picture(host) in (before, after), at
        assert changes.recover() == []
        outcomes.append(picture(host) == after)
        if not struck:
            break
        if outcomes[-1]:
            sh(host.parent, "chmod -R u+w host; rm -r host; cp -a spare host")
    assert outcomes.count(False) > 20 and outcomes.count(True) > 5 and outcomes[-1]


def test_recovery_can_itself_be_killed_at_every_step(host, run, monkeypatch):
    made, after = run(SCRIPT), directly(host, SCRIPT)
    sh(host.parent, "cp -a host spare")
    monkeypatch.setattr(steps.Passes, "swap", lambda _: die())
    for at in itertools.count():
        assert in_child(made.apply) == -signal.SIGKILL
        code = in_child(lambda at=at: (Fault(pytest.MonkeyPatch(), "kill", at), changes.recover()))
        changes.recover()
        assert picture(host) == after, at
        if code == 0:
            break
        sh(host.parent, "chmod -R u+w host; rm -r host; cp -a spare host")
    assert at > 15


def test_an_edit_made_after_the_crash_is_not_lost(host, run, monkeypatch):
    made = run(SCRIPT)
    wanted = directly(host, SCRIPT + "echo mine > numbers")
    monkeypatch.setattr(steps.Passes, "swap", lambda _: die())
    in_child(made.apply)
    sh(host, "echo mine > numbers")
    with tree_locked(os.environ["PYJAIL_HOME"] + "/journal.lock", str(host), None):
        assert changes.recover() == []  # as while that apply is still alive
    (message,) = changes.recover()
    assert "but for numbers" in message
    assert picture(host) == wanted


def test_a_disk_that_really_fills(host, run):
    made, before = run("echo a > numbers; yes | head -c 5000000 > too-big"), picture(host)
    with pytest.raises(errors.JailError, match=r"nothing was applied.*No space"):
        made.apply()
    assert picture(host) == before


def test_format_1_still_opens(host):
    stored = pathlib.Path(__file__).parent / "fixtures/format-1/journal/0123456789ab.swapping"
    with journal.exclusive("/") as folder:
        document = stored.read_text().replace("/home/user/project", str(host))
        pathlib.Path(folder, stored.name).write_text(document)
    sh(host, "echo staged > src/.pyjail-0123456789ab-0.new")
    assert changes.recover() == [f"finished an interrupted apply to {host}"]
    assert (host / "src/new").read_text() == "staged\n"
