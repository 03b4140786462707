import asyncio
import inspect

import pytest

from tests.integrations.offline import QUIET, forbid_network


def pytest_configure(config):
    for name in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{name}: langchain-tests puts it on its other suites")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The frameworks' own suites have `async def` tests."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    attempts = forbid_network(monkeypatch.setattr)
    yield
    assert attempts == []
