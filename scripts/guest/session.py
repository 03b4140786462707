"""Write down what one boot is to do, as files for the initramfs."""

import os
import shlex
import sysconfig
from pathlib import Path
from typing import NamedTuple

from guest import images

USERS = ["root", "delegated", "plain", "systemd"]
HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]


class Job(NamedTuple):
    user: str
    command: list[str]


def files(jobs: list[Job], series: str, arch: str, *, docker: bool) -> dict[str, bytes]:
    foreign = arch != "amd64"
    # Other packages of this interpreter serve a foreign guest, as far as they are pure Python.
    libraries = sysconfig.get_path("purelib") if foreign else ""
    settings = {
        "ROOT": images.foreign_root(arch) if foreign else "/",
        "MODULES": images.kernel(series, arch) / "lib/modules",
        "DOCKER": images.docker() if docker else "",
        "SYSTEMD": "yes" if any(job.user == "systemd" for job in jobs) else "",
        "LIBRARIES": libraries,
        "CHECKOUT": CHECKOUT,
        "FOLDER": Path.cwd(),
    }
    script = [f"{name}={shlex.quote(str(value))}" for name, value in settings.items()]
    script.append("each_job() {")
    script += [shlex.join(["run", job.user, *_environment(), *job.command]) for job in jobs]
    script.append("}\n")
    return {
        "init": (HERE / "init.sh").read_bytes(),
        "jobs.sh": (HERE / "jobs.sh").read_bytes(),
        "systemd.sh": (HERE / "systemd.sh").read_bytes(),
        "session.sh": os.fsencode("\n".join(script)),
    }


def _environment() -> list[str]:
    passed = {name: value for name, value in os.environ.items() if name.startswith("PYJAIL_TEST_")}
    passed |= {
        "PATH": os.environ.get("PATH", os.defpath),
        "LANG": "C.UTF-8",
        "PYJAIL_TEST_GUEST": "1",
    }
    return [f"{name}={value}" for name, value in passed.items()]
