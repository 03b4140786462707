"""Nothing that lies in a workspace is imported or started on the host."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import bare, python

OTHERS = "tree_sitter tree_sitter_bash pyseccomp psutil h11 cryptography click pathspec dulwich org"
NAMES = [*sys.stdlib_module_names, *OTHERS.split(), "bcrypt", "cffi", "_cffi_backend", "mine"]
USE = """
import jail
policy = jail.Policy(allow_hosts=["example.com"], hide=["*.pem"], audit="full", workspace=WS)
done = jail.run("echo a | tee new", shell=True, capture_output=True, text=True, policy=policy)
assert done.stdout == "a\\n" and "+a" in done.changes.diff()
with jail.Sandbox(policy=jail.Policy(workspace=WS)) as box:
    box.write_file("other", "b")
    box.snapshot()
with jail.Interpreter(["copy"], policy=jail.Policy(workspace=WS)) as warm:
    assert warm.run("pass").returncode == 0
import mine
"""


@pytest.fixture
def ran(ws, outside):
    """Fills the workspace with modules, and tells which of them have run on the host."""
    for name in NAMES:
        (ws / f"{name}.py").write_text(f"open('{outside}/{name}', 'w').close()\n")
    return lambda: sorted(path.name for path in outside.iterdir())


@pytest.mark.parametrize("way", ["current folder", "script", "PYTHONPATH", "thread"])
def test_only_the_callers_own_import_comes_from_the_workspace(ws, ran, tmp_path, way):
    code = f"WS = {str(ws)!r}\n{USE}"
    if way == "script":
        (ws / "script.py").write_text(code)
        done = bare([sys.executable, ws / "script.py"], cwd=tmp_path)
    elif way == "PYTHONPATH":
        for name in ("encodings", *bare(python("import sys; print(*sys.modules)")).stdout.split()):
            (ws / f"{name}.py").unlink(missing_ok=True)  # Python itself loads these, as it starts
        done = bare(python(code), cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ws)})
    elif way == "thread":
        start = "import _thread, sys; lock = _thread.allocate_lock(); lock.acquire()\n"
        work = "def work():\n  try: exec(sys.argv[1], {})\n  finally: lock.release()\n"
        done = bare(
            python(f"{start}{work}_thread.start_new_thread(work, ()); lock.acquire()", code)
        )
    else:
        done = bare(python(code))
    assert (done.returncode, ran()) == (0, ["mine"]), done.stderr


@pytest.mark.parametrize("keys", ['changes="apply"', 'workspace_mode="direct"'])
def test_a_module_that_a_jail_wrote_is_not_imported(ws, outside, keys):
    write = f"open('tree_sitter.py', 'w').write(\"open('{outside}/ran', 'w')\")"
    code = f"""
import jail, sys
jail.run([sys.executable, "-c", {write!r}], policy=jail.Policy(runner="jail", {keys}), check=True)
jail.run("true | true", shell=True, check=True)
"""
    done = bare(python(code))
    assert (done.returncode, list(outside.iterdir())) == (0, []), done.stderr
    bare(python("import tree_sitter"))
    assert (outside / "ran").exists()


def test_a_callback_imports_from_the_callers_folder(ws):
    (ws / "mine.py").write_text("ANSWER = 'mine'")
    code = """
import jail
def ask(args, stdin):
    import mine
    return mine.ANSWER
jail.run(["ask"], policy=jail.Policy(tools={"ask": ask}))
"""
    assert bare(python(code)).stdout == "mine"


def test_the_command_ignores_a_pythonpath_into_the_workspace(ws, ran):
    for name in ("encodings", *bare(python("import sys; print(*sys.modules)")).stdout.split()):
        (ws / f"{name}.py").unlink(missing_ok=True)
    command = [Path(sys.executable).with_name("pyjail"), "batch", "-"]
    job = json.dumps({"id": 1, "shell": "echo a | cat"})
    done = bare(command, input=job, env=os.environ | {"PYTHONPATH": str(ws)})
    assert (done.returncode, ran()) == (0, []), done.stderr


@pytest.mark.parametrize("by", ["a venv in the workspace", "PYTHONPATH"])
def test_dependencies_are_found_where_they_were_installed(ws, by):
    import click

    import jail

    packages, home = Path(click.__file__).parent.parent, Path(jail.__file__).parent.parent
    assert bare([sys.executable, "-m", "venv", "--without-pip", ".venv"]).returncode == 0
    env = dict(os.environ)
    if by == "PYTHONPATH":
        env["PYTHONPATH"] = f"{home}:{packages}"
    else:
        [inside] = ws.glob(".venv/lib/*/site-packages")
        for entry in packages.iterdir():
            (inside / entry.name).symlink_to(entry)
    (ws / "tree_sitter.py").write_text("raise SystemExit('from the workspace')")
    code = "import jail; jail.run('echo a | cat', shell=True)"
    done = bare([ws / ".venv/bin/python", "-c", code], env=env)
    assert done.stdout == "a\n", done.stderr


def test_an_interpreter_is_not_looked_up_in_the_workspace(ws, outside):
    (ws / "bin").mkdir()
    (ws / "bin/python3").write_text(f'#!/bin/sh\n: > {outside}/ran\nexec {sys.executable} "$@"\n')
    (ws / "bin/python3").chmod(0o755)
    env = os.environ | {"PATH": f"{ws}/bin:bin:{os.environ['PATH']}"}
    done = bare(python("import jail; jail.Interpreter(python='python3').close()"), env=env)
    assert (done.returncode, list(outside.iterdir())) == (0, []), done.stderr
    bare("python3 -V", env=env)
    assert (outside / "ran").exists()
