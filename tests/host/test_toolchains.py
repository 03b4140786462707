"""The caller's toolchains work, and show nothing else of home."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import bare, jailed

PROBE = "import sys, marker; print(sys.prefix, marker.__file__)"
SYSTEM_PATH = "/usr/bin:/bin"


@pytest.fixture
def home(tmp_path, monkeypatch, ws):
    folder = tmp_path / "home"
    folder.mkdir(0o700)
    (folder / "diary").write_text("canary")
    monkeypatch.setenv("HOME", str(folder))
    for name in ("PYENV_ROOT", "PYENV_VERSION", "XDG_DATA_HOME", "RUSTUP_HOME", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    return folder


def on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), SYSTEM_PATH]))


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def install_python(prefix):
    """A Python laid out as pyenv and uv do: the system's binary, with its library by a link."""
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath("/usr/bin/python3"), prefix / "bin/python")
    library = Path(bare("/usr/bin/python3 -c 'import os; print(os.__file__)'").stdout).parent
    own = prefix / "lib" / library.name
    own.mkdir(parents=True)
    for entry in library.iterdir():
        (own / entry.name).symlink_to(entry)
    (own / "marker.py").touch()
    return prefix / "bin/python"


def add_marker(python):
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    (Path(bare([python, "-c", code]).stdout.strip()) / "marker.py").touch()


def assert_same_as_outside(home, name="python", probe=PROBE):
    expected = bare([name, "-c", probe], check=True).stdout
    assert jailed([name, "-c", probe]).stdout == expected
    assert jailed(f"{name} -c '{probe}'; cat {home}/diary").stdout == expected


def test_venv(home, monkeypatch):
    bare([sys.executable, "-m", "venv", "--without-pip", home / "project"], check=True)
    add_marker(home / "project/bin/python")
    (home / "project/pip.conf").write_text("canary")
    on_path(monkeypatch, home / "project/bin")
    assert_same_as_outside(home)
    assert jailed(f"cat {home}/project/pip.conf").stdout == ""


@pytest.mark.parametrize("activated", [False, True])
def test_a_uv_venv_in_the_workspace_finds_its_python(home, ws, monkeypatch, activated):
    base = install_python(home / ".local/share/uv/python/cpython-3-linux")
    uv = [sys.executable, "-m", "uv", "--offline", "--no-cache"]
    bare([*uv, "venv", "--python", base, ws / ".venv"], check=True)
    add_marker(ws / ".venv/bin/python")
    on_path(monkeypatch, *[ws / ".venv/bin"] * activated)
    assert_same_as_outside(home, "python" if activated else ".venv/bin/python")


def test_pyenv_shim(home, monkeypatch):
    root = home / ".pyenv"
    install_python(root / "versions/3.x")
    (root / "version").write_text("3.x")
    script(root / "libexec/pyenv", f'exec "{root}/versions/$(cat {root}/version)/bin/$@"')
    script(root / "shims/python", f'exec {root}/libexec/pyenv python "$@"')
    on_path(monkeypatch, root / "shims")
    assert_same_as_outside(home)


def test_conda(home, monkeypatch):
    prefix = os.environ["PYJAIL_TEST_CONDA"]
    on_path(monkeypatch, f"{prefix}/bin")
    assert_same_as_outside(home, probe="import sys, ssl, sqlite3; print(sys.prefix, ssl.__file__)")


def test_every_hop_of_a_symlink_is_followed(home, monkeypatch):
    python = install_python(home / "opt/python-3.x")
    (home / "opt/current").symlink_to("python-3.x")
    (home / "bin").mkdir()
    (home / "bin/python").symlink_to(home / "opt/current/bin" / python.name)
    on_path(monkeypatch, home / "bin")
    assert_same_as_outside(home)


def test_nvm_and_rustup_layouts(home, monkeypatch):
    node = home / ".nvm/versions/node/v1"
    script(node / "lib/node_modules/npm/cli", "echo npm")
    script(node / "bin/node", "true")
    (node / "bin/npm").symlink_to("../lib/node_modules/npm/cli")
    script(home / ".rustup/toolchains/stable/bin/cargo", "echo cargo")
    script(home / ".cargo/bin/rustup", "exec ~/.rustup/toolchains/stable/bin/cargo")
    (home / ".cargo/bin/cargo").symlink_to("rustup")
    (home / ".cargo/credentials.toml").write_text("canary")
    on_path(monkeypatch, node / "bin", home / ".cargo/bin")
    probe = "npm; cargo; cat ~/.cargo/credentials.toml ~/diary"
    assert bare(probe).stdout == "npm\ncargo\ncanarycanary"
    assert jailed(probe).stdout == "npm\ncargo\n"


def test_bin_on_path_does_not_show_home_and_neither_does_home_on_path(home, monkeypatch):
    script(home / "bin/tool", "echo tool")
    (home / "lib/python3.11").mkdir(parents=True)
    (home / "pyvenv.cfg").touch()
    on_path(monkeypatch, home / "bin", home, home.parent, "/", ".")
    assert jailed("tool; ls ~").stdout == "tool\nbin\n"


def test_a_toolchain_installed_later_is_found(home, monkeypatch):
    on_path(monkeypatch, home / "later/bin")
    for _ in range(3):
        assert jailed("tool").returncode == 127
    script(home / "later/bin/tool", "echo tool")
    assert jailed("tool").stdout == "tool\n"


def test_the_workspace_and_the_command_cannot_choose_a_host_path(home, ws, monkeypatch):
    python = install_python(home / "private")
    (ws / ".venv/bin").mkdir(parents=True)
    (ws / ".venv/pyvenv.cfg").write_text(f"home = {python.parent}\n")
    (ws / ".venv/bin/python").symlink_to(python)
    (ws / "tools").symlink_to(python.parent)
    on_path(monkeypatch, ws / ".venv/bin", ws / "tools")
    assert jailed(["ls", python]).returncode == 2
    for program in (python, ".venv/bin/python"):
        with pytest.raises(FileNotFoundError):
            jailed([program, "-V"])


def test_user_installs_do_not_show_the_rest_of_dot_local(home, monkeypatch):
    script(home / ".local/bin/tool", "ls ~/.local/lib/python3.11")
    (home / ".local/lib/python3.11/site-packages").mkdir(parents=True)
    (home / ".local/share").mkdir()
    (home / ".local/share/history").write_text("canary")
    on_path(monkeypatch, home / ".local/bin")
    assert jailed("tool; cat ~/.local/share/history").stdout == "site-packages\n"
