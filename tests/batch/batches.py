"""Running `pyjail batch` from a test."""

import contextlib
import json
import subprocess

from tests.support import PYJAIL, pyjail


def lines(jobs):
    return "".join((job if isinstance(job, str) else json.dumps(job)) + "\n" for job in jobs)


def rows_in(text):
    return [json.loads(line) for line in text.splitlines()]


def batch(jobs, *flags, **options):
    """The finished command. Its `.rows` are in the order of the input."""
    done = pyjail("batch", "-", *flags, input=lines(jobs), **options)
    done.rows = sorted(rows_in(done.stdout), key=lambda row: row["line"])
    return done


@contextlib.contextmanager
def running(*args, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*PYJAIL, "batch", *map(str, args)]
    with subprocess.Popen(command, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def send(process, *jobs):
    process.stdin.write(lines(jobs))
    process.stdin.flush()
