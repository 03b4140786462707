"""The gateway behind each way of starting a jail."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jail
from tests.gateway.conftest import found, read_all
from tests.support import eventually, pyjail

PINS = {"api.test": "127.0.0.1"}

# Makes a request, then looks for the secret wherever it can read. It is given the secret with each
# byte's low bit flipped and compares in that form, so the search never makes what it looks for.
SEARCH = """
import os, re, sys, urllib.request
FLIP = bytes(byte ^ 1 for byte in range(256))
wanted, url = sys.argv[1].encode(), sys.argv[2]
request = urllib.request.Request(url, headers={"Authorization": os.environ["KEY"]})
reply = urllib.request.urlopen(request).read()
places = set()

def look(place, path, start=0, size=1 << 22):
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            file.seek(start)
            if wanted in (file.read(size) or b"").translate(FLIP):
                places.add(place)
    except (OSError, OverflowError):
        pass

for pid in filter(str.isdigit, os.listdir("/proc")):
    look("environment", f"/proc/{pid}/environ")
    look("arguments", f"/proc/{pid}/cmdline")
for start, end in re.findall(r"^(\\w+)-(\\w+) rw", open("/proc/self/maps").read(), re.M):
    look("memory", "/proc/self/mem", int(start, 16), min(int(end, 16) - int(start, 16), 1 << 26))
for top in (".", "/run", "/etc", "/tmp", os.environ["HOME"]):
    for folder, below, names in os.walk(top):
        if top not in (".", "/run", "/etc"):  # the host's toolchains are mounted there, and huge
            below[:] = [name for name in below if not os.path.ismount(f"{folder}/{name}")]
        for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
            look("files", path)
print(*sorted(places))
"""


@pytest.fixture
def real(monkeypatch):
    monkeypatch.setenv("REAL", value := "sk-" + os.urandom(16).hex())
    return value


def search(real, server):
    flipped = bytes(byte ^ 1 for byte in real.encode()).decode()
    return [flipped, f"https://api.test:{server.port}/"]


def with_secret(server, **source):
    hosts = [f"api.test:{server.port}"]
    return jail.Policy(
        allow_hosts=hosts,
        resolve=PINS,
        secrets={"KEY": {**source, "hosts": hosts}},
        runner="jail",
        audit="full",
    )


def test_the_search_finds_a_secret_that_was_handed_over(run, secure, real, tmp_path):
    (tmp_path / "key").write_text(real)
    argv = [sys.executable, "-c", SEARCH, *search(real, secure)]
    done = run(argv, allow_hosts=[f"api.test:{secure.port}"], env=[f"KEY={real}"])
    assert done.stdout == "environment files memory\n", done.stderr


@pytest.mark.parametrize("source", ["from_env", "from_file", "value"])
@pytest.mark.parametrize("way", ["run", "interpreter"])
def test_a_secret_is_nowhere_in_the_jail_or_its_records(secure, real, ws, state, source, way):
    (ws / "search.py").write_text(SEARCH)
    options = {"capture_output": True, "text": True}
    if source == "from_env":
        options["env"] = {name: os.environ[name] for name in ("PATH", "REAL")} | {"HOME": "/tmp"}
    if source == "from_file":
        (ws / "key").write_text(real)
    given = {"from_env": "REAL", "from_file": str(ws / "key"), "value": real}[source]
    policy = with_secret(secure, **{source: given})
    if way == "run":
        argv = [sys.executable, "search.py", *search(real, secure)]
        done = jail.run(argv, policy=policy, **options)
    else:
        with jail.Interpreter(policy=policy) as interpreter:
            done = interpreter.run_file("search.py", search(real, secure), **options)
    assert (done.stdout, done.stderr) == ("\n", "")
    assert secure.seen[0].headers["authorization"] == real
    assert [event.target for event in found(done, "secret")] == ["KEY"]
    stored = [path.read_bytes() for path in state.rglob("*") if path.is_file()]
    assert stored and real not in repr([stored, done, done.receipt, policy])


def test_a_secret_is_not_in_an_error(secure, real, tmp_path):
    command = [
        "sh",
        "-c",
        f'curl -sS -H "X-Key: $KEY" https://api.test:{secure.port}/broken; false',
    ]
    policy = with_secret(secure, value=real)
    with pytest.raises(subprocess.CalledProcessError) as raised:
        jail.run(command, policy=policy, cwd=tmp_path, capture_output=True, check=True)
    assert secure.seen[0].headers["x-key"] == real
    assert b"not valid HTTP" in raised.value.stdout
    assert real not in repr([raised.value, vars(raised.value)])


def test_popen_publishes_a_port_and_reports_events_live(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = """if True:
        import socket
        server = socket.create_server(("", 8000))
        print(flush=True)
        server.accept()[0].sendall(b"hello")
        input()
    """
    events, policy = [], jail.Policy(publish=[f"{port}:8000"], runner="jail")
    options = {"stdin": jail.PIPE, "stdout": jail.PIPE, "cwd": tmp_path, "policy": policy}
    with jail.Popen([sys.executable, "-c", code], on_event=events.append, **options) as process:
        process.stdout.readline()
        with socket.create_connection(("127.0.0.1", port)) as visitor:
            assert read_all(visitor) == b"hello"
        eventually(lambda: any(event.target == "localhost:8000" for event in events))
        process.communicate(b"\n")
    assert process.returncode == 0


def test_an_interpreters_budget_covers_its_life(web, tmp_path):
    rule = {"host": f"localhost:{web.port}", "cost": 0.25}
    policy = jail.Policy(http=[rule], budget={"requests": 2, "runs": 3}, runner="jail")
    code = f"import urllib.request as u; u.urlopen('http://localhost:{web.port}/')"
    with jail.Interpreter(policy=policy) as interpreter:
        runs = [interpreter.run(code, cwd=tmp_path, capture_output=True) for _ in range(3)]
        with pytest.raises(jail.RefusedError, match="3 runs"):
            interpreter.run(code, cwd=tmp_path)
    assert [done.receipt.usage.spend for done in runs] == [0.25, 0.25, 0]
    assert b"429" in runs[2].stderr


def test_each_call_of_an_interpreter_has_its_own_approver(ws):
    tools = {"send": {"mock": "sent", "confirm": True}, "ready": {"mock": ""}}
    policy = jail.Policy(tools=tools, runner="jail")
    code = "import subprocess as s; input(); raise SystemExit(s.call('send', stdin=s.DEVNULL))"
    waiting, go = os.pipe()
    with jail.Interpreter(policy=policy) as interpreter, ThreadPoolExecutor() as pool:
        events = []
        first = pool.submit(
            interpreter.run,
            "import os; os.system('ready </dev/null')\n" + code,
            stdin=waiting,
            approve=lambda _: False,
            on_event=events.append,
        )
        try:
            eventually(lambda: events)
            second = interpreter.run(code, input=b"\n", approve=lambda _: True)
        finally:
            os.write(go, b"\n")
        assert (first.result().returncode, second.returncode) == (125, 0)
    os.close(waiting)
    os.close(go)


def test_a_sandbox_publishes_its_server_and_shares_one_budget(ws):
    tools = {"send": {"mock": "sent", "confirm": True, "cost": 1}}
    policy = jail.Policy(publish=["0:8000"], tools=tools, budget={"spend": 2}, runner="jail")
    (ws / "page").write_text("served")
    with jail.Sandbox(policy=policy) as box:
        box.run(["sh", "-c", '"$0" -m http.server 8000 >/dev/null 2>&1 &', sys.executable])

        def fetched():
            with contextlib.suppress(OSError):
                with socket.create_connection(("127.0.0.1", box.ports[8000])) as visitor:
                    visitor.sendall(b"GET /page HTTP/1.0\r\n\r\n")
                    return read_all(visitor)

        assert eventually(fetched).endswith(b"served")
        options = {"input": b"", "capture_output": True, "approve": lambda _: True}
        calls = [box.run(["send"], **options) for _ in range(3)]
    assert [(c.returncode, c.receipt.usage.spend) for c in calls] == [(0, 1), (0, 1), (125, 0)]
    assert [len(found(call, "approval")) for call in calls] == [1, 1, 1]


def test_the_command_line_ends_with_the_flag_that_would_have_allowed_it(web, ws):
    flags = ["--allow-host", "api.test", "--resolve", "api.test=127.0.0.1"]
    curl = ["--", "curl", "-sS", f"http://api.test:{web.port}/"]
    denied = pyjail("exec", "--runner", "jail", *flags, *curl)
    assert denied.returncode == 7
    assert f"--allow-host api.test:{web.port}" in denied.stderr.splitlines()[-1]
    assert (
        pyjail(
            "exec", "--runner", "jail", *flags, "--allow-host", f"api.test:{web.port}", *curl
        ).returncode
        == 0
    )


def test_the_short_form_of_a_secret(web, real, ws):
    script = f'curl -sS -u "me:$REAL" -H "X-Key: $REAL" http://localhost:{web.port}/'
    done = pyjail(
        "exec",
        "--runner",
        "jail",
        "--secret",
        f"REAL@localhost:{web.port}",
        "--",
        "sh",
        "-c",
        script,
    )
    assert web.seen[0].headers["x-key"] == real
    assert json.loads(done.stdout)["headers"]["x-key"].startswith("pyjail-secret-")
