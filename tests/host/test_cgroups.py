"""Choosing a cgroup, in a tree of plain folders and with a stand-in for busctl."""

import json
import os
import sys

import pytest

from jail.host import cgroups, systemd

LAUNCHER = 4242
BUSCTL = """\
#!{python} -IS
import json, os, sys, time
os.chdir(os.path.dirname(sys.argv[0]))
behaviour, words = open("behaviour").read(), sys.argv[1:]
print(json.dumps(words), file=open("calls", "a"), flush=True)
if behaviour == "stalls":
    time.sleep(300)
elif "get-property" in words:
    print("b true" if behaviour == "says delegated" else "b false")
elif behaviour == "refuses":
    sys.exit("Call failed: Access denied")
elif behaviour == "before 253" and "OOMPolicy" in words:
    sys.exit("Call failed: Cannot set property OOMPolicy, or unknown property.")
else:
    name, _, count, *rest = words[words.index("ssa(sv)a(sa(sv))") + 1 :]
    assert len(rest) == 3 * int(count) + 2  # PIDs takes a fourth word, and an empty array follows
    os.rename("app.slice/next", "app.slice/" + name)
    print('o "/org/freedesktop/systemd1/job/7"')
"""


def make_cgroup(folder, *members):
    """A cgroup v2 folder in which the controllers are on already, since no kernel is behind it."""
    folder.mkdir(parents=True)
    (folder / "cgroup.type").write_text("domain\n")
    (folder / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in members))
    for name in ("cgroup.controllers", "cgroup.subtree_control"):
        (folder / name).write_text("cpu memory pids\n")
    return folder


class Host:
    """A desktop, whose user may write to all of app.slice. The caller runs in `unit`."""

    def __init__(self, folder):
        self.folder = folder
        self.slice = make_cgroup(folder / "app.slice")
        self.unit = self.own = make_cgroup(self.slice / "terminal.scope", os.getpid())
        self.controllers = [""]
        make_cgroup(self.slice / "next", LAUNCHER)
        (folder / "bus").touch()
        (folder / "calls").touch()
        (folder / "busctl").write_text(BUSCTL.format(python=sys.executable))
        (folder / "busctl").chmod(0o755)

    def scope(self):
        return next(self.slice.glob(f"pyjail-{LAUNCHER}-*.scope"), None)

    def folders(self, pid):
        folder = (pid == LAUNCHER and self.scope()) or self.own
        return dict.fromkeys(self.controllers, str(folder))

    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    def choice(self, behaviour="works"):
        (self.folder / "behaviour").write_text(behaviour)
        return cgroups.find(LAUNCHER)["memory"][1]


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(cgroups, "_SYSTEMD_RUNS", str(tmp_path))
    monkeypatch.setattr(cgroups, "_own_folders", host.folders)
    monkeypatch.setattr(systemd, "_SYSTEM_BUS", str(tmp_path / "bus"))
    monkeypatch.setattr(systemd, "_BUSCTL", str(tmp_path / "busctl"))
    monkeypatch.setattr(systemd, "PATIENCE", 60)
    return host


def add_a_stranger(cgroup):
    (cgroup / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")


def test_a_scope_is_preferred_to_a_writable_unit(host):
    assert host.choice() == str(host.scope())
    assert "OOMPolicy" in host.calls()[-1]
    assert not list(host.unit.glob("*/"))


def test_a_scope_is_preferred_to_a_writable_slice_and_takes_one_call(host):
    add_a_stranger(host.unit)
    assert host.choice() == str(host.scope())
    assert len(host.calls()) == 1


def test_systemd_before_253_gives_a_scope(host):
    assert host.choice("before 253") == str(host.scope())
    assert "Delegate" in host.calls()[-1]


def test_a_unit_that_is_marked_as_delegated_is_used_without_asking(host):
    os.setxattr(host.unit, "user.delegate", b"1")
    assert (host.choice(), host.calls()) == (str(host.unit), [])


def test_a_delegated_unit_without_the_mark_is_used(host):
    host.own = make_cgroup(host.unit / "main")
    add_a_stranger(host.own)
    (host.unit / "cgroup.procs").write_text("")
    assert (host.choice("says delegated"), host.scope()) == (str(host.unit), None)


def test_a_full_delegated_unit_does_not_lead_to_the_slice_above(host):
    os.setxattr(host.unit, "user.delegate", b"1")
    add_a_stranger(host.unit)
    assert host.choice() == str(host.scope())


@pytest.mark.parametrize("missing", [None, "bus", "busctl"])
def test_without_a_scope_a_writable_cgroup_is_better_than_none(host, missing):
    if missing:
        (host.folder / missing).unlink()
    assert host.choice("refuses") == str(host.unit)


def test_a_stalled_systemd_is_given_up(host, monkeypatch):
    monkeypatch.setattr(systemd, "PATIENCE", 0.1)
    add_a_stranger(host.unit)
    assert host.choice("stalls") == str(host.slice)


def test_a_host_without_systemd_is_not_asked(host, monkeypatch):
    monkeypatch.setattr(cgroups, "_SYSTEMD_RUNS", str(host.folder / "none"))
    assert (host.choice(), host.calls()) == (str(host.unit), [])


def test_in_cgroup_v1_only_root_asks_for_a_scope(host, monkeypatch):
    host.controllers = ["name=systemd", "memory", "pids"]
    assert (host.choice(), host.calls()) == (str(host.unit), [])
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert host.choice() == str(host.scope())
    assert host.calls()[-1][0] == "--system"


@pytest.mark.parametrize(
    ("cgroup", "unit"),
    [
        ("/c/system.slice/a.service/workers/1", "/c/system.slice/a.service"),
        ("/c/user@1.service/app.slice/a.scope", "/c/user@1.service/app.slice/a.scope"),
        ("/c/user@1.service/by-hand", None),
        ("/c/a.scope/inner.slice/by-hand", None),
        ("/c", None),
    ],
)
def test_the_unit_of_a_cgroup(cgroup, unit):
    assert systemd.unit_folder(cgroup) == unit


@pytest.mark.parametrize(
    ("quotas", "asked", "allowed"),
    [
        ([(-1, 100_000), (-1, 100_000)], 4, 4),
        ([(-1, 100_000), (50_000, 100_000)], 4, 0.5),
        ([(50_000, 100_000), (-1, 100_000)], 4, 0.5),
        ([(-1, 100_000), (50_000, 100_000)], 0.25, 0.25),
        ([(-1, 100_000), (20_000, 30_000)], 1, 0.66666),
        ([(-1, 100_000), (1000, 1_000_000)], 1, None),
        ([(-1, 100_000), (50_000, 100_000)], None, None),
    ],
)
def test_a_v1_quota_stays_within_its_ancestors(tmp_path, quotas, asked, allowed):
    folder = tmp_path
    for quota, period in quotas:
        folder /= "child"
        folder.mkdir()
        (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (folder / "cpu.cfs_period_us").write_text(f"{period}\n")
    assert cgroups.cpus_allowed(asked, {"cpus": (1, str(folder))}) == allowed
    assert cgroups.cpus_allowed(asked, {"cpus": (2, str(folder))}) == asked
    assert cgroups.cpus_allowed(asked, {}) == asked
