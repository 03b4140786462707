"""What a risk score leads to: refusal, a question, a stronger wall, or nothing."""

from __future__ import annotations

import _thread
import os
import time

from jail import errors, risk
from jail.lifecycle.call import environment
from jail.receipt import Event
from jail.record import Record
from jail.text import RESET_ATTRIBUTES, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias

    from jail.lifecycle.call import Call
    from jail.plan.model import Plan
    from jail.plan.view import PlanView
    from jail.policy import Policy
    from jail.receipt import Assessment

    Approve: TypeAlias = Callable[["Request"], bool]

_MAX_SHOWN = 2000  # characters of a command in a question
_asking = _thread.allocate_lock()


class Request(Record):
    """What `approve` is asked: may this `kind` of thing ("run" or "tool") go ahead?"""

    kind: str
    target: str
    reasons: tuple[str, ...]


def assess(call: Call, plan: Plan, view: PlanView, stdin: bytes | None) -> Assessment:
    argv = call.argv if call.executable is None else [call.executable, *call.argv[1:]]
    policy, env = plan.policy, environment(call, plan)
    if call.python and argv[1] == "-c":
        return risk.assess_python(
            argv[2], cwd=plan.cwd, policy=policy, view=view, stdin=stdin, env=env
        )
    return risk.assess(argv, cwd=plan.cwd, policy=policy, view=view, stdin=stdin, env=env)


def choose_runner(policy: Policy, assessment: Assessment) -> str:
    if policy.runner != "auto":
        return policy.runner
    return "container" if policy.image or _reaches(assessment, policy.escalate_at) else "jail"


def verdict(policy: Policy, assessment: Assessment) -> str:
    if _reaches(assessment, policy.refuse_at):
        return "refuse"
    return "confirm" if _reaches(assessment, policy.confirm_at) else "run"


def decide(
    call: Call, policy: Policy, assessment: Assessment, emit: Callable[[Event], None]
) -> str:
    """The runner to use. Raises RefusedError. Each decision is an event."""

    def record(target: str, allowed: bool, **details: object) -> None:
        emit(Event(time.time(), "approval", target, allowed, 1, {"score": score} | details))

    score = assessment.score
    due = verdict(policy, assessment)
    if due == "refuse":
        record("refuse", False)
        raise errors.RefusedError(
            f"refused: {summary(assessment)}, and refuse_at is {policy.refuse_at};"
            " see `pyjail explain`, or raise --refuse-at"
        )
    if due == "confirm":
        import shlex

        reasons = tuple(map(str, assessment.reasons))
        argv = call.argv if call.executable is None else [call.executable, *call.argv[1:]]
        answer: bool | None = False
        try:
            answer = ask(call.approve, Request("run", shlex.join(argv), reasons))
        finally:  # a question that ends in an exception or Ctrl-C was not approved
            by = "callback" if call.approve else "nobody" if answer is None else "terminal"
            record("confirm", bool(answer), by=by)
        if not answer:
            why = "there is nobody to ask" if answer is None else "it was not approved"
            raise errors.RefusedError(
                f"refused: {summary(assessment)}, which needs approval, and {why};"
                " pass --yes, or approve= in Python"
            )
    runner = choose_runner(policy, assessment)
    if policy.runner == "auto" and _reaches(assessment, policy.escalate_at):
        record("escalate", True, runner=runner)
    return runner


def summary(assessment: Assessment) -> str:
    heaviest = "; ".join(map(str, assessment.reasons[:2]))
    return f"risk {assessment.score}" + (heaviest and f" [{heaviest}]")


def _reaches(assessment: Assessment, threshold: int | None) -> bool:
    return threshold is not None and assessment.score >= threshold


def ask(approve: Approve | None, request: Request) -> bool | None:
    """The answer, or None if there is nobody to give one. Only a plain True approves."""
    return approve(request) is True if approve else _ask_on_terminal(request)


def _ask_on_terminal(request: Request) -> bool | None:
    """Never on standard input, which is the program's and may come from the same source."""
    import termios

    from jail.stdio import terminal

    try:
        fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
    except OSError:
        return None
    try:
        with _asking, terminal.borrowed():
            if os.tcgetpgrp(fd) != os.getpgrp():
                return None
            target = printable(request.target)
            if len(target) > _MAX_SHOWN:
                target = f"{target[:_MAX_SHOWN]} ... and {len(target) - _MAX_SHOWN} more characters"
            lines = [f"pyjail: {request.kind}: {target}", *map("  - {}".format, request.reasons)]
            termios.tcflush(fd, termios.TCIFLUSH)  # an answer must come after its question
            question = "\n".join([*map(printable, lines), "Allow it? [y/N] "])
            os.write(fd, (RESET_ATTRIBUTES + question).encode())
            return os.read(fd, 1024).strip().lower() in (b"y", b"yes")
    except (OSError, termios.error):
        return None
    finally:
        os.close(fd)
