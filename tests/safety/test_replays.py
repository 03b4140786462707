"""A replay acts on nothing outside its jail, unless it is asked to."""

import http.server
import json
import socket
import threading

import pytest

from tests.support import jailed, pyjail, python

pytestmark = pytest.mark.usefixtures("ws", "state")


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            made.seen.append(self.path)
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.seen = []
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


@pytest.mark.parametrize("way", ["allow_hosts", "host", "sandbox"])
def test_a_request_is_sent_again_only_when_asked_for(server, way):
    host = f"localhost:{server.server_port}"
    flags = ["--network", "host"] if way == "host" else ["--allow-host", host]
    flags += ["--sandbox", "s"] if way == "sandbox" else []
    curl = "curl", "-s", "-X", "POST", f"http://{host}/charge"
    done = pyjail("exec", "--runner", "jail", *flags, "--", *curl)
    assert done.returncode == 0, done.stderr
    assert "--online" in pyjail("replay").stdout
    assert pyjail("replay", "--offline").returncode == 1
    assert server.seen == ["/charge"]
    pyjail("replay", "--online")
    assert server.seen == ["/charge"] * 2


@pytest.mark.parametrize("flags", [(), ("--online",)])
def test_no_tool_runs_and_nothing_is_written(ws, outside, flags):
    tools = {"note": {"command": ["/bin/sh", "-c", f"echo x >> {outside}/tool"]}}
    keys = {"tools": tools, "write": [outside], "changes": "apply", "audit": "full"}
    jailed(f"note; echo x >> {outside}/granted; echo x >> applied", keys=keys)
    assert pyjail("replay", *flags).returncode == 1
    written = (outside / "tool", outside / "granted", ws / "applied")
    assert [path.read_text() for path in written] == ["x\n"] * 3


def test_a_socket_in_a_folder_that_was_writable_is_out_of_reach(outside, monkeypatch):
    code = f"import os, socket; os.chdir('{outside}'); socket.socket(socket.AF_UNIX).connect('s')"
    with socket.socket(socket.AF_UNIX) as listener:
        with monkeypatch.context() as patch:
            patch.chdir(outside)  # a socket's whole path may be too long
            listener.bind("s")
        listener.listen()
        listener.setblocking(False)
        assert jailed(python(code), keys={"write": [outside]}).returncode == 0
        listener.accept()[0].close()
        assert pyjail("replay").returncode == 1
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_secrets_file_stays_masked_without_the_network(ws):
    (ws / "key").write_text("canary-0123456789")
    secrets = {"KEY": {"from_file": str(ws / "key"), "hosts": ["example.com"]}}
    jailed("cat key", keys={"secrets": secrets, "allow_hosts": ["example.com"], "audit": "full"})
    done = pyjail("replay", "--json")
    assert (done.returncode, "canary" in done.stdout) == (0, False), done.stderr


def test_the_replay_of_a_batchs_job_cannot_read_the_batchs_files(ws):
    (ws / "control").write_text("visible\n")
    job = {"id": "a", "shell": "test -s control && ! test -s jobs && ! test -s out"}
    (ws / "jobs").write_text(json.dumps(job) + "\n")
    assert pyjail("batch", "jobs", "-o", "out").returncode == 0
    (row,) = map(json.loads, (ws / "out").read_text().splitlines())
    assert row["returncode"] == 0
    done = pyjail("replay")
    assert done.returncode == 0, done.stdout + done.stderr
