"""Real clients in a real jail, with no settings of their own."""

import subprocess
import sys
import zipfile

import pytest

from tests.gateway import servers
from tests.gateway.conftest import found

JAVA = """
public class Get {
    public static void main(String[] args) throws Exception {
        var address = java.net.URI.create(args[0]).toURL();
        address.openStream().transferTo(System.out);
    }
}
"""
PYTHON = [sys.executable, "-c"]
CLIENTS = {
    "curl": ["curl", "-fsS"],
    "urllib": [*PYTHON, "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read())"],
    "requests": [*PYTHON, "import sys, requests; print(requests.get(sys.argv[1]).text)"],
    "node": ["node", "-e", "fetch(process.argv[1]).then(r => r.text()).then(console.log)"],
    "java": ["java", "-XX:TieredStopAtLevel=1", "Get.java"],
}

# With allow_hosts the client meets the server's certificate; with http, the gateway's.
either_way = pytest.mark.parametrize("key", ["allow_hosts", "http"])


@pytest.fixture
def site(cleanup, world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return cleanup.enter_context(servers.Web(world.context_for("api.test"), folder))


@either_way
@pytest.mark.parametrize("client", CLIENTS)
def test_https(run, secure, tmp_path, client, key):
    (tmp_path / "Get.java").write_text(JAVA)
    host = f"api.test:{secure.port}"
    done = run([*CLIENTS[client], f"https://{host}/hello"], **{key: [host]})
    assert (done.returncode, done.stderr) == (0, "")
    assert '"path": "/hello"' in done.stdout
    assert [event for event in done.receipt.events if not event.allowed] == []


@pytest.mark.parametrize("client", ["curl", "urllib", "node"])
def test_an_unlisted_host_fails_and_is_named(run, client, resolver):
    done = run([*CLIENTS[client], "https://other.test/"], allow_hosts=["api.test"])
    assert done.returncode != 0
    assert {(e.target, e.allowed) for e in found(done, "dns")} == {("other.test", False)}
    assert resolver.asked == []


@either_way
def test_pip(run, site, key):
    (site.folder / "tiny").mkdir()
    with zipfile.ZipFile(site.folder / "tiny/tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        info = "tiny-1.0.dist-info/"
        wheel.writestr(info + "METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(info + "RECORD", "")
    host = f"api.test:{site.port}"
    script = f'"$0" -m pip install -q --index-url https://{host}/ -t lib tiny && "$0" lib/tiny.py'
    quiet = ["PIP_CONFIG_FILE=/dev/null", "PIP_DISABLE_PIP_VERSION_CHECK=1"]
    done = run(["sh", "-c", script, sys.executable], env=quiet, **{key: [host]})
    assert done.stdout == "installed\n", done.stderr


@either_way
def test_git(run, site, key):
    script = """git init -q repo && cd repo && echo cloned > file && git add file &&
        git -c user.name=test -c user.email=test@example.com commit -qm one &&
        git update-server-info"""
    subprocess.run(script, shell=True, cwd=site.folder, check=True)
    host = f"api.test:{site.port}"
    done = run(f"git clone -q https://{host}/repo/.git copy && cat copy/file", **{key: [host]})
    assert done.stdout == "cloned\n", done.stderr


@pytest.mark.core
@pytest.mark.guest
def test_a_raw_tcp_client(run, serve):
    port = serve(servers.echo).port
    script = f"exec 3<>/dev/tcp/api.test/{port}; echo ping >&3; head -1 <&3"
    assert run(["bash", "-c", script], allow_hosts=[f"api.test:{port}"]).stdout == "ping\n"


def test_a_bare_address_fails_and_is_named(run):
    # Only after seeing that the jail has nothing but loopback, so no packet can leave.
    script = "[ $(grep -c : /proc/net/dev) = 1 ] && curl -sS http://192.0.2.7/"
    done = run(script, allow_hosts=["api.test"])
    assert done.returncode == 7
    assert [(e.target, e.allowed) for e in found(done, "connect")] == [("192.0.2.7:80", False)]


def test_localhost_by_every_name(run, web):
    urls = [f"http://{host}:{web.port}/" for host in ("localhost", "127.0.0.1", "[::1]")]
    assert run(["curl", "-fsS", *urls], allow_hosts=[f"localhost:{web.port}"]).returncode == 0
    assert len(web.seen) == 3


@pytest.mark.guest
def test_a_wrong_port_fails_and_is_named(run, web):
    done = run(["curl", "-sS", f"http://api.test:{web.port}/"], allow_hosts=["api.test"])
    assert (done.returncode, web.connections) == (7, 0)
    assert [(e.target, e.allowed) for e in found(done, "connect")] == [
        (f"api.test:{web.port}", False)
    ]
