"""A fault at the nth system call that changes a disk."""

import errno
import os
import signal

from jail.workspace.apply import rename

CALLS = "rename mkdir symlink link unlink rmdir pwrite ftruncate fchmod chmod utime fsync".split()


class Fault:
    """`kind` is kill, interrupt, full (one ENOSPC) or stays full (ENOSPC from then on)."""

    def __init__(self, patch, kind, at):
        self.kind, self.at, self.calls = kind, at, 0
        for name in (*CALLS, "open"):
            patch.setattr(os, name, self._wrap(name, getattr(os, name)))
        patch.setattr(rename, "renameat2", self._wrap("renameat2", rename.renameat2))

    @property
    def fired(self):
        return self.calls > self.at

    def _wrap(self, name, real):
        def call(*args, **named):
            if name != "open" or args[1] & os.O_CREAT:
                self._count()
            return real(*args, **named)

        return call

    def _count(self):
        self.calls += 1
        if self.calls == self.at + 1 or (self.fired and self.kind == "stays full"):
            if self.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.kind == "interrupt":
                raise KeyboardInterrupt
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
