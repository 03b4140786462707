"""What only a kernel of our own can show."""

import json
import os
import shutil
import sys

import pytest

import jail
from jail.kernel import landlock
from tests.support import IS_ROOT, PYJAIL, bare, python

pytestmark = pytest.mark.guest_only
ORDINARY = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]


def test_the_landlock_runner_confines_or_refuses_this_kernel(ws, outside):
    (canary := outside / "canary").write_text("secret")
    command = ["sh", "-c", f"chmod 0 {canary}; cat {canary}; kill -0 {os.getpid()} || echo held"]
    policy = jail.Policy(runner="landlock")
    if landlock.abi() < 3:
        with pytest.raises(jail.UnavailableError, match=r"use Linux 6\.2 or later"):
            jail.run(command, policy=policy)
    else:
        assert jail.run(command, policy=policy, capture_output=True).stdout == b"held\n"
        assert canary.stat().st_mode & 0o400


def refusal_for_an_ordinary_user(*prefix):
    home = ["env", "HOME=/", "PYJAIL_HOME=/var/tmp/ordinary"]
    done = bare([*ORDINARY, *home, *prefix, *PYJAIL, "exec", "--", "true"], cwd="/")
    assert done.returncode == 125
    return done.stderr


if IS_ROOT:

    def test_debians_switch_is_named():
        switch = "/proc/sys/kernel/unprivileged_userns_clone"
        bare(f"echo 0 >{switch}", check=True)
        try:
            said = refusal_for_an_ordinary_user()
        finally:
            bare(f"echo 1 >{switch}", check=True)
        assert "sudo sysctl -w kernel.unprivileged_userns_clone=1" in said

    def load_profile(text):
        done = bare(["apparmor_parser", "--replace", "--skip-cache"], input=text)
        assert done.returncode == 0, done.stderr

    @pytest.mark.docker  # that guest has AppArmor's tools
    def test_apparmor_is_named_when_the_step_after_unshare_fails():
        """Ubuntu moves a process into a profile like this one when it makes a user namespace."""
        load_profile(
            "profile unprivileged_userns flags=(attach_disconnected)"
            " { file, unix, network, signal, ptrace, deny capability, }"
        )
        said = refusal_for_an_ordinary_user("aa-exec", "-p", "unprivileged_userns", "--")
        assert "AppArmor restricts unprivileged user namespaces; install the profile" in said

    @pytest.mark.docker
    def test_the_suggested_profile_covers_the_launcher_and_no_other_python(ws, tmp_path):
        script = tmp_path / "pyjail"
        script.write_text(
            f"""#!{sys.executable}
import json
from jail.host import restrictions
from jail.runners.helpers import Launcher
launchers = Launcher(fork=True), Launcher()
[launcher.await_start() for launcher in launchers]
labels = [open(f"/proc/{{launcher.pid}}/attr/apparmor/current").read() for launcher in launchers]
print(json.dumps([restrictions.apparmor_recipe()[2], labels]))
"""
        )
        script.chmod(0o755)
        profile, _ = json.loads(bare([script]).stdout)
        load_profile(profile.replace("userns,", ""))  # a rule that this parser is too old for
        assert json.loads(bare([script]).stdout)[1] == ["pyjail (unconfined)\n"] * 2
        label = python("print(open('/proc/self/attr/apparmor/current').read().strip())")
        assert bare(label).stdout == "unconfined\n"
        entered = bare([shutil.which("aa-exec"), "-p", "pyjail", "--", *label])
        assert entered.stdout == "pyjail (unconfined)\n"
