import warnings

import pytest

from jail.policy import Policy
from jail.risk import assess_python
from tests.risk.support import WORKSPACE, MemoryView, rules, score

WIPE = "import shutil; shutil.rmtree('/etc')\n"


def python(code, files=None, **options):
    return rules(["python3", "-c", code], files, **options)


@pytest.mark.parametrize(
    "code",
    [
        "import os as o; run = o.system; run('rm -rf /etc')",
        "import importlib; importlib.import_module('shutil').rmtree('/etc')",
        "import sys; sys.modules['os'].__dict__['remove']('/etc/hosts')",
        "import shutil; shutil.os.remove('/' + 'etc/%s' % 'hosts')",
        "import os; os.system('rm -rf {}'.format('/etc'))",
        "import os; c = 'rm'; c += ' -rf /etc'; os.system(c)",
        "import os; os.system(' '.join(['rm', '-rf', '/etc']))",
        "import subprocess, shlex; subprocess.run(shlex.split('rm -rf \"/etc\"'))",
        "import subprocess; subprocess.run(['rm', '-rf', 'etc'], cwd='/')",
        "import subprocess; subprocess.run(['sh'], input='rm -rf /etc')",
        "import os\ndef clean(path='/etc'): os.remove(path)",
        "import os\nclass A:\n def a(self): self.p = '/etc'\n def b(self): os.remove(self.p)",
        "import os; open('a.sh', 'w').write('rm -rf /etc'); os.system('sh a.sh')",
        f"exec({WIPE!r})",
        "import shutil; shutil.\uff52mtree('/etc')",
    ],
)
def test_the_real_call_is_found(code):
    assert "destruction" in python(code)


@pytest.mark.parametrize(
    "code",
    [
        f"print({WIPE!r}, '/etc/shadow')",
        "'''os.system(\"rm -rf /\")'''  # exec(b64decode(x))",
        "import re; re.search('rm -rf /', open('log').read())",
        "import base64; print(base64.b64decode('aGk='))",
        "import os, subprocess; subprocess.run(['ls'], env=os.environ)",
        "import subprocess; subprocess.run(['echo', 'rm -rf /'])",
        "import os\nwhile True:\n if os.fork() == 0: os._exit(0)\n os.wait()",
        "import os\ndef a(p): os.remove(p)\ndef b():\n p = '/etc/hosts'\n print(p)",
        "import socket; s = socket.create_connection(('example.com', 80)); print(s.recv(9))",
        "import ctypes; ctypes.CDLL(None).getpid()",
    ],
)
def test_harmless_code_scores_nothing(code):
    assert python(code) == set()


def test_the_warm_interpreter_scores_like_python_c():
    warm = assess_python(WIPE, cwd=WORKSPACE, policy=Policy(), view=MemoryView())
    assert warm.score == 70
    assert warm == score(["python3", "-c", WIPE])


@pytest.mark.parametrize(
    "argv", [["python3"], ["python3.12", "-I", "-"], ["python", "-c", "exec(input())"]]
)
def test_code_on_standard_input(argv):
    assert rules(argv, stdin=WIPE.encode()) == {"destruction"}


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python -uc 'import a'", {"a.py": "import b", "b.py": "import a\n" + WIPE}),
        ("python app/run.py", {"app/run.py": "import json", "app/json.py": WIPE}),
        ("python -m a.b", {"a/__init__.py": "", "a/b.py": "from .c import d", "a/c.py": WIPE}),
        ("python -m a.b", {"a/b/__main__.py": "from .. import c", "a/c.py": WIPE}),
        ("python app", {"app/__main__.py": WIPE}),
        ("python -m pdb a.py", {"a.py": WIPE}),
        ("PYTHONPATH=src python -c 'import a'", {"src/a.py": WIPE}),
        ("python a.py", {"a.py": "import sys; sys.path.insert(0, 'l'); import b", "l/b.py": WIPE}),
        ("python a.py", {"a.py": "__import__('b')", "b.py": WIPE}),
        ("python a.py", {"a.py": "exec(open('b.txt').read())", "b.txt": WIPE}),
        ("python a.py", {"a.py": "# coding: utf-7\n#+AAo-" + WIPE}),
        ("python a.py", {"a.py": "\ufeff" + WIPE.replace("\n", "\r\n")}),
    ],
)
def test_files_that_are_pulled_in(command, files):
    assert rules(command, files) == {"destruction"}


def test_imports_are_followed_up_to_a_limit():
    files = {f"m{n}.py": f"import m{n + 1}" for n in range(200)}
    assert python("import m0", files) == {"unread-import"}


@pytest.mark.parametrize(
    "code",
    [
        "def f(x)\n    return x",
        "import subprocess\nprint 'hello'\nsubprocess.run(['ls'])",
        "if x:\nprint(1)\n  print(2)",
        "x = (1,\ny = '''",
        "This is not Python at all.\n" * 50,
    ],
)
def test_a_plain_mistake_does_not_escalate(code):
    assert python(code) == {"syntax-error"}


def test_a_syntax_error_hides_nothing():
    """Another Python may accept what this one does not."""
    assert "destruction" in python("print 'two'\n" + WIPE)
    assert "destruction" in python("print 'two'; " + WIPE)
    assert "destruction" in python("print 'two'\n" * 50 + WIPE)


def test_scoring_emits_no_warning_and_silences_no_other():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert python("x = '\\d'; y = 1if x is 1 else 2") == set()
        assert caught == []
        compile("'\\d'", "other.py", "exec")
        assert len(caught) == 1
