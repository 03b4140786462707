"""libseccomp, through pyseccomp: the numbers of the calls, and the code that tests an argument."""

from __future__ import annotations

import os
import struct
from typing import Any

from jail import errors
from jail.kernel import handles
from jail.seccomp.rules import ALLOW, KILL_THREAD, MACHINES, U64, Condition, Machine

# Calls that some supported libseccomp does not know. From 424 on, all machines share one numbering.
# The list also marks how far the guard has been reviewed: a later number never runs, whatever
# libseccomp calls it. Before adding a call, decide whether guard.py has to deny it.
_FIRST_SHARED = 424
_SHARED = """
    pidfd_send_signal io_uring_setup io_uring_enter io_uring_register open_tree move_mount fsopen
    fsconfig fsmount fspick pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2
    process_madvise epoll_pwait2 mount_setattr quotactl_fd landlock_create_ruleset landlock_add_rule
    landlock_restrict_self memfd_secret process_mrelease futex_waitv set_mempolicy_home_node
    cachestat fchmodat2 map_shadow_stack futex_wake futex_wait futex_requeue statmount listmount
    lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal setxattrat getxattrat listxattrat
    removexattrat open_tree_attr file_getattr file_setattr listns rseq_slice_yield
""".split()
_X86_64_ONLY = {335: "uretprobe", 336: "uprobe"}
_NO_SUCH_CALL = -1  # a call that only other machines have gets another negative number


def _pyseccomp() -> Any:
    try:
        import pyseccomp
    except ImportError:
        raise errors.UnavailableError(
            "cannot compile the seccomp filter: pyseccomp is missing; run `pip install pyseccomp`"
        ) from None
    except (RuntimeError, OSError, AttributeError):
        raise errors.UnavailableError(
            "cannot compile the seccomp filter: libseccomp is missing; run "
            "`apt install libseccomp2` (the package is `libseccomp` on Fedora, Arch and Alpine)"
        ) from None
    return pyseccomp


def path() -> str:
    """The file that libseccomp was loaded from, or "" if that cannot be told."""
    _pyseccomp()
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = os.fsdecode(maps.read()).split("\n")
    except OSError:
        return ""
    return next((line[line.index("/") :] for line in lines if "/libseccomp" in line), "")


def call_names(machine: Machine) -> list[str]:
    """The names by call number, with "" in the gaps."""
    resolve = _pyseccomp().resolve_syscall
    extra = _X86_64_ONLY if machine == MACHINES["x86_64"] else {}

    def name(number: int) -> str:
        try:
            return str(resolve(machine.audit, number), "ascii")
        except ValueError:
            return extra.get(number, "")

    return [*map(name, range(_FIRST_SHARED)), *_SHARED]


def is_call(name: str) -> bool:
    """Whether any machine has a call of this name."""
    if name in _SHARED or name in _X86_64_ONLY.values():
        return True
    if not (name.isascii() and name.isidentifier()):
        return False
    return bool(_pyseccomp().resolve_syscall(MACHINES["x86_64"].audit, name) != _NO_SUCH_CALL)


def comparison(condition: Condition) -> list[tuple[int, int, int, int]]:
    """A program that returns ALLOW if the condition holds, as (code, jt, jf, k). No masked NE.

    It is compiled for call 0 of x86-64. Both machines lay out arguments alike, so it serves for
    any call of either, also for one that this libseccomp has never heard of.
    """
    seccomp = _pyseccomp()
    arg, op, value, mask = condition
    if mask == U64:
        test = seccomp.Arg(arg, getattr(seccomp, op), value)
    else:
        test = seccomp.Arg(arg, {"EQ": seccomp.MASKED_EQ}[op], mask, value)
    try:
        context = seccomp.SyscallFilter(KILL_THREAD)
        if seccomp.system_arch() != seccomp.Arch.X86_64:
            context.add_arch(seccomp.Arch.X86_64)
            context.remove_arch(seccomp.Arch.NATIVE)
        context.add_rule(ALLOW, "read", test)
        with open(handles.memfd_create("bpf"), "w+b", buffering=0) as file:
            context.export_bpf(file)
            file.seek(0)
            return list(struct.iter_unpack("=HBBI", file.read()))
    except OSError as error:
        raise errors.UnavailableError(
            f"libseccomp could not compile the filter: {error.strerror}; run `pyjail doctor`"
        ) from None
