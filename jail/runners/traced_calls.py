"""What to ask of init's tracer, and how to read its reports."""

from __future__ import annotations

from jail import seccomp
from jail.receipt import SystemCall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from jail.launcher.tracing.tracer import Named

_FIELDS = 7  # of one call in a report
_HIGHEST_NUMBER = 1024
# Space-separated calls, and for each of their paths its argument and that of its folder descriptor.
_PATHS = {
    "open creat stat lstat access readlink execve chdir statfs truncate mkdir rmdir unlink mknod"
    " chmod chown lchown utime utimes getxattr lgetxattr listxattr llistxattr setxattr lsetxattr"
    " removexattr lremovexattr": ((0, -1),),
    "openat openat2 newfstatat statx faccessat faccessat2 readlinkat execveat mkdirat unlinkat"
    " mknodat fchmodat fchmodat2 fchownat utimensat futimesat": ((1, 0),),
    "symlink inotify_add_watch": ((1, -1),),
    "symlinkat": ((2, 1),),
    "rename link": ((0, -1), (1, -1)),
    "renameat renameat2 linkat": ((1, 0), (3, 2)),
}


def request(*, only_named: bool, is_warm: bool) -> tuple[Named, bool, int | None]:
    """The arguments of a `Tracer`.

    A trace starts at the program's `execve`, except that a warm program has none.
    """
    numbers = {seccomp.call_name(number): number for number in range(_HIGHEST_NUMBER)}
    named: Named = {numbers[name]: (("connect", 1, -1),) for name in ("connect", "bind")}
    for names, paths in _PATHS.items():
        for name in numbers.keys() & names.split():
            named[numbers[name]] = tuple(("open", *path) for path in paths)
    return named, only_named, None if is_warm else numbers["execve"]


def parse(fields: Sequence[str]) -> list[SystemCall]:
    """Raises ValueError, since nothing that init says is taken on trust."""
    calls = []
    for start in range(0, len(fields), _FIELDS):
        time, thread, number, args, result, *names = fields[start : start + _FIELDS]
        values = tuple(map(int, args.split(",")))
        if len(values) != 6 or not 0 <= float(time) < 1e11:
            raise ValueError
        name, returned = seccomp.call_name(int(number)), int(result) if result else None
        paths = tuple(filter(None, names))
        calls.append(SystemCall(float(time), int(thread), name, values, paths, returned))
    return calls
