"""Run commands on a Debian kernel under QEMU, with this machine's files and cgroup v2 only.

Nothing that the guest writes reaches this machine. The exit status is that of the first command
that failed, 124 past the deadline, and 125 if the guest itself failed.
"""

import argparse
import sys

from guest import GuestError, machine, session


def parse_arguments() -> tuple[argparse.Namespace, list[session.Job]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kernel", choices=["6.1", "6.12"], default="6.1", help="default: 6.1")
    add("--arch", choices=list(machine.BOARDS), default="amd64", help="default: amd64")
    add(
        "--user",
        choices=session.USERS,
        action="append",
        help="who runs COMMAND; repeat it to run COMMAND once as each (default: root)",
    )
    add(
        "--run",
        nargs=2,
        metavar=("USER", "SCRIPT"),
        action="append",
        default=[],
        help="also run this shell script as this user, after COMMAND; may be repeated",
    )
    add("--docker", action="store_true", help="start a Docker daemon for root")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="default: 900")
    add("command", nargs="*", metavar="COMMAND", help="put -- before it")
    options = parser.parse_args()

    jobs = [session.Job(user, ["sh", "-c", script]) for user, script in options.run]
    if options.command:
        jobs[:0] = [session.Job(user, options.command) for user in options.user or ["root"]]
    if not jobs:
        parser.error("nothing to run: give -- COMMAND, or --run USER SCRIPT")
    if any(job.user not in session.USERS for job in jobs):
        parser.error(f"--run takes one of these users: {', '.join(session.USERS)}")
    if options.arch != "amd64" and (options.docker or any(j.user == "systemd" for j in jobs)):
        parser.error("Docker and systemd are only in the amd64 guest")
    return options, jobs


def main() -> int:
    options, jobs = parse_arguments()
    try:
        files = session.files(jobs, options.kernel, options.arch, docker=options.docker)
        return machine.run(options.kernel, options.arch, files, options.timeout)
    except GuestError as error:
        print(f"guest: {error}", file=sys.stderr)
        return error.status
    except OSError as error:
        print(f"guest: {error}; `scripts/test install` sets this machine up", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
