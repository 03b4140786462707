"""The sandbox provider `pyjail`, which Inspect AI finds by entry point. See docs/agents.md."""

from __future__ import annotations

import errno
import os
from typing import Literal, overload

from jail import JailError, Policy, PolicyError, RefusedError, Sandbox
from jail.integrations.extras import needs

with needs("inspect"):
    import anyio
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

    from jail.integrations.commands import Commands, Finished, in_thread, remarks, with_remarks

Config = SandboxEnvironmentConfigType | None

_MAX_OUTPUT = "the policy's max_output"
_NOT_STARTED = {errno.ENOENT: 127, errno.ENOTDIR: 127}  # as a shell has it; otherwise 126


@sandboxenv(name="pyjail")
class JailEnvironment(SandboxEnvironment):
    """One `Sandbox` for each sample. The config, if any, is the path of a policy file."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._commands = Commands(sandbox)
        self._user_names: list[str] = []

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * len(os.sched_getaffinity(0))

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        _policy(task_name, config)  # a mistake then stops the task once, and not every sample

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await in_thread(lambda: Sandbox(policy=_policy(task_name, config))))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await in_thread(environment.as_type(cls)._commands.sandbox.close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            await self._check_user(user)
            whole = await self._commands.environment() | env if env else None
            data = input.encode() if isinstance(input, str) else input or b""
            done = await self._commands.run_async(cmd, data, cwd=cwd, env=whole, timeout=timeout)
        except RefusedError as error:  # Inspect shows this kind to the model, and goes on
            raise PermissionError(errno.EACCES, f"pyjail: {error}") from error
        except JailError as error:
            raise SandboxUnavailableError(f"pyjail: {error}") from error
        except PermissionError:
            raise
        except OSError as error:
            return ExecResult(False, _NOT_STARTED.get(error.errno or 0, 126), "", f"{error}\n")
        return _result(done)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._check_user(user)
        try:
            await in_thread(lambda: self._commands.sandbox.write_file(file, contents))
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
            raise PermissionError(errno.EACCES, error.strerror, file) from None

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        await self._check_user(user)
        try:
            data = await in_thread(lambda: self._commands.sandbox.read_file(file))
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(_MAX_OUTPUT, None) from None
        if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def _check_user(self, user: str | None) -> None:
        """A jail has one user, who may be asked for by name or by number."""
        if user is None:
            return
        if not self._user_names:
            done = await self._commands.run_async(
                ["/bin/sh", "-c", "command -p id -u; command -p id -un"]
            )
            self._user_names = done.stdout.decode(errors="replace").split()
        if user not in self._user_names:
            raise SandboxUserUnsupportedError(
                f"a jail has one user, so it cannot act as {user!r}; leave out user="
            )


def _policy(task_name: str, config: Config) -> Policy:
    if not isinstance(config, str | None):
        raise PolicyError('the config must be a policy file; use sandbox=("pyjail", "policy.toml")')
    policy = Policy() if config is None else Policy.load(config)
    if policy.workspace_mode == "auto" and policy.workspace is None:
        policy = policy.replace(workspace_mode="empty")  # an eval's own folder holds its answers
    return policy.replace(labels={"task": task_name, **policy.labels})


def _result(done: Finished) -> ExecResult[str]:
    limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    stdout, stderr = (data[-limit:].decode(errors="replace") for data in (done.stdout, done.stderr))
    if done.receipt.reason == "timeout":
        raise SandboxTimeoutError(remarks(done.receipt)[0], stdout + stderr, reason="command")
    if done.receipt.reason == "output":
        raise OutputLimitExceededError(_MAX_OUTPUT, stdout + stderr)
    if max(len(done.stdout), len(done.stderr)) > limit:
        name = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
        raise OutputLimitExceededError(name, stdout + stderr)
    said = remarks(done.receipt) if done.status else []
    return ExecResult(done.status == 0, done.status, stdout, with_remarks(stderr, said))
