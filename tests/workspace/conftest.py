import itertools
import os
import subprocess
import tempfile
import time

import pytest

from jail.host.removal import remove_tree
from jail.workspace import changes
from jail.workspace.copy import copy_tree
from jail.workspace.layer import Layer, list_changes
from tests.workspace.trees import SEED, sh

MOUNT = 'set -e; mount -t tmpfs -o "size=$2,strictatime" none "$1"; cd "$1"; '
OVERLAY = (
    "mkdir upper work merged; exec 3<$3;"
    " mount -t overlay -o lowerdir=/proc/self/fd/3,upperdir=upper,workdir=work,userxattr o merged;"
    ' cd merged; sh -ec "$4"; '
)


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("PYJAIL_HOME", str(tmp_path / "state"))
    yield tmp_path / "state"
    # pytest's own clean-up cannot cope with trees this deep.
    remove_tree(str(tmp_path))


@pytest.fixture
def host(tmp_path):
    (folder := tmp_path / "host").mkdir()
    sh(folder, SEED)
    return folder


@pytest.fixture
def tmpfs(tmp_path):
    """Gives descriptors of tmpfs mounts that exist nowhere in our mount namespace."""
    fds = []

    def mount(size="64m", then="", *arguments):
        (point := tmp_path / f"mount{len(fds)}").mkdir()
        script = MOUNT + then + "echo ready; read _ || true"
        command = ["unshare", "-Urm", "sh", "-c", script, "-", point, size, *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"ready\n"
            fds.append(os.open(f"/proc/{holder.pid}/root{point}", os.O_RDONLY))
        return fds[-1]

    yield mount
    for fd in fds:
        os.close(fd)


@pytest.fixture
def make_layer(host, tmpfs, tmp_path):
    """Runs a shell script over the host's folder, in a real overlay or a real copy."""
    fds = []

    def open_folder(path, parent=None):
        fds.append(os.open(path, os.O_PATH, dir_fd=parent))
        return fds[-1]

    def make(script, mode="copy", masked=()):
        started, masked = time.time_ns(), frozenset(masked)
        if mode == "overlay":
            upper = open_folder("upper", tmpfs("64m", OVERLAY, host, script))
            return Layer(upper, str(host), masked, started)
        fd = tmpfs() if mode == "copy on tmpfs" else open_folder(tempfile.mkdtemp(dir=tmp_path))
        manifest = copy_tree(str(host), fd, masked=masked, owner=None)
        sh(fd, script)
        return Layer(fd, str(host), masked, started, manifest)

    yield make
    for fd in fds:
        os.close(fd)


@pytest.fixture
def run(make_layer):
    """Gives the kept changes of a script. The runs are called run0, run1 and so on."""
    numbers = itertools.count()

    def run(script, mode="copy", masked=()):
        layer = make_layer(script, mode, masked)
        return changes.keep(layer, list_changes(layer), f"run{next(numbers)}")

    return run
