"""The process that becomes the program. It is confined before it learns what it will run."""

from __future__ import annotations

import _signal
import errno
import fcntl
import os
import resource

from jail.kernel import process, seccomp
from jail.launcher import identity, wire
from jail.launcher.spec import Job
from jail.launcher.steps import StepError, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.kernel.landlock import Ruleset
    from jail.launcher.init import Jail
    from jail.launcher.spec import Setup
    from jail.launcher.warm.run import Preloaded

preloaded: Preloaded | None = None  # set in a warm launcher

_SAMPLE = {b"VARIABLE_%d" % n: b"x" * 8 * n for n in range(12)}
_REHEARSAL = Job([b"/dev/null/"], b"/dev/null/", _SAMPLE, ".", 0o077, {}, (0,))


def main(jail: Jail, caller: wire.Socket, supervisor: wire.Socket) -> None:
    jail.group.join()
    confine(jail.setup, jail.outside.proc, jail.users)
    lasting, filtering = jail.setup.lasting, jail.setup.seccomp
    # In a sandbox, we have inherited the Landlock rules from the warden.
    ruleset = None if lasting else jail.root.ruleset
    wait_and_run(caller, supervisor, filtering, ruleset, has_time=jail.has_time, when_asked=lasting)


def confine(setup: Setup, proc: int, users: int | None = None) -> None:
    """For a process that is in the jail's cgroups. `users` is a user namespace to share."""
    forgo_huge_pages(setup)
    with step("create a cgroup namespace", "namespaces"):
        process.unshare(process.CLONE_NEWCGROUP)
    # The program's user namespace lies below the one that owns the jail's other namespaces, so
    # even its capabilities would be worth nothing there.
    with step("create a user namespace", "namespaces"):
        identity.leave_root(setup.host_user)
        if users is not None:
            process.setns(users)
        else:
            identity.enter_user_namespace(proc, setup.user)
            identity.write(proc, "self/oom_score_adj", "1000")  # before anything of the host's
    with step("drop privileges"):
        process.prctl(process.PR_SET_DUMPABLE, 0)
        process.drop_privileges()


def forgo_huge_pages(setup: Setup) -> None:
    """A peak between the watchdog's looks is told by its page faults, which huge pages hide."""
    if setup.memory and not any("memory" in limits for _, _, limits in setup.cgroups):
        process.prctl(process.PR_SET_THP_DISABLE, 1)


def wait_and_run(
    caller: wire.Socket,
    supervisor: wire.Socket,
    filtering: dict[str, Any] | None,
    ruleset: Ruleset | None,
    *,
    has_time: bool = False,
    when_asked: bool = False,
) -> None:
    """With `when_asked`, it says that it is ready only in answer to the caller."""
    keep = ruleset.fd if ruleset else None
    get_ready(caller, supervisor, filtering, keep=keep, has_time=has_time)
    process.mask_signals(process.SET_MASK, 0)
    if when_asked and wire.take_order(caller)[0] != ("ready?",):
        return
    wire.report(caller, "ready")
    order, fds = wire.take_order(caller)
    enforce(ruleset)  # only now are its rules complete
    if not (job := take_on(order, fds, caller, supervisor)):
        return
    if filtering and not filtering["builtin"]:
        _load_filter(filtering, supervisor, close=job.python)
    elif filtering and filtering["watched"]:
        process.prctl(process.PR_SET_DUMPABLE, 1)  # or the audit could not read the first exec
    if order[0] == "offer" and wire.take_order(caller)[0] != ("go",):
        return
    if job.python and preloaded:
        supervisor.close()
        preloaded.run(job, caller)
    _execute(job)


def get_ready(
    caller: wire.Socket,
    supervisor: wire.Socket,
    filtering: dict[str, Any] | None,
    *,
    keep: int | None,
    has_time: bool = False,
) -> None:
    """Leave nothing of the launcher's: no descriptor but `keep`, and no signal ignored."""
    process.prctl(process.PR_SET_NAME, b"pyjail-spare")
    process.close_all_but(filter(None, (caller.fileno(), supervisor.fileno(), keep)))
    for _ in range(3):  # the streams that a job leaves out
        os.set_inheritable(os.open("/dev/null", os.O_RDWR), True)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    if preloaded:
        preloaded.streams.drop_output()
    if has_time:
        rehearse()
    # A user's profile may deny what the later steps need, so it has to come last.
    if filtering and filtering["builtin"]:
        _load_filter(filtering, supervisor, close=True)


def enforce(ruleset: Ruleset | None) -> None:
    if ruleset:
        with step("enforce the Landlock rules"):
            ruleset.enforce()
        os.close(ruleset.fd)


def take_on(
    order: tuple[Any, ...], fds: list[int], caller: wire.Socket, supervisor: wire.Socket
) -> Job | None:
    """All that a job needs before `execve`. None if the caller has gone without sending one."""
    if order[0] == "closed":
        return None
    job = Job(*order[1])
    if job.fds and max(job.fds) > 2:
        _make_room(max(job.fds), fds, caller, supervisor)
    _set_up(job, fds)
    return job


def rehearse() -> None:
    """Walk through a job that cannot start.

    After a fork, the first touch of each page costs a copy, and a job touches about a hundred.
    Paying for them now takes a third of a millisecond off the call.
    """
    near, far = wire.pair()
    wire.order(near, "job", _REHEARSAL._values(), fds=[0])
    order, fds = wire.take_order(far)
    try:
        _set_up(job := Job(*order[1]), fds)
        resource.setrlimit(resource.RLIMIT_CORE, resource.getrlimit(resource.RLIMIT_CORE))
        if preloaded:
            preloaded.rehearse()
        else:
            _execute(job)
    except StepError:
        pass
    near.close()
    far.close()


def _load_filter(filtering: dict[str, Any], supervisor: wire.Socket, *, close: bool) -> None:
    with step("load the seccomp filter", "seccomp"):
        listener = seccomp.load(filtering["program"], listen=filtering["notify"])
        if listener is not None:
            wire.report(supervisor, "listener", fds=[listener])
            if close:  # execve would do it, and a user's profile need not allow close
                os.close(listener)


def _make_room(highest: int, fds: list[int], *channels: wire.Socket) -> None:
    """Move all that we hold above the numbers that the job wants."""

    def lifted(fd: int) -> int:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, highest + 1)
        os.close(fd)
        return moved

    with step("pass descriptors", "rlimit"):
        fds[:] = map(lifted, fds)
        for channel in channels:
            family, kind = channel.family, channel.type
            wire.Socket.__init__(channel, family, kind, 0, lifted(channel.detach()))


def _set_up(job: Job, fds: list[int]) -> None:
    for number, fd in zip(job.fds, fds, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    if job.new_session:
        os.setsid()
    elif job.new_group or job.terminal is not None:
        os.setpgid(0, 0)
        if job.terminal is not None and job.foreground:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTTOU])
            os.tcsetpgrp(job.terminal, os.getpid())
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    with step(job.cwd, "cwd"):
        os.chdir(job.cwd)
    os.umask(job.umask)
    for name, wanted in job.rlimits.items():
        which = getattr(resource, f"RLIMIT_{name.upper()}")
        ceiling = resource.getrlimit(which)[1]
        # A ceiling that is already lower holds the program at least as tightly.
        lower = wanted is not None and (ceiling == resource.RLIM_INFINITY or wanted < ceiling)
        value = wanted if wanted is not None and lower else ceiling
        resource.setrlimit(which, (value, value))


def _execute(job: Job) -> None:
    codes = []
    for path in candidates(job):
        try:
            os.execve(path, job.argv, job.env)
        except OSError as error:
            codes.append(error.errno or 0)
    raise cannot_execute(codes)


def candidates(job: Job) -> list[bytes]:
    """Search PATH as `subprocess` does, but among the files that the jail sees."""
    if b"/" in job.executable:
        return [job.executable]
    folders = job.env.get(b"PATH", os.defpath.encode()).split(b":")
    paths = [(folder or b".") + b"/" + job.executable for folder in folders]
    # Only attempts that can succeed, so that a full audit is not a list of misses.
    return [path for path in paths if os.access(path, os.F_OK)] or paths[-1:]


def cannot_execute(codes: list[int]) -> StepError:
    telling = [code for code in codes if code not in (errno.ENOENT, errno.ENOTDIR)]
    return StepError("run the program", (telling or codes)[0], "exec")
