"""The manual's recipe for a screenshot, with the system's Chromium and Playwright."""

import re
import sys

from tests.support import PROJECT, bare, pyjail


def test_playwright_takes_the_same_screenshot_as_outside(tmp_path):
    recipes = (PROJECT / "docs/recipes.md").read_text()
    script = re.search(r"`screenshot.py`:\n\n```py\n(.*?)```", recipes, re.DOTALL)[1]
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    command = [sys.executable, "screenshot.py"]
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "screenshot.py").write_text(script)
    done = pyjail("exec", "--changes", "apply", "--", *command, cwd=inside)
    assert done.returncode == 0, done.stderr
    # With no network, since a browser calls its maker as it starts.
    bare(["unshare", "-Urn", *command], cwd=outside, check=True)
    assert (inside / "page.png").read_bytes() == (outside / "page.png").read_bytes()
