import os

import pytest

from jail.policy import Policy
from tests.policy.samples import FIXTURES, complaint

CLEAN = (FIXTURES / "format1.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.load(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("format = 1", ""),
        CLEAN.replace("512M", "0.5 gib").replace("30s", "30 Seconds").replace("GET", "get"),
        CLEAN.replace("memory", "Memory").replace("from_env", "FROM-ENV").replace("unat", "UNAT"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "no-format", "units", "case"],
)
def test_variants_read_as_the_clean_file(load, content):
    policy = load(content)
    assert policy == Policy.load(FIXTURES / "format1.toml")
    assert (policy.memory, policy.timeout, policy.audit) == (512 << 20, 30, "full")


def test_paths_start_from_the_folder_of_the_file(tmp_path):
    folder = tmp_path / "[ci]"
    folder.mkdir()
    (folder / "p.toml").write_text("""
        workspace = ".."
        read = "data"
        hide = ["*.pem", "./k/", "**/.env", "../*.key"]
        substitute = { "db" = "fake" }
        seccomp = "profile.json"
        tools = { a.command = "bin/a x/y", b.command = ["git"] }
    """)
    policy = Policy.load(folder / "p.toml")
    assert (policy.workspace, policy.read) == (str(tmp_path), (f"{folder}/data",))
    assert policy.hide == ("*.pem", f"{tmp_path}/[[]ci]/k/", "**/.env", f"{tmp_path}/*.key")
    assert policy.substitute == {"db": f"{folder}/fake"}
    assert policy.seccomp == f"{folder}/profile.json"
    assert [tool.command for tool in policy.tools.values()] == [
        (f"{folder}/bin/a", "x/y"),
        ("git",),
    ]


def test_paths_in_a_pipe_start_from_the_current_folder():
    read, write = os.pipe()
    os.write(write, b'read = "data"')
    os.close(write)
    with open(read):
        assert Policy.load(f"/dev/fd/{read}").read == (os.path.abspath("data"),)


BAD = {
    "but this pyjail reads 1; upgrade": "format = 2\nnew_key = 1",
    "format must be": "format = true",
    "put text in quotes": "memory = 512M\n",
    "straight quotes": "memory = “1G”\n",
    "neither JSON nor YAML": "memory: 1G\n",
    "Markdown": "```toml\n",
    "is given twice": "cpus = 1\nCPUS = 2",
    "not UTF-8": b"# caf\xe9",
    "over 1M": "#" * (2 << 20),
    "nested more than": "a = " + "[" * 100_000,
    "more than 32 deep": "a" + ".a" * 400_000 + " = 1",
    "32 deep": "a = " + "[" * 40 + "]" * 40,
    "too many digits": "cpus = " + "9" * 10_000,
    "got a date": "timeout = 2020-01-01",
    "does not belong in a file": 'secrets.T = { value = "x", hosts = "example.com" }',
    "http.methdos: unknown key, did you mean 'methods'?": '[[http]]\nmethdos = "GET"',
}


@pytest.mark.parametrize("fragment", BAD)
def test_bad_files(load, fragment):
    message = complaint(load, BAD[fragment])
    assert "policy.toml: " in message
    assert fragment in message


def test_files_that_cannot_be_read(tmp_path):
    assert "No such file" in complaint(Policy.load, tmp_path / "absent\n")
    assert "Is a directory" in complaint(Policy.load, tmp_path)
    assert "expected a path" in complaint(Policy.load, None)
