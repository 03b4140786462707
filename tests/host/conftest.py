import pytest

from jail.kernel import landlock


@pytest.fixture(autouse=True)
def _no_docker_daemon(tmp_path, monkeypatch):
    """`doctor` tries each runtime, and a developer's own daemon is none of the tests' business."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


@pytest.fixture(params=["this kernel", "ABI 4"])
def any_abi(request, monkeypatch):
    """Linux 6.8, as in Ubuntu 24.04, has ABI 4. Its rules are asked for here, and no later one."""
    if request.param == "ABI 4":
        monkeypatch.setattr(landlock, "abi", lambda: 4)
