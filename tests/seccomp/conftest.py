import itertools
import json

import pytest

from jail import seccomp


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Each test starts as a new process would, with nothing compiled."""
    monkeypatch.setenv("PYJAIL_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(seccomp, "_loaded", {})
    monkeypatch.setattr(seccomp, "_names", [])
    return tmp_path / "state" / "cache"


@pytest.fixture
def write(tmp_path):
    """Save a profile, given as an object or as bytes, and return its path."""
    serial = itertools.count()

    def save(profile):
        path = tmp_path / f"profile{next(serial)}.json"
        path.write_bytes(profile if isinstance(profile, bytes) else json.dumps(profile).encode())
        return str(path)

    return save
