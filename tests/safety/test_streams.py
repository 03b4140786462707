"""Neither input nor output is cut in silence."""

import asyncio
import os
import resource
import signal
import socket
import subprocess

import pytest

import jail
from tests.support import PYJAIL, bare, jailed, python

J = " ".join(PYJAIL) + " exec --runner jail"
READ_ONE = ["sh", "-c", 'read x; echo "$x"']
pytestmark = pytest.mark.usefixtures("ws")


def dropped(receipt):
    return [event.target for event in receipt.events if event.kind == "dropped"]


@pytest.mark.parametrize("flags", ["", "--audit full", "--audit full --sandbox loop"])
def test_a_loop_over_a_pipe_sees_every_line(flags, state):
    done = bare(f"seq 3 | while read x; do {J} {flags} -- true; echo $x; done")
    assert done.stdout == "1\n2\n3\n"


def test_a_loop_over_a_large_file_sees_every_line(outside):
    with open(outside / "in", "w") as file:
        file.write("1\n2\n3\nend\n")
        file.truncate(92 << 20)
    done = bare(f"while read x && [ $x != end ]; do {J} -- true; echo $x; done < {outside}/in")
    assert done.stdout == "1\n2\n3\n"


def holding(kind, data, folder):
    """A descriptor from which `data` can be read."""
    path = folder / "in"
    if kind.endswith("file"):
        path.write_bytes(data)
        os.truncate(path, 92 << 20 if kind == "large file" else len(data))
        return os.open(path, os.O_RDONLY)
    if kind == "pipe":
        read, write = os.pipe()
    elif kind == "fifo":
        os.mkfifo(path)
        write = os.open(path, os.O_RDWR)
        read = os.open(path, os.O_RDONLY)
    elif kind == "tcp":
        with socket.create_server(("127.0.0.1", 0)) as server:
            write = socket.create_connection(server.getsockname()).detach()
            read = server.accept()[0].detach()
    else:
        read, write = (end.detach() for end in socket.socketpair())
    os.write(write, data)
    os.close(write)
    return read


@pytest.mark.parametrize("audit", ["off", "full"])
@pytest.mark.parametrize("kind", ["pipe", "fifo", "unix", "tcp", "small file", "large file"])
def test_only_what_the_program_read_is_taken(kind, audit, outside):
    with open(holding(kind, b"1\n2\n3\n", outside), "rb", 0) as source:
        jailed(["true"], stdin=source, keys={"audit": audit})
        assert jailed(READ_ONE, stdin=source, keys={"audit": audit}).stdout == "1\n"
        assert os.get_blocking(source.fileno())
        assert source.read(4) == b"2\n3\n"


@pytest.mark.parametrize("kind", ["pipe", "fifo", "unix", "tcp", "large file"])
def test_a_program_that_reads_on_gets_every_byte(kind, outside):
    data = os.urandom(15_000).hex()
    with open(holding(kind, data.encode(), outside), "rb", 0) as source:
        assert jailed("head -c 30000", stdin=source, keys={"audit": "full"}).stdout == data


def test_datagrams_that_were_not_read_stay():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs:
        ours.send(b"1\n")
        ours.send(b"2\n")
        assert jailed(READ_ONE, stdin=theirs).stdout == "1\n"
        assert theirs.recv(9, socket.MSG_DONTWAIT) == b"2\n"


def test_a_file_in_proc_is_read_on_from_where_the_program_stopped():
    with open("/proc/filesystems", "rb", 0) as source:
        first, second, *_ = source.read().decode().splitlines(keepends=True)
        source.seek(0)
        assert jailed(READ_ONE, stdin=source).stdout.split() == first.split()
        assert source.readline().decode() == second


@pytest.mark.parametrize("function", [jail.getoutput, jail.getstatusoutput])
@pytest.mark.parametrize(
    ("command", "key", "value"), [("seq 99999", "max_output", 1000), ("sleep 99", "timeout", 0.2)]
)
def test_bare_output_that_a_limit_cut_raises(function, command, key, value):
    with pytest.raises(jail.JailError, match=key) as caught:
        function(command, policy=jail.Policy(**{key: value}))
    assert caught.value.receipt.returncode == -9


def test_getoutput_raises_at_the_default_limit():
    with pytest.raises(jail.JailError, match="max_output"):
        jail.getoutput("seq 1 12000000")


def test_a_failure_of_the_program_s_own_is_no_cut():
    assert jail.getstatusoutput("echo a; exit 3") == (3, "a")


def test_check_output_and_communicate_raise_at_a_limit():
    options = {"policy": jail.Policy(max_output=1000)}
    with pytest.raises(jail.CalledProcessError):
        jail.check_output(["yes"], **options)
    with pytest.raises(jail.JailError, match="max_output") as caught:
        jail.Popen(["yes"], stdout=jail.PIPE, **options).communicate()
    assert caught.value.stdout == b"y\n" * 500

    async def main():
        process = await jail.create_subprocess_exec("yes", stdout=jail.PIPE, **options)
        await process.communicate()

    with pytest.raises(jail.JailError, match="max_output"):
        asyncio.run(main())


def test_output_that_a_stalled_reader_never_took_is_an_event():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        done = jail.run(["yes"], stdout=theirs, policy=jail.Policy(timeout=1))
    assert dropped(done.receipt) == ["output"]


def test_a_background_writer_in_a_sandbox_is_an_event():
    with jail.Sandbox() as box:
        for command, events in [
            ("echo a | cat", []),
            ("sleep 99 &", ["output"]),
            ("exec >/dev/null 2>&1; sleep 99 &", []),
        ]:
            assert dropped(box.run(command, shell=True, capture_output=True).receipt) == events


@pytest.mark.parametrize(
    "command",
    [
        ["head", "-c", "20M", "/dev/zero"],
        ["head", "-c", "1048577", "/dev/zero"],
        ["head", "-c", "1M", "/dev/zero"],
        ["sh", "-c", "head -c 20M /dev/zero; exit $(($? - 100))"],
        python("import os\nfor _ in range(999): os.write(1, bytes(9999))"),
    ],
)
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_the_file_size_limit_holds_as_it_does_unjailed(command, mode, outside):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    def outcome(run, **options):
        (path := outside / "o").write_bytes(b"earlier")
        with open(path, mode) as file:
            status = run(command, stdout=file, stderr=subprocess.DEVNULL, **options).returncode
        return status, path.stat().st_size

    policy = jail.Policy(runner="jail", rlimits={"fsize": "1M"})
    assert outcome(jail.run, policy=policy) == outcome(subprocess.run, preexec_fn=limit)


@pytest.mark.parametrize("start", [f"{J} --rlimit fsize=1M", f"prlimit --fsize=1048576 {J}"])
def test_the_command_holds_a_file_to_the_limit_and_says_so(start, outside):
    (outside / "in").write_bytes(bytes(3 << 20))
    done = bare(f"{start} -- cat < {outside}/in > {outside}/o")
    assert (done.returncode, (outside / "o").stat().st_size) == (128 + signal.SIGXFSZ, 1 << 20)
    assert "file size limit" in done.stderr
