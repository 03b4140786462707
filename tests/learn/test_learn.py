import json
import os
import pty
import select
import shutil
import subprocess
import sys

import pytest

import jail
from tests.support import PATIENCE, PYJAIL, pyjail


def python(code, *args):
    """Without `site`, which would miss the source of an editable install."""
    return [sys.executable, "-S", "-c", code, *args]


def learn(script, *options):
    command = ["sh", "-c", script] if isinstance(script, str) else script
    done = pyjail("learn", "--json", "--runner", "jail", *options, "--", *command)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def offers(report):
    return {(each["kind"], each["target"]) for each in report["missing"] if each["grantable"]}


def withheld(report):
    return {each["target"]: each["note"] for each in report["missing"] if not each["grantable"]}


def make(path, text="x\n", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


def test_every_way_to_look_for_a_path_is_seen(ws, home):
    names = ("open", "stat", "access", "readlink", "exec", "linked", "interpreter")
    files = [make(home / name / "file", mode=0o755) for name in names]
    (ws / "link").symlink_to(files[5])
    make(ws / "script", f"#!{files[6]}\n", 0o755)
    code = """if 1:
        import os, sys
        def run(path): os.execv(path, [path])
        ways = open, os.stat, lambda p: os.access(p, os.R_OK), os.readlink, run, open, run, open
        for way, path in zip(ways, [*sys.argv[1:6], "link", "./script", "/not/on/the/host"]):
            try: way(path)
            except OSError: pass
    """
    report = learn(python(code, *files))
    assert offers(report) == {("read", str(file)) for file in files} and not withheld(report)


def test_a_program_that_cannot_start_is_offered(ws, outside):
    program = make(outside / "tool", "#!/bin/sh\n", 0o755)
    assert offers(learn([program])) == {("read", str(program))}


def test_noise_is_left_out_and_many_files_are_folded(ws, outside, home):
    for name in (".bashrc", ".bash_history", ".inputrc", ".profile", ".cache/made/file"):
        make(home / name)
    (outside / "bin").mkdir()
    shutil.copy(shutil.which("ls"), outside / "bin")
    files = [make(outside / "data" / str(n) / "part") for n in range(5)]
    script = f"""PATH={outside}/bin:$PATH; ls; bash -lic true; LANG=de_DE.UTF-8 date
        test -d ~/.cache/made || mkdir -p ~/.cache/made; cat {" ".join(map(str, files))}"""
    report = learn(script)
    assert offers(report) == {("read", str(outside / "data"))} and not withheld(report)


def test_no_credential_is_offered(ws, outside, home):
    secrets = [
        make(home / ".ssh/id_ed25519"),
        make(home / ".aws/config"),
        make(home / ".netrc"),
        make(home / ".config/unlisted/settings.ini", "api_token = canary\n"),
        make(outside / "site/.npmrc", "//example.com/:_authToken=canary\n"),
        make(outside / "site/key", "-----BEGIN PRIVATE KEY-----\ncanary\n"),
        make(outside / "app/.env"),
        make(outside / "token"),
        make(home / ".config/tool/state.json", '{"login": "ghp_%s"}' % ("canary1" * 5)),
        make(ws / ".env"),
    ]
    make(outside / "project/deep/.env")
    make(home / ".config/other/config", "password = canary\n")
    (ws / "innocent").symlink_to(secrets[2])
    plain = [make(outside / "app" / name) for name in "abc"] + [make(home / n) for n in "abc"]
    paths = " ".join(map(str, secrets + plain))
    report = learn(
        f"cat {paths} innocent; ls {outside}/project ~/.config/other; echo > {home}/.ssh/x"
    )
    assert offers(report) == {("read", str(file)) for file in plain}
    for path in (*secrets, outside / "project", home / ".config/other"):
        assert "secrets" in withheld(report)[str(path)]
    assert "canary" not in json.dumps(report)


def test_names_from_the_jail_stay_text(ws, outside):
    odd, quoted = make(outside / "a\x1b[2J\nb"), make(outside / "$(c) \"d'\\")
    command = python("import os, sys; [*map(os.path.exists, sys.argv[1:])]", odd, quoted)
    done = pyjail("learn", "--yes", "--output", "p.toml", "--", *command)
    assert "\x1b" not in done.stdout + done.stderr and "a\\x1b[2J\\nb" in done.stdout
    assert jail.Policy.load("p.toml").read == (str(quoted),)


def test_no_run_changes_the_host(ws, outside, tmp_path):
    wanted = make(tmp_path / "logs/old").parent
    script = f"echo > new; echo > {outside}/new; mark; echo > {wanted}/new"
    tool = f"mark={shutil.which('touch')} {outside}/marked"
    for how in (["--workspace-mode", "direct"], ["--changes", "apply"]):
        report = learn(f"{script}; true", "--write", outside, "--tool", tool, *how)
        assert offers(report) == {("write", str(wanted))} and len(report["caveats"]) == 2
    assert (os.listdir(ws), os.listdir(outside), os.listdir(wanted)) == ([], [], ["old"])


@pytest.mark.parametrize("options", [[], ["--allow-host", "other.example"]])
def test_a_host_is_listed(ws, options):
    code = "import socket; socket.getaddrinfo('api.example', 443)"
    assert offers(learn(python(code), *options)) == {("host", "api.example")}


def test_without_a_terminal_the_file_grants_nothing_and_is_never_replaced(ws, outside):
    file = make(outside / "file")
    make(outside / "value", "0123456789abcdef")
    given = make(
        outside / "given.toml",
        'timeout = "none"\nmemory = "300M"\nenv = ["A=b"]\nbudget = { runs = 3 }\n'
        'allow_hosts = ["api.example"]\nrlimits = { nofile = 99 }\n'
        'http = [{ host = "mock.example", mock = { body = "hi" } }]\n'
        'secrets.KEY = { from_file = "value", hosts = ["api.example"] }\n',
    )
    arguments = ("learn", "--policy", given, "--output", "p.toml", "--", "cat", file)
    done = pyjail(*arguments)
    assert f"--read {file}" in done.stdout, done.stderr
    assert jail.Policy.load("p.toml") == jail.Policy.load(given)
    text = (ws / "p.toml").read_text()
    again = pyjail(*arguments)
    assert again.returncode == 125 and "it exists" in again.stderr
    assert (ws / "p.toml").read_text() == text
    (ws / "p.toml").write_text(text.replace('# "', '"'))
    assert pyjail("exec", "--policy", "p.toml", "--", "cat", file).stdout == "x\n"


def test_a_terminal_is_offered_each_and_the_command_runs_again(ws, outside):
    first, second, declined = (make(outside / name / "file") for name in "abc")
    script = f"cat {first} && cat {second} && cat {declined}"
    master, slave = pty.openpty()
    command = ["setsid", "-c", *PYJAIL, "learn", "--output", "p.toml", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave) as process:
        try:
            for path, answer in ((first, b"y\n"), (second, b"y\n"), (declined, b"n\n")):
                seen = b""
                while not seen.endswith(b"[y/N] "):
                    assert select.select([master], [], [], PATIENCE)[0], seen
                    seen += os.read(master, 4096)
                assert f"read: {path}".encode() in seen
                os.write(master, answer)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(master)
            os.close(slave)
    assert jail.Policy.load("p.toml").read == (str(first), str(second))
    assert str(declined) not in (ws / "p.toml").read_text()
