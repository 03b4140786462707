"""Prints what each filter costs to load: `python -m tests.seccomp.measure`."""

import ctypes
import json
import os
import statistics
import struct
import time

from jail import seccomp
from jail.seccomp import bpf, rules
from tests.seccomp.filtered import PR_SET_NO_NEW_PRIVS, SECCOMP, libc
from tests.seccomp.model import Built, by_libseccomp

ROUNDS = 200


def load_once(program):
    """Milliseconds that the one call takes, in a new process."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        code = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.syscall(SECCOMP, 1, 0, None)  # takes the page faults that follow a fork
        start = time.perf_counter()
        if libc.syscall(SECCOMP, 1, 0, header) == 0:
            os.write(writer, struct.pack("d", time.perf_counter() - start))
        os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as result:
        return struct.unpack("d", result.read())[0] * 1000


def main():
    programs = {
        f"{name}, deny_setid={deny_setid}": seccomp.load(name, deny_setid=deny_setid).program
        for name in seccomp.BUILTIN
        for deny_setid in (False, True)
    }
    table = Built("default", os.uname().machine).table
    linear = by_libseccomp(json.loads(seccomp.read("default")), table)
    programs["default, by libseccomp alone"] = b"".join(struct.pack("=HBBI", *i) for i in linear)
    programs["allow everything"] = struct.pack("=HBBI", bpf.RETURN, 0, 0, rules.ALLOW)
    rounds = [[load_once(program) for program in programs.values()] for _ in range(ROUNDS)]
    for (label, program), times in zip(programs.items(), zip(*rounds, strict=True), strict=True):
        print(f"{label:30} {len(program) // 8:4} instructions {statistics.median(times):6.2f} ms")


if __name__ == "__main__":
    main()
