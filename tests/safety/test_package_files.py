"""What packages put in /etc, /var/lib and /opt is shown, and nothing else there.

Each test mounts a stand-in host over those folders, in a mount namespace of its own.
"""

import base64
import gzip
import hashlib
import os
import shutil

import pytest

from tests.support import bare, jailed, with_own_mounts

SHIPPED = {
    "etc/tool/tool.conf": "packaged",
    "etc/tool/two words.conf": "packaged",
    "etc/tool/edited.conf": "packaged",
    "etc/tool/upgraded.conf": "packaged",
    "etc/tool/locked.conf": "canary",
    "etc/java-99/net.properties": "timeout=1\n",
    "var/lib/tool/table": "packaged",
    "opt/acme/app/run": "packaged",
    "opt/acme/app/app.conf": "packaged",
}
WRITTEN = {
    "etc/tool/edited.conf": "canary",
    "etc/tool/upgraded.conf": "canary",
    "etc/tool/upgraded.conf.rpmnew": "packaged",
    "etc/tool/local.conf": "canary",
    "etc/java-99/net.properties": "timeout=2\nhttp.proxyPassword=canary\n",
    "etc/java-99/notes": "canary",
    "etc/site.conf": "canary",
    "var/lib/tool/database": "canary",
    "var/lib/service/database": "canary",
    "opt/acme/app/app.conf": "canary",
    "opt/acme/app/.env": "canary",
    "opt/acme/data/rows": "canary",
    "opt/other/notes": "canary",
}
SEARCH = "grep -Rls canary /etc/ /var/lib/ /opt/"


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def digests(algorithm):
    return {path: hashlib.new(algorithm, text.encode()) for path, text in SHIPPED.items()}


def dpkg():
    sums = {path: digest.hexdigest() for path, digest in digests("md5").items()}
    conffiles = "".join(f" /{p} {d}\n" for p, d in sums.items() if p.startswith("etc"))
    others = "".join(f"{d}  {p}\n" for p, d in sums.items() if not p.startswith("etc"))
    return {
        "var/lib/dpkg/status": f"Package: tool\nConffiles:\n{conffiles}",
        "var/lib/dpkg/info/tool.md5sums": others,
    }


def pacman():
    lines = [
        "./{} time=1.0 size=8 \\\n  sha256digest={}\n".format(
            path.replace(" ", r"\040"), d.hexdigest()
        )
        for path, d in digests("sha256").items()
    ]
    return {
        "var/lib/pacman/local/tool-1-1/mtree": gzip.compress("".join(lines).encode()),
        "var/lib/pacman/local/damaged-1-1/mtree": b"\x1f\x8b\x08",
    }


def apk():
    lines = [
        "F:{}\nR:{}\nZ:Q1{}\n".format(*os.path.split(path), base64.b64encode(d.digest()).decode())
        for path, d in digests("sha1").items()
    ]
    return {"apk/apk/db/installed": "P:tool\n" + "".join(lines)}


class Host:
    def __init__(self, top):
        self.top = top
        write(top, SHIPPED)
        write(top, WRITTEN)
        (top / "etc/tool/locked.conf").chmod(0o600)
        (top / "etc/tool/enabled.conf").symlink_to("tool.conf")
        (top / "etc/tool/site.conf").symlink_to("../site.conf")
        for name in ("work", "usr/local/bin", "apk"):
            (top / name).mkdir(parents=True)
        for name in ("passwd", "group", "ld.so.cache"):
            shutil.copy(f"/etc/{name}", top / "etc")

    def run(self, script):
        places = "etc var/lib opt usr/local/bin"
        mounts = f"for p in {places}; do mount --bind {self.top}/$p /$p; done\n"
        if (self.top / "apk/apk").exists():
            mounts += f"mount -t overlay -o lowerdir={self.top}/apk:/lib/ none /lib/\n"
        done = with_own_mounts(
            f"{mounts}export PYJAIL_HOME={self.top}/state\n{script}", cwd=self.top / "work"
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def host(tmp_path, state):
    shutil.copytree(state, tmp_path / "host/state")
    return Host(tmp_path / "host")


@pytest.mark.parametrize("records", [dpkg, pacman, apk])
def test_only_what_a_package_shipped_is_shown(host, records):
    write(host.top, records())
    assert (
        len(bare(["grep", "-Rl", "canary", "etc", "var", "opt"], cwd=host.top).stdout.split()) > 12
    )
    shown = "tool.conf two*.conf upgraded.conf enabled.conf /var/lib/tool/table /opt/acme/app/run"
    probe = f"{SEARCH}; cd /etc/tool; cat {shown} /etc/java-99/net.properties"
    assert host.run(f"$J -- sh -c '{probe}'") == "packaged" * 6 + "timeout=2\n"


def test_with_no_state_folder(host):
    write(host.top, dpkg() | {"state/packages": "a file in the folder's way"})
    assert host.run(f"$J -- sh -c '{SEARCH}; cat /etc/tool/enabled.conf'") == "packaged"


def test_the_landlock_runner_shows_the_same_originals(host):
    write(host.top, dpkg())
    canaries = " ".join(f"/{path}" for path in WRITTEN)
    probe = f"grep -ls canary {canaries}; cat /etc/tool/enabled.conf /opt/acme/app/run"
    assert host.run(f"$J --runner landlock -- sh -c '{probe}'") == "packaged" * 2


def test_later_edits_are_noticed(host):
    write(host.top, dpkg())
    script = f"""$J -- cat /etc/tool/tool.conf
        echo canary | tee /etc/tool/tool.conf /opt/acme/app/new >/dev/null
        $J -- sh -c '{SEARCH}; test ! -e /etc/tool/tool.conf'"""
    assert host.run(script) == "packaged"


def test_a_generated_file_loses_its_password(host):
    text = "port = 1\npassword = canary\n"
    record = f"{hashlib.md5(text.encode()).hexdigest()}  /etc/tool/db.ini\n"
    write(host.top, dpkg() | {"etc/tool/db.ini": text, "var/lib/ucf/hashfile": record})
    assert host.run("$J -- cat /etc/tool/db.ini") == "port = 1\n"


def test_grants_among_packaged_files(host):
    write(host.top, dpkg() | {"etc/tool/.env": "canary", "elsewhere": "linked"})
    (host.top / "etc/link").symlink_to(host.top / "elsewhere")
    script = """$J --read /etc/link --read /etc/tool/site.conf --read /var/lib/tool/database -- \\
            cat /etc/link /etc/tool/site.conf /etc/tool/tool.conf /var/lib/tool/database
        $J --read /etc --read /opt -- cat /etc/tool/.env /opt/acme/app/.env"""
    assert host.run(script) == "linkedcanarypackagedcanary"


def test_a_command_that_links_into_opt(host):
    files = {
        "bin/app": "#!/bin/sh\ncat /opt/app/lib/text",
        "lib/text": "ran",
        "data/rows": "canary",
    }
    write(host.top / "opt/app-1", files | {"conf/app.ini": "token = canary", ".env": "canary"})
    (host.top / "opt/app-1/bin/app").chmod(0o755)
    (host.top / "opt/app").symlink_to("app-1")
    (host.top / "usr/local/bin/app").symlink_to("/opt/app/bin/app")
    assert host.run("$J -- sh -c 'grep -Rls canary /opt/; app'") == "ran"


def test_links_into_a_store_as_on_nixos(host):
    write(host.top, {"usr/local/bin/store/etc/zshrc": "stored"})
    (host.top / "etc/static").symlink_to("/usr/local/bin/store/etc")
    (host.top / "etc/zshrc").symlink_to("/etc/static/zshrc")
    assert host.run("$J -- cat /etc/zshrc /etc/static/zshrc") == "stored" * 2


def test_the_machine_id_is_made_up():
    inside = jailed("cat /etc/machine-id").stdout
    assert len(bytes.fromhex(inside)) == 16
    assert inside != bare("cat /etc/machine-id").stdout
