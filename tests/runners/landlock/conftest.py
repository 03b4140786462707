from tests.host.conftest import _no_docker_daemon, any_abi

__all__ = ["_no_docker_daemon", "any_abi"]
