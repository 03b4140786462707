"""Command prefixes that make a restricted host, for that command alone."""

import sys

_FILTER = """
import errno, os, sys
import pyseccomp as seccomp
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for name in sys.argv[1].split():
    rules.add_rule(seccomp.ERRNO(errno.EPERM), name)
rules.load()
os.execv(sys.argv[2], sys.argv[2:])
"""


def filtered(calls="unshare setns mount"):
    return [sys.executable, "-c", _FILTER, calls]


def in_own_namespaces(script):
    """What `script` mounts, and the limits that it sets in /proc/sys/user, are its own."""
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", script, "sh"]


def limited(kind, most):
    return in_own_namespaces(f'echo {most} >/proc/sys/user/max_{kind}_namespaces; exec "$@"')


def masked_proc():
    return in_own_namespaces('mount --bind /dev/null /proc/cmdline; exec "$@"')


def chrooted():
    script = 'mount --rbind / /mnt; /usr/sbin/chroot /mnt env -C "$PWD" "$@"; exit'
    return in_own_namespaces(script)
