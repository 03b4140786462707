"""Package stores, settings and version managers: what works outside works inside."""

import random

import pytest

import jail
from jail.host import layouts, settings
from jail.host.redaction import without_credentials
from tests.host.test_toolchains import home, on_path, script  # noqa: F401
from tests.support import IS_ROOT, bare, jailed, pyjail, with_own_mounts

# ruff: noqa: F811, E501

STORES = {
    "Cargo.toml": ".cargo/registry",
    "go.mod": "go/pkg/mod",
    "services/api/pom.xml": ".m2/repository",
    "build.gradle.kts": ".gradle/caches/modules-2",
    "pnpm-lock.yaml": ".local/share/pnpm/store",
    "poetry.lock": ".cache/pypoetry/virtualenvs",
    ".pre-commit-config.yaml": ".cache/pre-commit",
    "playwright.config.ts": ".cache/ms-playwright",
    "package.json": ".cache/node/corepack",
    "plot.R": "R/x86_64-pc-linux-gnu-library",
}
CHANGE = "cd ~/.cargo/registry && cat a/file && echo new > a/file && mkdir a/b && cat a/file"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for entry in layouts.ENTRIES:
        for name in [line[0] for line in entry.get("place", ())] + layouts.words(entry, "env"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.swapcase(), raising=False)


@pytest.fixture
def crate(home, ws):
    write(ws / "Cargo.toml")
    write(home / ".cargo/registry/a/file", "old\n")
    write(home / ".cargo/credentials.toml", "canary")
    return home / ".cargo/registry/a/file"


def test_each_marker_selects_its_own_store(home, ws):
    for store in STORES.values():
        write(home / store / "file", f"{store}\n")
    probe, expected = "cat " + " ".join(f"~/{store}/file" for store in STORES.values()), ""
    assert jailed(probe).stdout == ""
    for marker, store in STORES.items():
        write(ws / marker)
        expected += f"{store}\n"
        assert jailed(probe).stdout == expected


@pytest.mark.parametrize("keys", [{}, {"runner": "container", "runtime": "runsc"}])
def test_writes_to_a_store_are_thrown_away(crate, keys):
    for _ in range(2):
        done = jailed(f"{CHANGE}; cat ../credentials.toml", keys=keys | {"changes": "apply"})
        assert done.stdout == "old\nnew\n", done.stderr
    assert crate.read_text() == "old\n" and not (crate.parent / "b").exists()


def test_a_sandbox_keeps_its_writes_between_calls(crate):
    with jail.Sandbox(policy=jail.Policy(runner="jail")) as box:
        assert box.run(CHANGE, shell=True, capture_output=True).stdout == b"old\nnew\n"
        assert box.run(["cat", crate], capture_output=True).stdout == b"new\n"
        assert not box.changes()
    assert crate.read_text() == "old\n"


def test_ways_to_show_no_store(crate):
    assert jailed(["cat", crate]).stdout == "old\n"
    for keys in (
        {"package_stores": "none"},
        {"preset": "unattended"},
        {"runner": "landlock"},
        {"workspace_mode": "empty"},
        {"hide": [str(crate.parent)]},
    ):
        assert jailed(["cat", crate], keys=keys).returncode == 1, keys


def test_a_variable_moves_a_store(home, ws, tmp_path, monkeypatch):
    write(ws / "go.mod")
    write(ws / "uv.lock")
    write(tmp_path / "go/pkg/mod/file", "go\n")
    write(tmp_path / "go/pkg/mod/cache/vcs/config", "canary")
    write(tmp_path / "cache/uv/file", "uv\n")
    monkeypatch.setenv("GOPATH", f"{tmp_path}/go:/elsewhere")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    probe = "cat $GOMODCACHE/file $GOMODCACHE/cache/vcs/config $UV_CACHE_DIR/file"
    assert jailed(probe).stdout == "go\nuv\n"


def test_the_workspace_cannot_name_a_host_path(home, ws, monkeypatch):
    write(ws / "go.mod")
    write(home / "private/file", "canary")
    (ws / "mod").symlink_to(home / "private")
    for place in (ws / "mod", home):
        monkeypatch.setenv("GOMODCACHE", str(place))
        assert jailed("cat mod/file ~/private/file ~/diary").stdout == ""


def test_settings_enter_without_credentials(home, monkeypatch):
    url, login = "https://example.com/x", "https://me:canary@example.com/x"
    files = {
        ".npmrc": f"\ufeffregistry={login}\r\n//example.com/:_authToken=canary\r\nproxy=canary\r\n",
        ".config/pip/pip.conf": f"[global]\n# canary\nextra-index-url =\n  {login}\ncert = canary",
        ".cargo/config.toml": f'[env]\nA = """\n[source.a]\nb = canary\n"""\n'
        f'[registries.a]\nindex = "{url}"\ntoken = "canary"\n',
        ".condarc": f"other:\n  - canary\nchannels:\n  - {login}\n",
        ".m2/settings.xml": f"<settings><servers>canary</servers><mirrors>{url}</mirrors></settings>",
    }
    for name, text in files.items():
        write(home / name, text)
    monkeypatch.setenv("GOPROXY", f"{login},{login}|direct")
    probe = f"cd; cat {' '.join(files)}; echo $GOPROXY"
    seen = jailed(probe).stdout
    assert seen.count(url) == len(files) + 2 and "canary" not in seen, seen
    assert jailed(probe, keys={"package_stores": "none"}).stdout == "\n"


def test_a_token_in_a_path_or_a_login_with_no_scheme_stays_out(home, monkeypatch):
    plain = "https://example.com/MyCompanyFeed2024/0a1b2c3d-4e5f-6a7b-8c9d-0a1b2c3d4e5f/npm/"
    write(home / ".npmrc", f"registry={plain}\n@a:registry=https://example.com/x7QcanaryR2bZk9T/a/")
    monkeypatch.setenv("PIP_INDEX_URL", "https://example.com/priv/0123456789canary/b")
    monkeypatch.setenv("GOPROXY", "me:canary@example.com,me:canary@example.org|direct")
    assert jailed("cat ~/.npmrc; echo $PIP_INDEX_URL $GOPROXY").stdout.split() == [
        f"registry={plain}",
        "@a:registry=https://example.com/a/",
        "https://example.com/priv/b",
        "example.com,example.org|direct",
    ]


def test_settings_never_become_a_change_to_the_real_file(home, monkeypatch):
    write(home / ".npmrc", text := "registry=https://example.com\nother=1\n")
    monkeypatch.chdir(home)
    jailed("true", keys={"workspace": str(home), "workspace_mode": "copy", "changes": "apply"})
    assert (home / ".npmrc").read_text() == text


def test_no_setting_but_the_chosen_is_kept():
    rng = random.Random(1)
    lines = ["a = 1", "b = canary", "# canary", "[t]", "c = [\n'canary',\n]", "a = 2 # canary", ""]
    for _ in range(300):
        text = rng.choice(["\n", "\r\n"]).join(rng.choices(lines, k=8))
        assert b"canary" not in without_credentials(settings.selected(text.encode(), ["a", "t.a"]))


def test_shims_choose_the_same_version(home, monkeypatch):
    for version in "12":
        script(home / f".asdf/installs/node/{version}/bin/node", f"echo {version}")
    find = "until [ -f .tool-versions ]; do cd ..; [ $PWD = / ] && cd; done"
    run = "exec ~/.asdf/installs/node/$(cut -d' ' -f2 .tool-versions)/bin/node"
    script(home / ".asdf/shims/node", f"{find}; touch ~/.asdf/shims/new && {run}")
    write(home / ".tool-versions", "node 1\n")
    write(home / "work/.tool-versions", "node 2\n")
    on_path(monkeypatch, home / ".asdf/shims")
    assert jailed("node").stdout == "1\n"
    (home / "work/app").mkdir()
    assert jailed("node", cwd=home / "work/app").stdout == "2\n"


@pytest.mark.parametrize(
    ("marker", "needed", "secret"),
    [
        ("playwright.config.ts", ".cache/ms-playwright/chromium-1/chrome", ".cache/ms-playwright/mcp-chrome-profile/Cookies"),
        ("poetry.lock", ".cache/pypoetry/virtualenvs/a/src/b/c", ".cache/pypoetry/virtualenvs/a/src/b/.git/config"),
        ("Pipfile", ".local/share/virtualenvs/a/src/b/c", ".local/share/virtualenvs/a/src/b/.git/config"),
        (".pre-commit-config.yaml", ".cache/pre-commit/repo1/hook", ".cache/pre-commit/repo1/.git/config"),
        ("uv.lock", ".cache/uv/git-v0/db/1/.git/HEAD", ".cache/uv/git-v0/db/1/.git/config"),
        ("Cargo.toml", ".cargo/git/db/a-1/HEAD", ".cargo/git/db/a-1/FETCH_HEAD"),
        ("bun.lock", ".bun/install/cache/1.git/HEAD", ".bun/install/cache/1.git/config"),
    ],
)  # fmt: skip
def test_credentials_inside_a_store(home, ws, marker, needed, secret):
    write(ws / marker)
    write(home / needed, "works")
    write(home / secret, "url = https://me:canary@example.com/x\n")
    seen = jailed(f"cat ~/{needed} ~/{secret}").stdout
    assert seen.startswith("works") and "canary" not in seen


def test_a_cache_that_records_a_login_is_left_out(home, ws, monkeypatch):
    write(ws / "package.json")
    write(entry := home / ".npm/_cacache/index-v5/a", "entry")
    write(home / ".npmrc", "registry=https://example.com\n//example.com/:_authToken=canary\n")
    assert jailed(["cat", entry]).stdout == "entry"
    write(home / ".npmrc", "registry=https://me:canary@example.com\n")
    assert jailed(["cat", entry]).stdout == ""
    (home / ".npmrc").unlink()
    monkeypatch.setenv("npm_config_registry", "https://me:canary@example.com")
    assert jailed(["cat", entry]).stdout == ""


def test_a_failing_run_names_the_store_that_it_lacked(crate):
    done = with_own_mounts(
        f"mount -t tmpfs none {crate.parent}; $J -- true; echo ok >&2; $J -- false"
    )
    before, _, after = done.stderr.partition("ok\n")
    assert "package store" not in before and "registry is left out" in after
    if IS_ROOT:  # nobody else needs an id mapping
        store = crate.parent.parent
        mount = f"mount -t ramfs none {store}; echo new > {store}/a"
        done = with_own_mounts(
            f"{mount}; $J -- cat {store}/a || $J --read {store} -- cat {store}/a"
        )
        assert "takes no id mapping" in done.stderr and done.stdout == "new\n"


def test_a_missing_store_is_not_blamed_when_the_cause_is_known(home, ws):
    write(ws / "package.json")
    write(home / ".npm/_cacache/a")
    write(home / ".npmrc", "registry=https://me:canary@example.com\n")
    write(home / "data")
    [line] = pyjail("exec", "--", "test", "-f", f"{home}/data").stderr.splitlines()
    assert "cannot see" in line
    [line] = pyjail("exec", "--", "false").stderr.splitlines()
    assert "_cacache is left out" in line and "--read" not in line


def test_rehash_does_not_fail(home, monkeypatch):
    script(home / ".pyenv/libexec/pyenv-rehash", "touch ~/.pyenv/shims/.pyenv-shim")
    script(home / ".pyenv/shims/pip", "echo installed; ~/.pyenv/libexec/pyenv-rehash")
    on_path(monkeypatch, home / ".pyenv/shims")
    done = jailed("pip install")
    assert (done.returncode, done.stdout) == (0, "installed\n")


@pytest.mark.parametrize(
    ("folder", "program", "needed", "secret"),
    [
        (".local/bin", ".local/lib/node_modules/a/bin/a", ".local/lib/node_modules/b/c", ".local/x"),
        (".bun/bin", ".bun/install/global/node_modules/a/a", ".bun/install/global/node_modules/b", ".bun/x"),
        ("brew/bin", "brew/Cellar/a/1/bin/a", "brew/Cellar/b/1/lib/b", "brew/etc/my.cnf"),
        ("maven/bin", "maven/bin/mvn", "maven/boot/a.jar", "maven/conf/settings.xml"),
        ("gradle/bin", "gradle/bin/gradle", "gradle/lib/a.jar", "gradle/init.d/a.gradle"),
        (".sdkman/candidates/maven/3/bin", ".sdkman/candidates/maven/3/bin/mvn", ".sdkman/candidates/java/21/release", ".sdkman/candidates/maven/3/conf/settings.xml"),
        (".sdkman/candidates/gradle/8/bin", ".sdkman/candidates/gradle/8/bin/gradle", ".sdkman/candidates/gradle/8/lib/a.jar", ".sdkman/candidates/gradle/8/init.d/a.gradle"),
        (".volta/bin", ".volta/bin/volta-shim", ".volta/tools/user/platform.json", ".volta/tools/image/node/22/etc/npmrc"),
        (".volta/bin", ".volta/bin/volta-shim", ".volta/tools/image/node/22/bin/node", ".volta/log/volta-error.log"),
        (".asdf/shims", ".asdf/shims/node", ".asdf/plugins/node/bin/list", ".asdf/plugins/node/.git/config"),
        ("bin", "bin/rustup", ".rustup/toolchains/a", ".cargo/credentials.toml"),
    ],
)  # fmt: skip
def test_layouts(home, monkeypatch, folder, program, needed, secret):
    script(home / program, f"cat ~/{needed} ~/{secret}")
    write(home / needed, "works")
    write(home / secret, "<password>canary</password>")
    (home / folder).mkdir(parents=True, exist_ok=True)
    (home / folder / "tool").symlink_to(home / program)
    on_path(monkeypatch, home / folder)
    assert "canary" in bare("tool").stdout
    seen = jailed("tool").stdout
    assert seen.startswith("works") and "canary" not in seen
