import asyncio
import functools
import os
import threading
from asyncio.subprocess import PIPE, STDOUT
from concurrent.futures import ThreadPoolExecutor

import pytest

import jail
from tests.support import PATIENCE, eventually, sleepers, unique_seconds

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error")]
both = pytest.mark.parametrize("aio", [asyncio, jail], ids=["asyncio", "jail"])


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@both
@in_a_loop
async def test_communicate(aio):
    data = os.urandom(1 << 20)
    line = "cat; echo err >&2; exit 3"
    process = await aio.create_subprocess_shell(line, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert isinstance(process, asyncio.subprocess.Process) and process.returncode is None
    assert await process.communicate(data) == (data, b"err\n")
    assert process.returncode == await process.wait() == 3


@both
@in_a_loop
async def test_a_conversation(aio):
    process = await aio.create_subprocess_exec("cat", stdin=PIPE, stdout=PIPE, stderr=STDOUT)
    process.stdin.write(b"one\ntwo\n")
    await process.stdin.drain()
    assert await process.stdout.readline() == b"one\n"
    process.stdin.close()
    await process.stdin.wait_closed()
    assert [line async for line in process.stdout] == [b"two\n"]
    assert (await process.wait(), process.stderr) == (0, None)


@both
@in_a_loop
async def test_input_that_nobody_reads(aio):
    process = await aio.create_subprocess_exec("true", stdin=PIPE)
    assert await process.communicate(bytes(1 << 20)) == (None, None)


@both
@in_a_loop
async def test_a_wait_that_times_out_does_not_kill(aio):
    process = await aio.create_subprocess_exec("sleep", "99")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(process.wait(), 0.05)
    process.terminate()
    assert await process.wait() == -15
    with pytest.raises(ProcessLookupError):
        process.kill()


@both
@in_a_loop
async def test_failures_to_start(aio):
    with pytest.raises(FileNotFoundError):
        await aio.create_subprocess_exec("no-such-program", stdout=PIPE)
    for options in ({"text": True}, {"shell": True}, {"bufsize": 1}, {"encoding": "ascii"}):
        with pytest.raises(ValueError, match="must be"):
            await aio.create_subprocess_exec("true", **options)
    with pytest.raises(ValueError, match="must be a string"):
        await aio.create_subprocess_shell(["true"])


@both
@in_a_loop
async def test_many_at_once(aio):
    async def echo(number):
        process = await aio.create_subprocess_exec("echo", str(number), stdout=PIPE)
        return int((await process.communicate())[0])

    assert await asyncio.gather(*map(echo, range(20))) == list(range(20))


@in_a_loop
async def test_receipt_changes_and_max_output():
    policy = jail.Policy(max_output=1000)
    process = await jail.create_subprocess_shell("touch new; yes", stdout=PIPE, policy=policy)
    assert process.receipt is process.changes is None
    with pytest.raises(jail.JailError, match="max_output") as caught:
        await process.communicate()
    assert (caught.value.stdout, caught.value.stderr) == (b"y\n" * 500, None)
    assert (process.receipt.reason, [change.path for change in process.changes]) == (
        "output",
        ["new"],
    )


class Approval:
    """It holds up a start until it is given."""

    def __init__(self):
        self.asked, self.given = threading.Event(), threading.Event()
        self.options = {"approve": self, "policy": jail.Policy(confirm_at=0)}

    def __call__(self, request):
        self.asked.set()
        return self.given.wait(PATIENCE)

    async def is_asked(self):
        while not self.asked.is_set():
            await asyncio.sleep(0.005)


@in_a_loop
async def test_neither_the_loop_nor_its_executor_waits_for_a_start():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    approval = Approval()
    start = asyncio.create_task(jail.create_subprocess_exec("true", **approval.options))
    await approval.is_asked()
    await asyncio.to_thread(approval.given.set)
    assert await (await start).wait() == 0


def test_a_start_that_is_cancelled_leaves_nothing():
    approval, seconds = Approval(), unique_seconds()
    before = set(threading.enumerate())

    async def main():
        start = jail.create_subprocess_exec("sleep", seconds, stdout=PIPE, **approval.options)
        tasks = [asyncio.create_task(start)]
        await approval.is_asked()
        return tasks

    assert asyncio.run(main())[0].cancelled()
    approval.given.set()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert not sleepers(seconds)


def test_a_wait_that_is_abandoned_at_shutdown_ends_the_jail():
    seconds = unique_seconds()

    async def main():
        process = await jail.create_subprocess_exec("sleep", seconds, stdin=PIPE, stdout=PIPE)
        waiting = asyncio.create_task(process.wait())
        await asyncio.sleep(0)
        assert sleepers(seconds)
        return process, waiting

    process, waiting = asyncio.run(main())
    assert waiting.cancelled() and process.returncode == -9 and not sleepers(seconds)
