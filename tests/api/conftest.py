import subprocess

import pytest

import jail


@pytest.fixture(autouse=True)
def _in_a_workspace(ws):
    """No test here may take the checkout for its workspace."""


@pytest.fixture(params=[subprocess, jail], ids=["subprocess", "jail"])
def sp(request):
    return request.param
