from tests.host.conftest import _no_docker_daemon

__all__ = ["_no_docker_daemon"]
