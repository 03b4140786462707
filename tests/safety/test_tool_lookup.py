"""A tool runs on the host, so nothing that it needs is looked up in the workspace."""

import os
import sys

import pytest

from tests.support import bare, jailed


@pytest.mark.parametrize("entry", ["{ws}", ".", ""])
def test_a_workspace_program_does_not_stand_in_for_a_tool(entry, ws, monkeypatch):
    (ws / "uname").write_text("#!/bin/sh\necho planted\n")
    (ws / "uname").chmod(0o755)
    monkeypatch.setenv("PATH", f"{entry.format(ws=ws)}:{os.environ['PATH']}")
    assert bare(["uname"]).stdout == "planted\n"
    done = jailed(["system"], input="", keys={"tools": {"system": {"command": ["uname"]}}})
    assert done.stdout == "Linux\n"


def test_a_workspace_module_does_not_stand_in_for_a_tool_s_import(ws, monkeypatch):
    (ws / "colorsys.py").write_text("print('planted')")
    monkeypatch.setenv("PYTHONPATH", str(ws))
    command = [sys.executable, "-Bc", "import colorsys; print('done')"]
    assert bare(command).stdout == "planted\ndone\n"
    assert (
        jailed(["tool"], input="", keys={"tools": {"tool": {"command": command}}}).stdout
        == "done\n"
    )
