"""`pyjail exec`, after its options have been parsed. This is the hot path: mind the imports."""

from __future__ import annotations

import _signal
import errno
import gc
import os

from jail import errors
from jail.cli.output import CANNOT_RUN, FAILED, NOT_FOUND, TIME_LIMIT, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from jail.lifecycle.call import Call
    from jail.lifecycle.run import Run
    from jail.lifecycle.run_context import RunContext
    from jail.receipt import Receipt

# A terminal sends these to a whole process group; the others are meant for one process.
_FOR_THE_GROUP = (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGHUP)
_FOR_THE_PROGRAM = (_signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGALRM)


class _ApplyInterrupted(KeyboardInterrupt):
    """Holds the signal's number. An apply undoes itself on the way out."""


def plain(command: list[str]) -> NoReturn:
    """With the default policy. The order of the imports lets the jail be built meanwhile."""
    status = FAILED
    gc.disable()  # the imports make no garbage, and after the fork a search for it copies pages
    try:
        from jail.runners.launcher import Launcher

        launcher = Launcher(fork=True)
        from jail.plan.memo import make_plan
        from jail.policy import Policy

        launcher.use_system((plan := make_plan(Policy(), None)).system)
        from jail.runners import choice
        from jail.runners.namespace import pool

        jails = pool.Pool(keep_spares=False, launcher=launcher)
        writes_terminal = os.isatty(1) or os.isatty(2)
        kind = choice.kind_of_jail(reads_terminal=os.isatty(0), needs_init=writes_terminal)
        jails.prepare(plan, kind)
        from jail.lifecycle.call import Call
        from jail.lifecycle.run_context import RunContext

        status = execute(RunContext(None, jails), Call(command, say=say))
        pool.shut_down()
    except KeyboardInterrupt:
        status = 128 + _signal.SIGINT
    except (OSError, errors.JailError) as error:
        say(str(error))
    os._exit(status)  # nothing is buffered, and a tidy shutdown would cost a tenth of the time


def execute(context: RunContext, call: Call, keep: Callable[[Receipt], None] | None = None) -> int:
    """Run it on our own standard streams, and return the status to exit with."""
    from jail.lifecycle.run import Run
    from jail.stdio.streams import Streams

    gc.freeze()
    gc.enable()  # see `plain`
    run = Run(call, context, Streams((0, 1, 2)))
    try:
        run.start(lambda: _forward_signals(run))
        run.wait()
    except _ApplyInterrupted as interrupt:
        from jail.lifecycle.unapplied import not_applied

        assert run.receipt is not None
        say(not_applied("a signal ended the apply", run.receipt, run.changes, in_python=False))
        return 128 + int(interrupt.args[0])
    except OSError as error:
        if error.filename != call.argv[0]:
            raise errors.JailError(f"{error.filename or 'error'}: {error.strerror}") from None
        from jail.cli import hints

        say(hints.cannot_run(run, error))
        return NOT_FOUND if error.errno in (errno.ENOENT, errno.ENOTDIR) else CANNOT_RUN
    finally:
        if keep and run.receipt:
            keep(run.receipt)
    receipt = run.receipt
    assert receipt is not None and receipt.returncode is not None
    if call.say and (receipt.returncode or receipt.changes or receipt.events or run.applied):
        from jail.cli import hints

        for line in hints.after(run):
            call.say(line)
        for line in hints.not_applied(run):
            say(line)
    if run.error:
        raise run.error
    if receipt.reason in ("timeout", "cpu_time"):
        return TIME_LIMIT
    if receipt.reason == "error":
        return FAILED
    return 128 - receipt.returncode if receipt.returncode < 0 else receipt.returncode


def _forward_signals(run: Run) -> None:
    """The jail has a session of its own, so what is sent to us has to be passed on."""
    jailed = run.jailed

    def suspend(number: int, frame: object) -> None:
        if run.streams.terminal:
            run.streams.terminal.give_back()
        jailed.signal_group(_signal.SIGSTOP)
        _signal.signal(number, _signal.SIG_DFL)
        os.kill(os.getpid(), number)
        _signal.signal(number, suspend)
        jailed.signal_group(_signal.SIGCONT)

    def forward(number: int, frame: object) -> None:
        if run.is_applying and number in (*_FOR_THE_GROUP, _signal.SIGTERM):  # the jail has gone
            run.is_applying = False  # a second signal must not cut the undoing short
            raise _ApplyInterrupted(number)
        (jailed.signal_group if number in _FOR_THE_GROUP else jailed.signal)(number)

    handlers: dict[int, Callable[[int, object], None]] = {_signal.SIGTSTP: suspend}
    handlers |= dict.fromkeys(_FOR_THE_GROUP + _FOR_THE_PROGRAM, forward)
    for number, handler in handlers.items():
        if _signal.getsignal(number) != _signal.SIG_IGN:  # as under nohup
            _signal.signal(number, handler)
