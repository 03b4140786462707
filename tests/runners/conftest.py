import pytest

import jail
from tests.support import IN_GUEST

RUNNERS = [
    *("jail", "landlock", "runsc", "runc", "podman"),
    pytest.param("docker", marks=pytest.mark.docker),
    pytest.param("crun", marks=pytest.mark.docker),
]


class Runner:
    """One way to confine a program: a runner, or the container runner with one runtime."""

    def __init__(self, name):
        self.name = name
        self.is_container = name not in ("jail", "landlock")
        self.keys = (
            {"runner": "container", "runtime": name} if self.is_container else {"runner": name}
        )
        self.flags = [word for key, value in self.keys.items() for word in (f"--{key}", value)]

    def policy(self, **keys):
        return jail.Policy(**self.keys | keys)

    def run(self, command, *, keys=None, **options):
        options = {
            "capture_output": True,
            "text": True,
            "shell": isinstance(command, str),
        } | options
        return jail.run(command, policy=self.policy(**keys or {}), **options)


@pytest.fixture(params=RUNNERS)
def runner(request, ws):
    return Runner(request.param)


@pytest.fixture(autouse=True)
def _no_daemon_but_the_guests(tmp_path, monkeypatch):
    """A developer's own Docker daemon is none of the tests' business."""
    if not IN_GUEST:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
