"""Choosing a cgroup under a real systemd, which only the guest has."""

import sys

import pytest

from tests.support import bare

pytestmark = pytest.mark.systemd

# Prints the jail's cgroup, and its memory limit after systemd has reloaded.
CALLER = """
import pathlib, subprocess, jail
policy = jail.Policy(runner="jail", memory="64M")
with jail.Popen(["cat"], stdin=jail.PIPE, policy=policy) as process:
    cgroup = pathlib.Path(f"/proc/{process.pid}/cgroup").read_text().strip()[3:]
    subprocess.run(["systemctl", "--user", "daemon-reload"], check=True)
    print(cgroup, pathlib.Path(f"/sys/fs/cgroup{cgroup}/memory.max").read_text())
"""


@pytest.mark.parametrize(("delegate", "unit"), [("yes", "caller-yes.scope"), ("no", "pyjail-")])
def test_the_jail_is_in_a_delegated_unit_and_its_limit_outlasts_a_reload(ws, delegate, unit):
    scope = ["--user", "--scope", f"--unit=caller-{delegate}", f"--property=Delegate={delegate}"]
    done = bare(["systemd-run", *scope, sys.executable, "-c", CALLER])
    assert done.returncode == 0, done.stderr
    cgroup, limit = done.stdout.split()
    assert cgroup.split("/")[-2].startswith(unit), cgroup
    assert int(limit) == 64 << 20
