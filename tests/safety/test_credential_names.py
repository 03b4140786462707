"""A default run reads no file that credentials.txt names, and no credential in a settings file."""

import configparser
import random
import tomllib
from xml.etree import ElementTree

import pytest
import yaml

from tests.support import PROJECT, bare, jailed

KEY = "-----BEGIN PRIVATE KEY-----\ncanary\n-----END PRIVATE KEY-----\n"


def entries(section):
    """A path for each name in one section of the list."""
    text = (PROJECT / "jail/host/credentials.txt").read_text()
    lines = text.partition(f"\n[{section}]\n")[2].partition("\n[")[0].splitlines()
    names = [name for line in lines if (name := line.partition("#")[0].strip())]
    assert names
    return [name.replace("*", "any") + "file" * name.endswith("/") for name in names]


def plant(top, names, text):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(text.encode())


def holding(word, place, run=jailed, **options):
    done = run(f"cd {place} && grep -rls {word} .; echo searched", **options)
    *found, last = done.stdout.splitlines()
    assert last == "searched"
    return sorted(line.removeprefix("./") for line in found)


@pytest.mark.parametrize(
    ("section", "text"),
    [("secret", "canary"), ("settings", "token = canary\n"), ("key", KEY), ("maybe key", KEY)],
)
def test_each_name_is_masked_at_any_depth(ws, section, text):
    names = [folder + name for name in entries(section) for folder in ("", "a/b/")]
    plant(ws, names, text)
    assert holding("canary", ws, bare) == sorted(names)
    assert holding("canary", ws) == []


def test_each_name_of_the_home_folder_is_masked_there_alone(ws, outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    plant(outside, [*entries("home"), "notes"], "canary")
    plant(ws, entries("home"), "canary")
    assert holding("canary", outside, bare) == sorted([*entries("home"), "notes"])
    assert holding("canary", outside, keys={"read": [outside]}) == ["notes"]
    assert holding("canary", ws) == sorted(entries("home"))


def test_each_name_in_a_toolchain_is_masked(ws, outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.setenv("PATH", f"{outside}/conda/bin:/usr/bin:/bin")
    names = [*entries("prefix"), "bin/tool"]
    plant(outside / "conda", names, "canary")
    assert holding("canary", outside / "conda", bare) == sorted(names)
    assert holding("canary", outside / "conda") == ["bin/tool"]


def test_examples_dependencies_and_lookalikes_are_shown(ws):
    names = entries("example") + [f"{name}.env" for name in entries("dependencies")]
    names += ["locales/en/auth.json", "config/credentials/production.yml.enc", ".claude/notes.md"]
    plant(ws, names, "shown")
    assert holding("shown", ws) == sorted(names)


def test_composers_logins_are_masked_and_leave_valid_json(ws):
    plant(ws, ["auth.json"], '{\n  "github-oauth" : {\n    "example.com": "canary"\n  }\n}')
    plant(ws, ["en/auth.json"], text := '{"bearer": "Bearer", "password": "Your password"}')
    assert jailed("cat auth.json en/auth.json").stdout == "{}\n" + text


def git_config(text):
    return bare("git config --file - --list", input=text, check=True).stdout


def ini(text):
    configparser.RawConfigParser().read_string(text)


PARSERS = {
    ".gitconfig": git_config,
    "bunfig.toml": tomllib.loads,
    ".yarnrc.yml": yaml.safe_load,
    ".condarc": yaml.safe_load,
    ".aider.conf.yml": yaml.safe_load,
    ".bundle/config": yaml.safe_load,
    "nuget.config": ElementTree.fromstring,
    "settings.xml": ElementTree.fromstring,
    ".hgrc": ini,
}
# A password goes in the place of each SECRET, and the word `kept` must be left.
WITH_CREDENTIALS = [
    (".npmrc", "//example.com/:_authToken=SECRET\nkept=1\n"),
    (".npmrc", '_auth = "SECRET"\n# //example.com/:_password=SECRET\nkept=1'),
    (".npmrc", "_authToken=$SECRET\n_authToken=${TOKEN:-SECRET}\nkept=1\n"),
    (".npmrc", "@a:registry=https://u:SECRET@example.com/@kept/\nproxy=u:SECRET@example.com:80\n"),
    (".npmrc", "registry=https://${USER}:SECRET@example.com:8443/kept\n"),
    (".yarnrc", '"//example.com/:_authToken" "SECRET"\n_authToken SECRET\nkept true\n'),
    (".yarnrc.yml", 'npmScopes:\n  a:\n    npmAuthIdent: "u:SECRET"\n    kept: 1\n'),
    (".yarnrc.yml", "npmAuthToken: |\n  SECRET\n\n  SECRET\nkept: 1\n"),
    (".yarnrc.yml", "npmAuthToken:\n  SECRET\nkept: 1\n"),
    (".yarnrc.yml", "npmScopes: {a: {npmAuthToken: SECRET, kept: 1}}\n"),
    (".aider.conf.yml", "api-key:\n- a=SECRET\nopenai-api-key: SECRET\nkept: 1\n"),
    (".bundle/config", '---\nBUNDLE_GEMS__EXAMPLE__COM: "u:SECRET"\nBUNDLE_PATH: "kept"\n'),
    (".condarc", "channels: ['https://example.com/kept?a=1&token=SECRET', b]\n"),
    (".gitconfig", '[url "https://u:SECRET@example.com/"]\n\tinsteadOf = https://kept/\n'),
    (".gitconfig", '[remote "o"]\n\turl = https://canary@example.com/kept\n'),
    (".gitconfig", "[http]\n\textraheader = AUTHORIZATION: basic SECRET\n    kept = 1\n"),
    (".gitconfig", "[http] extraHeader = Private-Token: SECRET\n\tkept = 1\n"),
    (".gitconfig", '[credential]\nhelper = "!f() { \\\n echo password=SECRET; \\\n}; f"\nkept\n'),
    (".gitconfig", "[core]\n\tsshCommand = sshpass -p SECRET ssh\n\tkept = 1\n"),
    ("bunfig.toml", '[install.scopes]\na = { token = "SECRET", url = "kept" }\n'),
    ("bunfig.toml", 'a = {password=\'SECRET\',b={token="x\\"SECRET"},kept=1}\n'),
    ("bunfig.toml", '[a]\ntoken = """\nSECRET\n"""\ntokens = [\n"SECRET",\n]\nkept = 1\n'),
    ("a.tfvars", 'db_password = <<-END\nSECRET\nEND\nkept = "1"\n'),
    (".hgrc", "[auth]\na.password = SECRET\n  SECRET\na.prefix = kept\n"),
    ("gradle.properties", "aPassword:SECRET\nb.password SECRET\nAPI_KEY=a\\\nSECRET\nkept=1\n"),
    ("gradle.properties", "org.gradle.jvmargs=-Dhttp.proxyPassword=SECRET\nkept=1\n"),
    ("nuget.config", '<a><add value="SECRET"\n key="ClearTextPassword"/><kept/></a>'),
    ("nuget.config", "<a><apikeys><add key='u' value='SECRET'/></apikeys><add value='kept'/></a>"),
    ("nuget.config", '<a><add key="s" value="https://example.com/?sig=SECRET&amp;kept=1"/></a>'),
    ("settings.xml", "<a><password>\nSECRET\n</password><!--<token>SECRET</token>--><kept/></a>"),
    ("settings.xml", "<a><passphrase><![CDATA[<SECRET]]></passphrase><kept/></a>"),
    ("settings.xml", "<a><httpHeaders><name>kept</name><value>SECRET</value></httpHeaders></a>"),
]
WITHOUT_CREDENTIALS = [
    (
        ".gitconfig",
        "[core]\n\taskpass = /bin/ask\n\tsshCommand = ssh -o PasswordAuthentication=no\n"
        '[remote "a"]\n\turl = git@example.com:a/token.git\n\tfetch = +refs/*:refs/remotes/a/*\n'
        "\turl = ssh://git@example.com:22/a\n\turl = https://team@example.com/team/a.git\n"
        '[branch "fix/password=reset"]\n\tmerge = refs/heads/secret-token\n'
        "[user]\n\temail = a@example.com\n\tsigningkey = 0123ABCD\n"
        '[credential]\n\thelper = "!f() { echo password=$TOKEN; }; f"\n\thelper = store\n',
    ),
    (".npmrc", "@design-tokens:registry=https://example.com:8443/@a/\nalways-auth=true\n"),
    (".npmrc", "# Token comes from the environment\n//example.com/:_authToken=${TOKEN}\n"),
    (".yarnrc.yml", 'npmScopes:\n  tokens:\n    npmAuthToken: "${TOKEN:-}"\n'),
    (".bundle/config", 'BUNDLE_BUILD__PG: "--with-pg"\n'),
    ("bunfig.toml", 'a = { token = "$npm_token", url = "https://example.com/?a=1" }\n'),
    ("gradle.properties", "secretsPluginVersion=2.0\nsigning.secretKeyRingFile=a.gpg\n"),
    ("nuget.config", '<a><add key="ClearTextPassword" value="%TOKEN%" /></a>'),
    ("settings.xml", "<a><!-- set <password> here --><password>${env.P}</password></a>"),
]


def save_variously(ws, samples):
    """Save each sample with random passwords, with either line ending, with and without a BOM."""
    generator = random.Random(1)
    files = {}
    for name, sample in samples:
        for start, newline in [("", "\n"), ("", "\r\n"), ("\ufeff", "\n"), ("\ufeff", "\r\n")]:
            marks = generator.choices("@/#:=+%!?a1", k=generator.randrange(5))
            text = sample.replace("SECRET", "canary".join(["", *marks, ""]))
            files[f"{len(files)}/{name}"] = start + text.replace("\n", newline)
    for path, text in files.items():
        plant(ws, [path], text)
    return files


def read_all(files, run):
    done = run(["sh", "-c", 'for f; do cat "$f"; printf "\\0"; done', "sh", *files], text=False)
    return dict(zip(files, done.stdout.decode().split("\0")[:-1], strict=True))


def test_settings_lose_their_credentials_and_still_parse(ws):
    files = save_variously(ws, WITH_CREDENTIALS)
    assert all("canary" in text for text in read_all(files, bare).values())
    for path, text in read_all(files, jailed).items():
        assert "canary" not in text and "kept" in text, files[path]
        if parse := PARSERS.get(path.partition("/")[2]):
            parse(text.removeprefix("\ufeff"))


def test_settings_with_no_credential_are_shown_whole_and_can_be_edited(ws):
    files = save_variously(ws, WITHOUT_CREDENTIALS)
    assert read_all(files, jailed) == files
    assert jailed(["sh", "-ec", 'for f; do echo >> "$f"; done', "sh", *files]).returncode == 0
