"""A child process for the tests: loads a filter, makes calls, and prints what happened.

It reads (filter's fields or None, steps) from stdin. A step is a shell command, a list of a call's
number and arguments, or machine code. A thread that predates the filter stands in for init.
"""

import ctypes
import fcntl
import json
import marshal
import mmap
import os
import queue
import resource
import struct
import sys
import threading

SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
PR_SET_NO_NEW_PRIVS = 38
NOTIF_RECV, NOTIF_SEND = 0xC0502100, 0xC0182101
libc = ctypes.CDLL(None, use_errno=True)


def serve(fields, listeners, heard):
    listener = listeners.get()
    while True:
        request = bytearray(80)
        try:
            fcntl.ioctl(listener, NOTIF_RECV, request)
            ident, _, _, number = struct.unpack_from("=QIIi", request)
            heard.append(number)
            errno = fields["errnos"].get(number, fields["default_errno"])
            answer = (0, 1) if number in fields["watched"] else (-errno, 0)
            fcntl.ioctl(listener, NOTIF_SEND, struct.pack("=QqiI", ident, 0, *answer))
        except FileNotFoundError:  # the caller was interrupted
            pass


def load(fields, heard):
    listeners = queue.Queue()
    threading.Thread(target=serve, args=(fields, listeners, heard), daemon=True).start()
    code = ctypes.create_string_buffer(fields["program"])
    header = struct.pack("HP", len(fields["program"]) // 8, ctypes.addressof(code))
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener = libc.syscall(SECCOMP, 1, 8, header)
    assert listener >= 0, os.strerror(ctypes.get_errno())
    listeners.put(listener)


def take(step):
    if isinstance(step, str):
        return os.system(f"exec >&2; {step}")
    if isinstance(step, bytes):
        page = mmap.mmap(-1, len(step), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(step)
        return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
    args = [*step, 0, 0, 0, 0, 0, 0][:7]
    failed = libc.syscall(*[a if isinstance(a, bytes) else ctypes.c_long(a) for a in args]) < 0
    return ctypes.get_errno() if failed else 0


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    fields, steps = marshal.load(sys.stdin.buffer)
    heard = []
    if fields:
        load(fields, heard)
    print(json.dumps([[take(step) for step in steps], heard]))
