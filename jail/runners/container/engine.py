"""podman and docker.

    caller --- keeper --- the engine's client ... the container's init --- program
       `--- a socket, in the stage ------------------'

That init (launcher/container/engine_init.py) serves the caller as a jail's does.
"""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from jail import seccomp
from jail.forks import fork_lock
from jail.host import user
from jail.host.removal import remove_tree
from jail.kernel import descriptors
from jail.kernel.descriptors import Descriptor
from jail.kernel.waiting import GRACE, is_readable
from jail.launcher import wire
from jail.launcher.container.spec import SOCKET, EngineOrder
from jail.launcher.spec import LAYER, TOOLS_SOCKET
from jail.policy.keys import FULL_AUDITS
from jail.runners.connection import JailConnection
from jail.runners.container import client, commands, inside, keeper
from jail.runners.container.staging import Stage
from jail.runners.copied_masks import protect_masks
from jail.runners.enforcement import Enforcement, choose_enforcement
from jail.runners.failures import SetupFailure, expect
from jail.runners.helpers import Launcher
from jail.runners.jailed_process import JailedProcess

if TYPE_CHECKING:
    from jail.launcher.spec import Job, Mount, Watch
    from jail.plan.model import Plan

_LIMITS = ("memory", "processes", "cpus", "cpu_time")
_NOT_THE_IMAGES = (*map(os.fsencode, commands.BLANKED), b"LC_CTYPE", b"HOSTNAME", b"container")


def open_process(
    engine: str,
    binary: str,
    plan: Plan,
    fill: Callable[[JailConnection], None] | None,
    deny_setid: bool,
    untrusted: list[str],
) -> JailedProcess:
    """No program in the `untrusted` places is run on the host."""
    deny_setid = deny_setid or plan.writes_host
    enforcement = _enforcement(engine, plan, deny_setid)
    with ExitStack() as stack:
        try:
            container = stack.enter_context(Container(engine, untrusted))
            container.start(engine, binary, plan, enforcement, deny_setid)
            jailed = EngineProcess(container, enforcement, engine, plan)
            stack.callback(jailed.close)
            jailed.await_ready()
        except OSError as error:
            raise inside.CannotStart(str(error)) from None
        except SetupFailure as failure:
            raise inside.failed(failure, container.output()) from None
        if fill:
            fill(jailed)
            protect_masks(plan, jailed.layer)
        stack.pop_all()
    return jailed


def _enforcement(engine: str, plan: Plan, deny_setid: bool) -> Enforcement:
    policy, caller = inside.hardened(plan.policy), user.current()
    watch, probe = policy.audit in FULL_AUDITS, policy.changes == "apply"
    answer = seccomp.calls_to_answer(policy.memory, policy.cpus)
    filtering = seccomp.load(
        policy.seccomp, deny_setid=deny_setid, watch=watch, probe=probe, answer=answer
    )
    if policy.image:  # the engine's own filter comes first, and allows no listener
        # A probed call would fail there. The supervisor samples the limits in its place.
        plain = seccomp.load(policy.seccomp, deny_setid=deny_setid)
        filtering = seccomp.without_listener(plain)._replace(probed=filtering.probed)
    limited = _LIMITS if commands.can_limit(engine) else ()
    places = dict.fromkeys(limited, (commands.cgroup_version(), ""))
    host_user = user.UNPRIVILEGED_ID if caller.ids[0] == 0 else None
    enforcement = choose_enforcement(policy, filtering, caller, places, host_user, "fork")
    enforced = {
        limit: "runtime" if limit in limited else "watchdog" if limit == "disk" else means
        for limit, means in enforcement.enforced.items()
    }
    rlimits = enforcement.rlimits
    if "processes" in enforcement.setup.sampled:  # init has the program's uid and user namespace
        rlimits = rlimits | {"nproc": (rlimits["nproc"] or 0) + 1}
    setup = enforcement.setup._replace(user=(host_user, host_user) if host_user else caller.ids)
    return enforcement._replace(setup=setup, enforced=enforced, rlimits=rlimits)


class Container:
    """One container's stage, keeper and socket."""

    channel: wire.Socket
    private: list[str]  # its private folders, in the order in which its init sends them
    env: dict[bytes, bytes]  # as its init found it

    def __init__(self, engine: str, untrusted: list[str]) -> None:
        self._held = ExitStack()
        self._owner = os.getpid()
        self._stalled = False
        self._keeper: subprocess.Popen[bytes] | None = None
        self._log = self._hold(descriptors.memfd("pyjail-engine"))
        self.stage = Stage()
        self._hold(Descriptor.fromfd(self.stage.lock))
        self._client_env = client.environment(engine, untrusted, self.stage.empty)
        self.helper: Launcher | None = None  # the supervisor's process

    def __enter__(self) -> Container:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def start(
        self, engine: str, binary: str, plan: Plan, enforcement: Enforcement, deny_setid: bool
    ) -> None:
        stage = self.stage
        with fork_lock:
            self.helper = Launcher(rights="none")
        stage.lay_out(plan, enforcement.setup.user, own_sys=engine == "podman")
        run = commands.run(
            engine, binary, plan, stage, enforcement.setup, deny_setid, self._client_env
        )
        with self.bound(socket.SOCK_SEQPACKET, SOCKET) as listener:
            listener.listen(1)
            ended = self._keep(run, commands.remove(engine, binary, stage), engine)
            deadline = time.monotonic() + inside.PATIENCE
            self._await(listener.fileno(), ended, deadline)
            self.channel = wire.adopt(listener.accept()[0].detach())
        self._held.callback(self.channel.close)
        wire.ask_for_senders(self.channel)
        order = _order(plan, stage, enforcement)
        wire.order(self.channel, "serve", order._values())
        self._await(self.channel.fileno(), ended, deadline)
        report = expect(self.channel, "started")
        self.private = order.private
        self.env = {name: value for name, _, value in map(_split, report[1:])}

    def bound(self, kind: int, path: str) -> socket.socket:
        """A socket at `path` in the container. On the host, the stage's own mode guards it."""
        made = socket.socket(socket.AF_UNIX, kind)
        folder, name = os.path.split(path)
        staged = os.path.basename(self.stage.binds[folder].source)
        short = f"/proc/self/fd/{self.stage.lock}/{staged}/{name}"  # an address has only 107 bytes
        made.bind(short)
        os.chmod(short, 0o666)
        return made

    def _keep(self, run: list[str], remove: list[str], engine: str) -> int:
        """Returns a pidfd of the keeper."""
        own = self._hold(descriptors.pidfd(os.getpid()))
        self._keeper = process = subprocess.Popen(
            [inside.python(), "-I", "-S", keeper.__file__],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            cwd="/",
            env=dict(entry.split("=", 1) for entry in inside.environment()),
            pass_fds=(own, self.stage.lock),
            start_new_session=True,
        )
        assert process.stdin is not None
        cgroups = commands.cgroups_left(engine, self.stage)
        task = {"run": run, "remove": remove, "stage": self.stage.path, "cgroups": cgroups}
        more = {"caller": own, "env": self._client_env}
        process.stdin.write(json.dumps(task | more).encode() + b"\n")
        process.stdin.flush()
        return self._hold(descriptors.pidfd(process.pid))

    def _await(self, wanted: int, ended: int, deadline: float) -> None:
        poll = select.poll()
        for fd in (wanted, ended):
            poll.register(fd, select.POLLIN)
        if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            self._stalled = True
            raise inside.CannotStart(f"it did not start within {inside.PATIENCE:g} s")
        if not is_readable(wanted):
            raise SetupFailure()

    def _hold(self, held: Descriptor) -> int:
        return self._held.enter_context(held).fileno()

    def output(self) -> bytes:
        return os.pread(self._log, 1 << 16, 0)

    def close(self) -> None:
        """Returns when the container and the stage are gone, or the engine has stalled."""
        self._held.close()
        helper, self.helper = self.helper, None
        if helper:
            helper.stop()
            if os.getpid() != self._owner or not helper.reap(GRACE):
                helper.disown()
        process, self._keeper = self._keeper, None
        if process and process.stdin:
            with suppress(OSError):
                process.stdin.close()
        if os.getpid() != self._owner:  # a forked child lets go, and no more
            return
        if process is None:
            remove_tree(self.stage.path, ignore_errors=True)
            return
        try:  # an engine that has stalled once is not waited for again
            process.wait(0 if self._stalled else inside.PATIENCE)
        except subprocess.TimeoutExpired:  # the keeper carries on alone, and must not stay a zombie
            threading.Thread(target=process.wait, name="pyjail-keeper", daemon=True).start()
        self._owner = 0


def _split(entry: str) -> tuple[bytes, bytes, bytes]:
    return os.fsencode(entry).partition(b"=")


def _order(plan: Plan, stage: Stage, enforcement: Enforcement) -> EngineOrder:
    return EngineOrder(
        setup=enforcement.setup._values(),
        underneath=b"" if plan.policy.image else inside.underneath(plan.policy),
        private=sorted(stage.private, key=lambda target: stage.private[target].source != LAYER),
        granted={m.target: m.identity for m in stage.binds.values() if m.writable},
        links=stage.links,
        files=stage.generated,
    )


class EngineProcess(JailedProcess):
    runner = "container"

    def __init__(
        self, container: Container, enforcement: Enforcement, engine: str, plan: Plan
    ) -> None:
        self._container, self._plan = container, plan
        assert container.helper and container.helper.supervisor
        super().__init__(container.channel, enforcement, container.helper.supervisor)
        self.runtime = engine

    def _own_limits(self, deadline: float | None) -> Watch:
        """The container's cgroup also counts what its init took to start."""
        watch, started = super()._own_limits(deadline), self._meters.counters()["cpu_ns"] / 1e9
        return watch._replace(cpu_time=watch.cpu_time and watch.cpu_time + started)

    def make_socket(self, family: int, kind: int) -> socket.socket:
        if family == socket.AF_UNIX:
            return self._container.bound(kind, TOOLS_SOCKET)
        return super().make_socket(family, kind)

    def open_private(self, mount: Mount) -> Descriptor:
        if mount.target not in self._container.private:
            raise FileNotFoundError(mount.target)
        disk = self._meters.disks[self._container.private.index(mount.target)]
        return descriptors.open_at(".", os.O_RDONLY | os.O_DIRECTORY, disk)

    def start(self, job: Job, fds: Sequence[int], timeout: float | None) -> None:
        super().start(self._in_image(job) if self._plan.policy.image else job, fds, timeout)

    def _in_image(self, job: Job) -> Job:
        """An image's variables are defaults, and its PATH takes the place of the host's."""
        plan = self._plan
        own = {k: v for k, v in self._container.env.items() if k not in _NOT_THE_IMAGES}
        env = own | job.env
        asked = any(entry.partition("=")[0] == "PATH" for entry in plan.policy.env)
        if b"PATH" in own and not asked and env.get(b"PATH") == os.fsencode(plan.env["PATH"]):
            tools = [env[b"PATH"].partition(b":")[0]] if plan.policy.tools else []
            env[b"PATH"] = b":".join([*tools, own[b"PATH"]])
        return job._replace(env=env)

    def close(self) -> None:
        super().close()
        self._container.close()
