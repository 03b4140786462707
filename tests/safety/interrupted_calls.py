"""Interrupts one kind of call at many points, and prints the points at which descriptors leaked.

    python interrupted_calls.py KIND COUNT

Python raises KeyboardInterrupt on entering a function, and as a built-in returns. A profile
function sees just those moments, so raising from one is a Ctrl-C that does not depend on timing.
"""

import contextlib
import gc
import itertools
import json
import os
import random
import socket
import sys
import tempfile
import time

import jail

POLICY = jail.Policy(runner="jail", timeout=60)
COMMAND = ["/bin/sh", "-c", "cat; echo more >&2; echo new > file"]
PATIENCE = 5  # seconds for pyjail's threads to finish the run that was interrupted


def open_descriptors():
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            found.add((fd, status.st_dev, status.st_ino, os.readlink(f"/proc/self/fd/{fd}")))
    return found


def interrupted(call, point):
    """Make the call, with a Ctrl-C at this point. Returns where that was, and the points passed."""
    counter, place = itertools.count(), []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(counter) == point:
            while frame:
                place.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
                frame = frame.f_back
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:  # as `threading` reports a Ctrl-C inside one of its locks
        assert isinstance(error.__context__, KeyboardInterrupt), error
    finally:
        sys.setprofile(None)
    return " < ".join(place[:4]), next(counter)


def leaks(call, count, patience=PATIENCE):
    """A spare jail's descriptors come and go, so only those that outlive later calls count."""
    for _ in range(10):  # the first calls leave a spare of a kind that later ones do not take
        call()
    permanent = open_descriptors()
    for _ in range(5):
        _, points = interrupted(call, None)
        permanent &= open_descriptors()

    origins = dict.fromkeys(open_descriptors(), "before any Ctrl-C")
    for point in random.Random(1).sample(range(points), min(count, points)):
        place, _ = interrupted(call, point)
        origins = {found: origins.get(found, place) for found in open_descriptors()}
        call()  # pyjail must still work

    left, deadline = set(origins), time.monotonic() + patience
    while True:
        call()
        gc.collect()
        left &= open_descriptors()
        if len(left) <= len(permanent):
            return []
        if time.monotonic() > deadline:
            return sorted(f"{origins[found]}: {found[-1]}" for found in left - permanent)


def run(start=jail.run, **options):
    done = start(COMMAND, input=b"text", capture_output=True, **options)
    assert done.stdout == b"text"


def popen():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), jail.PIPE)
    with jail.Popen(COMMAND, policy=POLICY, **pipes) as process:
        assert process.communicate(b"text")[0] == b"text"


def with_own_streams(source, sink, sock):
    """The descriptors are the caller's, so the next call fails if pyjail has closed one."""
    source.seek(0)
    command = ["/bin/sh", "-c", "read line; echo $line"]
    jail.run(command, stdin=source, stdout=sink, stderr=sock, policy=POLICY, check=True)


def careless():
    """The control: a Ctrl-C as `os.dup` returns loses the descriptor."""
    fd = os.dup(0)
    os.close(fd)


def main(kind, count):
    with contextlib.ExitStack() as stack:
        if kind == "run":
            return leaks(lambda: run(policy=POLICY), count)
        if kind == "gateway":
            with_tool = POLICY.replace(tools={"greet": {"mock": "hello"}})
            return leaks(lambda: run(policy=with_tool), count)
        if kind == "Popen":
            return leaks(popen, count)
        if kind == "Sandbox":
            sandbox = stack.enter_context(jail.Sandbox(policy=POLICY))
            return leaks(lambda: run(sandbox.run), count)
        if kind == "streams":
            source = stack.enter_context(open(__file__, "rb", buffering=0))
            sink = stack.enter_context(tempfile.TemporaryFile())
            sock, _ = map(stack.enter_context, socket.socketpair())
            return leaks(lambda: with_own_streams(source, sink, sock), count)
        return leaks(careless, count, patience=0)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]))))
