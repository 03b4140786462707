"""Pythons of the tests' own, in which they can install a module."""

import subprocess
import sys
import textwrap


class Venv:
    """It has neither pyjail nor any other package. With `copies`, its binary is this user's."""

    def __init__(self, folder, *, copies=False):
        command = [sys.executable, "-m", "venv", "--without-pip", *["--copies"] * copies, folder]
        subprocess.run(command, check=True)
        self.python = folder / "bin/python"
        [self.site] = folder.glob("lib/*/site-packages")

    def install(self, name, source):
        (self.site / f"{name}.py").write_text(textwrap.dedent(source))
        return name
