import sys

import pytest

from jail.cli import group
from tests.workspace.trees import SEED, sh


@pytest.fixture
def seeded(ws, state):
    sh(ws, SEED)
    return ws


@pytest.fixture
def cli(capfdbinary, monkeypatch):
    """The command line in this process, which spares a start. `exec` would take its signals."""

    def run(*args, status=0):
        capfdbinary.readouterr()
        monkeypatch.setattr(sys, "argv", ["pyjail", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            group.run()
        out, err = (part.decode(errors="surrogateescape") for part in capfdbinary.readouterr())
        assert ended.value.code == status, out + err
        if status == 125:
            assert err.startswith("pyjail: ") and err.count("\n") == 1
        return err if status == 125 or not out else out

    return run
