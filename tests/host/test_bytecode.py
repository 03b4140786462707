"""A venv without bytecode is compiled once, by pyjail, and nothing else about it changes."""

import compileall
import fcntl
import os
import shutil
import subprocess
import sys
import time
import venv

import pytest

import jail
from jail.host import bytecode
from tests.host.test_toolchains import on_path
from tests.support import jailed, pyjail

# Prints the package's value, and whether importing it compiled anything.
IMPORT = """
import sys
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(args[1]))
import pkg.sub
print(pkg.sub.VALUE, any("pkg" in str(name) for name in compiled))
"""
BUSY = "import sys, time\nwhile time.process_time() < 0.25: pass\nsys.stdin.read()"


class Venv:
    def __init__(self, folder, state):
        venv.create(folder, symlinks=True)
        self.folder, self.state, self.python = folder, state, str(folder / "bin/python")
        self.site = next(folder.glob("lib/*/site-packages"))
        self.source = self.site / "pkg/sub/__init__.py"
        self.source.parent.mkdir(parents=True)
        self.source.write_text("VALUE = 1\n")
        (self.site / "pkg/__init__.py").touch()
        (self.site / "pkg/broken.py").write_text("def (")
        (self.site / "pkg/secret.py").write_text("KEY = 'canary'")

    def entries(self):
        found = self.state.glob("bytecode/*/finished")
        return [path.parent for path in found if os.fsencode(self.site) in path.read_bytes()]

    def compile(self):
        argv, policy = [self.python, "-c", BUSY], jail.Policy(runner="jail")
        with jail.Popen(argv, stdin=subprocess.PIPE, policy=policy):
            deadline = time.monotonic() + 60
            while not self.entries():
                assert time.monotonic() < deadline
                time.sleep(0.02)

    def imported(self):
        return jailed([self.python, "-c", IMPORT]).stdout


@pytest.fixture(params=["in the workspace", "on PATH"])
def env(request, ws, outside, state, monkeypatch):
    made = Venv(outside / "env" if request.param == "on PATH" else ws / ".venv", state)
    on_path(monkeypatch, made.folder / "bin")
    return made


def test_later_runs_compile_nothing_and_are_never_stale(env):
    assert env.imported() == "1 True\n"
    env.compile()
    assert env.imported() == "1 False\n"
    assert pyjail("exec", "--runner", "jail", "--", env.python, "-c", IMPORT).stdout == "1 False\n"
    assert not list(env.folder.rglob("__pycache__"))

    before = env.source.stat()
    env.source.write_text("VALUE = 2\n")
    os.utime(env.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert env.imported() == "2 True\n"
    shutil.rmtree(env.source.parent)
    assert "ModuleNotFoundError" in jailed([env.python, "-c", "import pkg.sub"]).stderr


def test_a_run_cannot_alter_the_bytecode_or_read_a_hidden_source(env):
    env.compile()
    assert not jailed(f"rm -rf {env.site}/pkg/__pycache__").changes
    assert not jailed(f"chmod -R u+w {env.site}").changes
    moved = jailed(f"mv {env.site}/pkg {env.site}/new").changes
    assert not [change for change in moved if "__pycache__" in change.path]
    jailed(f"for f in {env.site}/pkg/sub/__pycache__/*; do echo x > $f; done")
    assert env.imported() == "1 False\n"
    search = f"grep -rl canary {env.site}"
    assert ".pyc" in jailed(search).stdout
    assert jailed(search, keys={"hide": [f"{env.site}/pkg/secret.py"]}).stdout == ""


def test_gc_removes_all_but_what_is_being_written(env):
    env.compile()
    lock = os.open(env.entries()[0], os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    pyjail("gc", "--older-than", "0", check=True)
    os.close(lock)
    assert env.imported() == "1 False\n"
    pyjail("gc", "--older-than", "0", check=True)
    assert env.imported() == "1 True\n"


def test_a_venv_that_has_bytecode_is_left_alone(env):
    compileall.compile_dir(env.site, quiet=2)
    jailed([env.python, "-c", BUSY.replace("0.25", "0.8")], input="", check=True)
    assert not (env.state / "bytecode").exists()


def test_the_size_is_bounded_and_a_batch_is_taken_up(ws, state, monkeypatch):
    monkeypatch.setattr(bytecode, "MAX_BYTES", 20_000)
    entry = bytecode.Entry(str(ws), sys.executable, str(ws))
    os.close(entry.lock())
    entry.add(b"2 420 t /a.py\0ok9 420 t /b.py\0cut", is_last=False)
    assert entry.progress()[0] == "/a.py" and not entry.is_finished()
    entry.add(b"2 420 t /b.py\0ok2 420 t /c.py\0ok", is_last=False)
    assert entry.is_finished()
    assert sorted(os.listdir(f"{entry.tree}/__pycache__")) == ["a.t.pyc", "b.t.pyc"]


def test_a_python_in_the_workspace_compiles_nothing(ws, state):
    made = Venv(ws / ".venv", state)
    shutil.copy(os.path.realpath(sys.executable), ws / made.site.parent.name)
    (made.folder / "pyvenv.cfg").write_text(f"home = {ws}\n")
    jailed([made.python, "-c", BUSY.replace("0.25", "0.8")], input="", check=True)
    assert not (state / "bytecode").exists()
