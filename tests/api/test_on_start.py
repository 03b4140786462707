"""`on_start=` hands out a way to end a call that another thread is waiting for."""

import threading

import pytest

import jail
from tests.support import jailed, sleepers, unique_seconds


def test_another_thread_can_end_the_run(ws):
    seconds = unique_seconds()
    done = jailed(f"sleep {seconds}", on_start=lambda end: threading.Thread(target=end).start())
    assert (done.returncode, done.receipt.reason) == (-9, "interrupted")
    assert not sleepers(seconds)


def test_a_late_interrupt_spares_the_sandbox(ws):
    given = []
    with jail.Sandbox(policy=jail.Policy(changes="discard")) as sandbox:
        assert sandbox.run(["true"], on_start=given.append).returncode == 0
        assert sandbox.run(["sleep", "0.05"], on_start=lambda _: given[0]()).returncode == 0


def test_an_exception_from_it_ends_the_run(ws):
    seconds = unique_seconds()
    with pytest.raises(ZeroDivisionError):
        jailed(f"sleep {seconds}", on_start=lambda _: 1 / 0)
    assert not sleepers(seconds)


def test_bad_uses_are_refused(ws):
    with pytest.raises(TypeError, match="must be a function"):
        jail.run(["true"], on_start=1)
    with pytest.raises(TypeError, match="on_start"):
        jail.Popen(["true"], on_start=print)
