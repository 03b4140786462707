"""Run untrusted programs in a jail, with the interface of `subprocess`.

    done = jail.run(["python", "script.py"], policy=jail.Policy(memory="256M"))

The names below are the whole public interface. Each is loaded on first use, so that the command
line and the helper processes import only what they need.
"""

from jail import forks, imports  # noqa: F401  # their hooks must be there before the first use

_HOMES = {
    "api.aio": ("create_subprocess_exec", "create_subprocess_shell"),
    "api.async_interpreter": ("AsyncInterpreter",),
    "api.async_sandbox": ("AsyncSandbox",),
    "api.calls": (
        "assess",
        "call",
        "check_call",
        "check_output",
        "getoutput",
        "getstatusoutput",
        "run",
    ),
    "api.interpreter": ("Interpreter",),
    "api.popen": ("Popen",),
    "api.results": ("CalledProcessError", "CompletedProcess", "SubprocessError", "TimeoutExpired"),
    "api.sandbox": ("Sandbox",),
    "sandbox.cells.session": ("CellResult",),
    "stdio.streams": ("DEVNULL", "PIPE", "STDOUT"),
    "exceptions": ("ConflictError", "JailError", "PolicyError", "RefusedError", "UnavailableError"),
    "policy": ("Policy",),
    "receipt": ("Assessment", "Event", "Receipt"),
    "workspace.changes": ("Changes",),
}

__all__ = [
    "DEVNULL", "PIPE", "STDOUT", "Assessment", "AsyncInterpreter", "AsyncSandbox",
    "CalledProcessError", "CellResult", "Changes", "CompletedProcess",
    "ConflictError", "Event", "Interpreter", "JailError", "Policy", "PolicyError", "Popen",
    "Receipt", "RefusedError", "Sandbox", "SubprocessError", "TimeoutExpired", "UnavailableError",
    "assess", "call", "check_call", "check_output", "create_subprocess_exec",
    "create_subprocess_shell", "getoutput", "getstatusoutput", "run",
]  # fmt: skip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import SubprocessError

    from jail.api.aio import create_subprocess_exec, create_subprocess_shell
    from jail.api.async_interpreter import AsyncInterpreter
    from jail.api.async_sandbox import AsyncSandbox
    from jail.api.calls import (
        assess,
        call,
        check_call,
        check_output,
        getoutput,
        getstatusoutput,
        run,
    )
    from jail.api.interpreter import Interpreter
    from jail.api.popen import Popen
    from jail.api.results import CalledProcessError, CompletedProcess, TimeoutExpired
    from jail.api.sandbox import Sandbox
    from jail.exceptions import (
        ConflictError,
        JailError,
        PolicyError,
        RefusedError,
        UnavailableError,
    )
    from jail.policy import Policy
    from jail.receipt import Assessment, Event, Receipt
    from jail.sandbox.cells.session import CellResult
    from jail.stdio.streams import DEVNULL, PIPE, STDOUT
    from jail.workspace.changes import Changes
else:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                if module.startswith(("api.", "sandbox.", "stdio.")):
                    from jail.host import platform

                    platform.require()
                globals()[name] = getattr(__import__(f"jail.{module}", fromlist=names), name)
                return globals()[name]
        raise AttributeError(f"module 'jail' has no attribute {name!r}")

    def __dir__():
        return __all__


del TYPE_CHECKING
