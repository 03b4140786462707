"""CPython's own tests, through scripts/cpython_tests.py."""

import sys

import pytest

from tests.support import PROJECT, bare


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "suite", [pytest.param("subprocess", marks=pytest.mark.any_user), "library"]
)
def test_cpythons_own_tests(suite):
    done = bare([sys.executable, PROJECT / "scripts/cpython_tests.py", suite], input="")
    assert done.returncode == 0, done.stdout + done.stderr
