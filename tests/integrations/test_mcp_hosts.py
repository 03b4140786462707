"""Under MCP, the model hears of a blocked host, and the user can be asked about it."""

import pytest
from mcp.types import ElicitResult

from tests.gateway.servers import Web
from tests.integrations.test_mcp import served

pytestmark = pytest.mark.usefixtures("offline")
PINS = ("--resolve", "yes.test=127.0.0.1", "--resolve", "no.test=127.0.0.1")


def test_the_model_is_told_of_a_blocked_lookup(tmp_path):
    with served(tmp_path) as session:
        said = session.shell("getent hosts files.test", fails=True)
    assert "only the user can allow this host, with --allow-host files.test]" in said


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_user_is_asked_while_the_command_waits(tmp_path, mode):
    asked = []

    async def answer(context, params):
        asked.append(params.message)
        return ElicitResult(action="accept" if "yes.test" in params.message else "decline")

    options = {"mode": mode, "elicitation_callback": answer}
    with Web() as web, served(tmp_path, "--ask-hosts", *PINS, **options) as session:
        get = f"curl -so /dev/null -w '%{{http_code}} ' $h.test:{web.port}"
        said = session.shell(f"echo >>runs; for h in yes no yes; do {get}; done; wc -l <runs")
    assert said.startswith("200 000 200 1\n") and f"--allow-host no.test:{web.port}" in said
    assert len(asked) == 2
