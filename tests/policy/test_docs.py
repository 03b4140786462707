import re
import runpy

import pytest

from jail.policy import Policy
from jail.policy.keys import KEYS
from tests.policy.samples import ROOT, complaint

PAGE = (ROOT / "docs/policy.md").read_text()


def test_the_table_of_keys_is_in_step():
    updated = runpy.run_path(str(ROOT / "scripts/policy_docs.py"))["updated"]
    assert updated(PAGE) == PAGE, "run: python scripts/policy_docs.py"


@pytest.mark.parametrize("name", KEYS["preset"].parser)
def test_the_table_of_presets_is_in_step(name):
    row = re.search(rf"^\| `{name}` \|(.*)", PAGE, re.MULTILINE)[1]
    lines = (ROOT / f"jail/policy/presets/{name}.toml").read_text().splitlines()
    assert re.findall("`(.*?)`", row) == [s for s in lines if not s.startswith(("#", "format"))]


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "ci.toml"
    for example in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL):
        file.write_text(example)
        assert Policy.load(file) != Policy()
    file.write_text('memroy = "1G"\naudit = "ful"')
    assert complaint(Policy.load, "ci.toml") in PAGE
