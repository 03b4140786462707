import json
import marshal
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jail import seccomp
from jail.host import cache
from jail.seccomp import compiler, library
from tests.seccomp.model import entry, profile

ROOT = Path(__file__).parents[2]
LOAD = "from jail import seccomp; seccomp.load('default', deny_setid=True)"


def python(code, cwd=ROOT):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


def load_anew(name="default", deny_setid=False, watch=False):
    seccomp._loaded.clear()
    return seccomp.load(name, deny_setid=deny_setid, watch=watch)


@pytest.fixture
def compilations(monkeypatch):
    seen, real = [], compiler.compile_table
    monkeypatch.setattr(compiler, "compile_table", lambda *a, **k: seen.append(1) or real(*a, **k))
    return seen


def test_hit_imports_nothing_heavy():
    code = f"import sys; old = set(sys.modules); {LOAD}; seccomp.call_name(0)"
    code += "; print(*set(sys.modules) - old)"
    assert "pyseccomp" in python(code).stdout.split()
    imported = set(python(code).stdout.split())
    assert "jail.host.cache" in imported
    assert {name for name in imported if not name.startswith("jail")} <= {"__future__", "errno"}


def test_each_option_has_its_entry(compilations):
    requests = [(n, d, w) for n in seccomp.BUILTIN for d in (False, True) for w in (False, True)]
    first = [load_anew(*request) for request in requests]
    assert [load_anew(*request) for request in requests] == first
    assert len({found.program for found in first}) == len(compilations) == 8
    assert marshal.loads(marshal.dumps(vars(first[-1]))) == vars(first[-1])


def test_edit_is_noticed_even_with_the_same_size_and_time(write):
    path = Path(write(profile("ALLOW", entry("getuid", "ERRNO"))))
    before, status = seccomp.load(str(path), deny_setid=False), path.stat()
    assert seccomp.load(str(path), deny_setid=False) is before
    assert not before.builtin
    path.write_text(json.dumps(profile("ALLOW", entry("getgid", "ERRNO"))))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = seccomp.load(str(path), deny_setid=False)
    assert [seccomp.call_name(n) for n in after.errnos.keys() - before.errnos.keys()] == ["getgid"]


def test_damaged_or_foreign_entry_is_replaced(cache_folder, compilations):
    load_anew("strict")
    [file] = cache_folder.iterdir()
    another = file.read_bytes()
    file.unlink()
    good = load_anew()
    [file] = cache_folder.iterdir()
    whole = file.read_bytes()
    at = whole.index(good.program) + 20
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    later = whole.replace(cache.MAGIC, b"pyjail cache 9\n")
    for damaged in (b"", whole[:20], whole[:-1], whole + b"\0", flipped, later, another):
        file.write_bytes(damaged)
        compilations.clear()
        assert load_anew() == load_anew() == good
        assert len(compilations) == 1


def test_upgrades_recompile(tmp_path, monkeypatch, compilations):
    stand_in = tmp_path / "libseccomp.so"
    stand_in.write_text("old")
    monkeypatch.setattr(library, "path", lambda: str(stand_in))
    assert load_anew() == load_anew()
    stand_in.write_text("newer")
    assert load_anew() == load_anew()
    monkeypatch.setattr(seccomp, "_COMPILER", ["another"])
    assert load_anew() == load_anew()
    assert len(compilations) == 3


def test_unusable_state_folder_only_costs_time(tmp_path, monkeypatch):
    good = load_anew()
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYJAIL_HOME", str(tmp_path / "file" / "state"))
    assert load_anew() == good


def test_cache_is_bounded(cache_folder, monkeypatch, write):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for serial in range(5):
        load_anew(write(profile("ALLOW", comment=str(serial))))
    assert len(list(cache_folder.iterdir())) == 3


def test_call_names():
    names = [seccomp.call_name(number) for number in (425, 467, 423, 9999, -1)]
    assert names == "io_uring_setup open_tree_attr syscall_423 syscall_9999 syscall_-1".split()


def test_profiles_are_found_in_an_installed_package(tmp_path):
    shutil.copytree(ROOT / "jail", tmp_path / "jail", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "seccomp_profiles", tmp_path / "jail" / "seccomp_profiles")
    done = python(f"{LOAD}; print(seccomp.__file__)", cwd=tmp_path)
    assert done.stdout.startswith(str(tmp_path)), done.stderr


def test_missing_libseccomp_names_the_package():
    hide = "import ctypes.util as u; f = u.find_library; "
    hide += "u.find_library = lambda name: None if name == 'seccomp' else f(name); "
    last_line = python(hide + LOAD).stderr.splitlines()[-1]
    assert "UnavailableError" in last_line
    assert "apt install libseccomp2" in last_line
