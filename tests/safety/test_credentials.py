"""A default run reads no well-known credential, wherever it lies in what is shown."""

import os
import random
import shutil
import sys

import pytest

import jail
from tests.support import bare, jailed, pyjail, python, with_own_mounts

MODES = ["overlay", "copy", "read-only", "direct"]
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\ncanary\n-----END OPENSSH PRIVATE KEY-----\n"
SECRETS = {
    "api/.env": "canary",
    ".env.production": "canary",
    "deploy/prod.env": "canary",
    ".netrc": "canary",
    "a/b/c/.aws/credentials": "canary",
    "backup/.ssh/anything": "canary",
    "ops/.docker/config.json": "canary",
    "certs/server.pem": KEY,
    "deploy_key": KEY,
    "gcp/project-1a2b.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\ncanary\\n"}',
    ".venv/pip.conf": "canary",
    "web/.npmrc": "//example.com/:_authToken=canary\n",
}
HARMLESS = {
    ".env.example": "shown",
    "certs/ca.pem": "-----BEGIN CERTIFICATE-----\nshown\n",
    "ops/.docker/Dockerfile": "shown",
    "bin/find-keys": "grep 'BEGIN PRIVATE KEY-----' shown\n",
    "node_modules/library/test.pem": KEY.replace("canary", "shown"),
}


def plant(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def holding(word, place=".", run=jailed, **options):
    found = run(f"cd {place} && grep -rls {word} .", **options).stdout
    return sorted(line.removeprefix("./") for line in found.splitlines())


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.mark.parametrize("mode", MODES)
def test_credentials_are_masked_at_any_depth(ws, mode):
    plant(ws, SECRETS | HARMLESS)
    assert holding("canary", run=bare) == sorted(SECRETS)
    keys = {"workspace_mode": mode}
    assert holding("canary", keys=keys) == []
    assert holding("shown", keys=keys) == sorted(HARMLESS)
    assert not jailed("true", keys=keys).changes


@pytest.mark.parametrize("key", ["read", "write"])
def test_credentials_are_masked_in_a_grant(ws, outside, key):
    plant(outside, SECRETS | HARMLESS)
    assert holding("canary", outside, keys={key: [outside]}) == []
    assert holding("shown", outside, keys={key: [outside]}) == sorted(HARMLESS)


def test_a_credential_that_a_grant_names_is_shown(ws, outside):
    plant(ws, SECRETS)
    plant(outside, {".ssh/id_rsa": KEY})
    assert holding("canary", keys={"read": ["api/.env"]}) == ["api/.env"]
    assert holding("canary", outside, keys={"read": [outside / ".ssh"]}) == [".ssh/id_rsa"]


def test_a_sandbox_and_the_command_line_mask_them_too(ws, state):
    plant(ws, SECRETS)
    for options in ([], ["--sandbox", "s"], ["--sandbox", "s"]):
        done = pyjail("exec", *options, "--", "grep", "-rl", "canary", ".")
        assert (done.returncode, done.stdout) == (1, ""), done.stderr


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        (".npmrc", "save-exact=true\n//example.com/:_authToken=canary\n", "save-exact=true\n"),
        (".npmrc", "a=1\r\n; _auth = canary\r\nb=2", "a=1\r\nb=2"),
        (".npmrc", "//example.com/:_authToken=${TOKEN}\n", "//example.com/:_authToken=${TOKEN}\n"),
        (".npmrc", "registry=https://u:canary@example.com/\n", "registry=https://example.com/\n"),
        (".yarnrc.yml", "npmAuthToken: >\n  canary\nlinker: pnp\n", "linker: pnp\n"),
        (".condarc", "- https://example.com/t/canary/main\n", "- https://example.com/main\n"),
        (".gitmodules", "url = ssh://git@example.com/a\n", "url = ssh://git@example.com/a\n"),
    ],
)
def test_settings_are_shown_without_their_credentials(ws, name, text, shown):
    (ws / name).write_bytes(text.encode())
    assert jailed(["cat", name], text=False).stdout == shown.encode()


def test_a_token_that_is_added_in_place_is_masked_at_once(ws):
    (ws / ".npmrc").write_text("a=1\n")
    (ws / "k.pem").write_text("certificate")
    for _ in range(4):
        assert jailed("cat .npmrc k.pem").stdout == "a=1\ncertificate"
    (ws / ".npmrc").write_text("a=1\n_authToken=canary\n")
    (ws / "k.pem").write_text(KEY)
    assert jailed("cat .npmrc k.pem").stdout == "a=1\n"


@pytest.mark.parametrize("folders", [3, 80])
@pytest.mark.parametrize("way", ["python", "command"])
def test_no_change_to_the_tree_outruns_the_search(ws, outside, state, folders, way):
    """A small tree is checked, a large one is watched, and a command reads the cache."""
    generator = random.Random(folders)
    for number in range(folders):
        (ws / f"d{number}/sub").mkdir(parents=True)
    probe = ["sh", "-c", "grep -rls canary .; ls -d d*/sub"]
    for step in range(40 if way == "python" else 8):
        folder = ws / f"d{generator.randrange(3)}"
        match generator.randrange(5):
            case 0:
                plant(folder, {"sub/.env": "canary"})
            case 1:
                plant(folder, {f"sub/new{step}/deep/id_rsa": KEY})
            case 2:  # the same names, in other folders
                plant(outside, {"next/sub/.netrc": "canary"})
                folder.rename(outside / f"old{step}")
                (outside / "next").rename(folder)
            case 3:
                shutil.rmtree(folder / "sub")
                (folder / "sub").mkdir()
        done = jailed(probe) if way == "python" else pyjail("exec", "--", *probe)
        assert sorted(done.stdout.split()) == sorted(f"d{n}/sub" for n in range(folders))


def test_repeated_calls_do_not_search_again(ws, state):
    for number in range(100):
        plant(ws, {f"d{number}/file.py": ""})
    count = (
        "import jail, sys\n"
        "listed = []\n"
        "def n(what, args): what == 'os.scandir' and '/ws/d' in str(args) and listed.append(1)\n"
        "sys.addaudithook(n)\n"
        "for _ in range(6): jail.run(['true'], policy=jail.Policy(workspace_mode='read-only'))\n"
        "print(len(listed))"
    )
    assert int(bare(python(count)).stdout) >= 100
    assert bare(python(count)).stdout == "0\n"


def test_passing_the_bound_is_said(ws):
    fd = os.open(ws, os.O_RDONLY)
    for _ in range(20):
        os.mkdir("x" * 250, dir_fd=fd)
        fd, above = os.open("x" * 250, os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    os.close(fd)
    done = pyjail("exec", "--", "true")
    assert done.returncode == 0 and "credentials are not masked in all of" in done.stderr


def test_locking_a_folder_does_not_unmask_it_for_the_next_run(ws):
    plant(ws, {"api/.env": "canary", "api/k.pem": KEY})
    keys = {"workspace_mode": "direct"}
    for mode in ("000", "111"):
        (ws / "api").chmod(0o755)
        jailed(f"chmod {mode} api", keys=keys)
        assert jailed("chmod 755 api; cat api/.env api/k.pem", keys=keys).stdout == ""
    (ws / "api").chmod(0o755)


@pytest.mark.parametrize("options", [[], ["--workspace-mode", "copy"], ["--sandbox", "s"]])
def test_a_run_from_home_sees_only_its_plain_files(home, state, monkeypatch, options):
    unlisted = {".bashrc": "canary", ".config/tool/login": "canary", "Documents/taxes": "canary"}
    plant(home, unlisted | {"script.sh": "echo shown", "tools/bin/tool": "#!/bin/sh\necho tool"})
    (home / "tools/bin/tool").chmod(0o755)
    monkeypatch.chdir(home)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{home}/tools/bin")
    probe = "sh script.sh; tool; mkdir -p ~/.config/new && echo cached; grep -rl canary ."
    for _ in range(2):
        done = pyjail("exec", *options, "--", "sh", "-c", probe)
        assert done.stdout == "shown\ntool\ncached\n", done.stderr
    named = pyjail("exec", "--workspace", home, "--", "grep", "-rl", "canary", ".")
    assert sorted(named.stdout.split()) == sorted(f"./{name}" for name in unlisted)


def test_a_run_from_above_home_sees_no_more_of_it(home, tmp_path, monkeypatch):
    plant(home, {"Documents/taxes": "canary", "notes": "shown"})
    monkeypatch.chdir(tmp_path)
    assert jailed("cat home/notes home/Documents/taxes").stdout == "shown"


@pytest.mark.parametrize("programs", [1, 6])
def test_a_plain_folder_on_path_shows_its_programs_alone(ws, home, monkeypatch, programs):
    scripts = home / "scripts"
    tools = {f"tool{n}": "#!/bin/sh\necho ran" for n in range(programs)} | {
        "sub/inner": "#!/bin/sh"
    }
    plant(scripts, tools | {"keys/k": "canary", "notes.txt": "canary", "sub/notes": "canary"})
    for name in tools:
        (scripts / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{scripts}:{scripts}/sub:{os.environ['PATH']}")
    probe = f"tool0 && inner && grep -rl canary {scripts}"
    assert len(bare(probe).stdout.split()) == 4
    for _ in range(3):
        assert jailed(probe).stdout == "ran\n"
    (scripts / "later").write_text("canary")
    assert jailed(probe).stdout == "ran\n"


def test_the_settings_in_a_toolchain_are_masked(ws, home, monkeypatch):
    secrets = [
        *("pyenv/versions/3.12/pip.conf", "conda/envs/work/.condarc", "conda/conda-meta/state"),
        *("conda/etc/conda/activate.d/env_vars.sh", "conda/envs/work/pip.conf"),
    ]
    plant(home, dict.fromkeys(secrets, "canary"))
    plant(home, {"pyenv/shims/x": "shown", "conda/bin/x": "shown"})
    monkeypatch.setenv("PATH", f"{home}/pyenv/shims:{home}/conda/bin:{os.environ['PATH']}")
    for _ in range(3):
        assert holding("canary", home) == []
        plant(home, {"new": "canary"})
        (home / "new").replace(home / secrets[0])
    assert holding("shown", home) == ["conda/bin/x", "pyenv/shims/x"]


def test_the_settings_in_usr_local_are_masked(ws):
    script = "mount -t tmpfs none /usr/local/etc; echo canary > /usr/local/etc/npmrc\n"
    script += "cat /usr/local/etc/npmrc; $J -- sh -c 'cat /usr/local/etc/npmrc && echo empty'"
    assert with_own_mounts(script).stdout == "canary\nempty\n"


@pytest.mark.parametrize(
    ("pattern", "hidden"),
    [
        ("*.pem", ["a.pem", "d/k.pem", "d/e/k.pem", "node_modules/k.pem"]),
        ("./*.pem", ["a.pem"]),
        ("d/*.pem", ["d/k.pem"]),
        ("d/**/k.pem", ["d/k.pem", "d/e/k.pem"]),
        ("secrets", ["secrets", "d/secrets/x"]),
        ("secrets/", ["d/secrets/x"]),
        ("**/e/k.[^x]em", ["d/e/k.pem"]),
    ],
)
def test_hide_matches_as_gitignore_does(ws, pattern, hidden):
    names = ["a.pem", "d/k.pem", "d/e/k.pem", "node_modules/k.pem", "secrets", "d/secrets/x"]
    plant(ws, dict.fromkeys(names, "text"))
    assert holding("text", keys={"hide": [pattern]}) == sorted({*names} - {*hidden})
    (ws / ".gitignore").write_text(pattern.removeprefix("."))
    ignored = bare(f"git init -q && git check-ignore {' '.join(names)}").stdout.split()
    assert sorted(ignored) == sorted(hidden)


def test_hide_in_a_policy_file_kept_elsewhere(ws, outside):
    plant(ws, {"secrets/key": "canary", "conf/keys/key": "canary"})
    (outside / "p.toml").write_text('hide = ["secrets", "**/conf/keys"]')
    done = pyjail("exec", "--policy", outside / "p.toml", "--", "grep", "-r", "canary", ".")
    assert (done.returncode, done.stdout) == (1, "")
    (outside / "p.toml").write_text('hide = ["conf/keys"]')
    done = pyjail("exec", "--policy", outside / "p.toml", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "cannot match anything that the jail shows" in done.stderr


@pytest.mark.parametrize("pattern", ["/secrets", "/no/such/*.pem", "!shown"])
def test_a_pattern_that_can_hide_nothing_is_an_error(ws, pattern):
    with pytest.raises(jail.PolicyError, match="hide"):
        jail.run([sys.executable, "-c", ""], policy=jail.Policy(hide=[pattern]))
