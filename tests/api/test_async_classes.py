"""`AsyncSandbox` and `AsyncInterpreter`."""

import asyncio
import threading

import pytest

import jail
from tests.support import eventually, sleepers, unique_seconds

POLICY = jail.Policy(runner="jail", changes="discard")


async def cancel_once_running(call, seconds):
    task = asyncio.ensure_future(call)
    await asyncio.to_thread(eventually, lambda: sleepers(seconds))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not sleepers(seconds)


def test_they_have_the_methods_of_the_blocking_classes():
    def members(kind):
        return {name for name in dir(kind) if name[0] != "_"}

    assert members(jail.AsyncInterpreter) == members(jail.Interpreter)
    different = {"Popen", "create_subprocess_exec", "create_subprocess_shell"}
    assert members(jail.AsyncSandbox) ^ members(jail.Sandbox) == different


def test_a_sandbox_from_start_to_end(ws, state):
    async def main():
        with pytest.raises(jail.JailError, match="async with"):
            await jail.AsyncSandbox().run(["true"])
        async with jail.AsyncSandbox("task", jail.Policy(runner="jail")) as box:
            await box.write_file("tool", "#!/bin/sh\necho one", mode=0o755)
            first = await box.snapshot()
            assert await box.check_output(["./tool"], text=True) == "one\n"
            assert await box.call(["false"]) == 1
            with pytest.raises(jail.CalledProcessError):
                await box.check_call(["false"])
            # Neither of these two can end unless the loop goes on to start the other.
            await box.check_call(["mkfifo", "/tmp/pipe"])
            both = box.getoutput("cat /tmp/pipe"), box.getstatusoutput("echo hi > /tmp/pipe")
            assert await asyncio.gather(*both) == ["hi", (0, "")]
            process = await box.create_subprocess_shell("cat > tool", stdin=jail.PIPE)
            await process.communicate(b"two")
            async with box.fork() as copy:
                await box.rollback(first)
                assert await copy.read_file("tool") == b"two"
                assert len(await copy.changes()) == 1
        box = await jail.AsyncSandbox.open("task")
        assert (box.name, await box.getoutput("./tool")) == ("task", "one")
        await box.close()
        with pytest.raises(jail.JailError, match="closed"):
            await box.run(["true"])

    asyncio.run(main())


def test_cancelling_a_call_ends_its_processes_and_no_others(ws, state):
    async def main():
        async with jail.AsyncSandbox(policy=POLICY) as box:
            other = await box.create_subprocess_exec("cat", stdin=jail.PIPE, stdout=jail.PIPE)
            for method in (box.getoutput, lambda line: box.run(line, shell=True)):
                seconds = unique_seconds()
                await cancel_once_running(method(f"setsid sleep {seconds} & wait"), seconds)
            assert await other.communicate(b"alive") == (b"alive", None)

    asyncio.run(main())


def test_a_cancelled_cell_leaves_the_variables_and_a_waiting_one_never_runs(ws, state):
    async def main():
        async with jail.AsyncSandbox(policy=POLICY) as box:
            seconds = unique_seconds()
            await box.run_python("x = 1")
            code = f"import subprocess; subprocess.run(['sleep', '{seconds}'])"
            running, waiting = (asyncio.ensure_future(box.run_python(c)) for c in (code, "x = 2"))
            await asyncio.sleep(0)
            waiting.cancel()
            await cancel_once_running(running, seconds)
            assert (await box.run_python("x")).value == "1"

    asyncio.run(main())


def test_a_yes_after_the_cancellation_starts_nothing(ws, state):
    asked, cancelled, decided, events = threading.Event(), threading.Event(), threading.Event(), []

    def approve(request):
        asked.set()
        return cancelled.wait(60)

    def on_event(event):
        events.append((event.target, event.allowed))
        decided.set()

    async def main():
        async with jail.AsyncSandbox(policy=POLICY.replace(confirm_at=0)) as box:
            task = asyncio.ensure_future(box.run(["true"], approve=approve, on_event=on_event))
            await asyncio.to_thread(asked.wait, 60)
            task.cancel()
            await asyncio.wait([task])
            cancelled.set()
            await asyncio.to_thread(decided.wait, 60)

    asyncio.run(main())
    assert events == [("confirm", False)]


def test_a_cancelled_opening_frees_the_name(ws, state):
    async def main():
        task = asyncio.ensure_future(jail.AsyncSandbox("task", POLICY))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        async with jail.AsyncSandbox.open("task") as box:
            assert task.cancelled() and await box.call(["true"]) == 0

    asyncio.run(main())


def test_an_interpreter_runs_and_is_cancelled(ws, state):
    (ws / "script.py").write_text("import sys; print(sys.argv[1])")

    async def main():
        async with jail.AsyncInterpreter(policy=POLICY) as python:
            seconds = unique_seconds()
            await cancel_once_running(
                python.run(f"import os; os.system('sleep {seconds}')"), seconds
            )
            done = await python.run_file("script.py", ["x"], capture_output=True)
            assert done.stdout == b"x\n"

    asyncio.run(main())
