import json

import pytest

from jail.policy import Policy, given, redacted, restored, stored
from jail.policy.keys import KEYS
from tests.policy.samples import EVERY_KEY, FIXTURES, complaint

PRIVATE = Policy(
    env=["A=variable-value", "B"],
    allow_hosts="example.com",
    secrets={"T": {"value": "secret-value", "hosts": "example.com"}},
    tools={"t": {"function": print}},
)


def test_redacted_has_every_key_and_no_private_value():
    keys = redacted(PRIVATE)
    assert list(keys) == list(KEYS)
    assert keys["env"] == ["A=<removed>", "B"]
    assert "-value" not in json.dumps(keys) + json.dumps(redacted(Policy(**EVERY_KEY)))


@pytest.mark.parametrize("keys", [{}, EVERY_KEY, {"preset": "unattended", "budget": None}])
def test_round_trip(keys):
    policy = restored(json.loads(json.dumps(stored(Policy(**keys)))))
    assert policy == Policy(**keys)
    assert given(policy) == set(keys)


def test_what_cannot_be_stored_is_named_and_can_be_supplied():
    data = stored(PRIVATE)
    assert "secret-value" not in json.dumps(data)
    assert "secrets.T.value, tools.t.function" in complaint(restored, data)
    assert restored(data, PRIVATE) == PRIVATE


def test_format_1_opens():
    policy = restored(json.loads((FIXTURES / "stored1.json").read_text()))
    assert (policy.memory, policy.env) == (512 << 20, ("TOKEN", "MODE=test"))
    assert policy.http[1].mock.body == b'{"ok": true}'


def test_a_stored_default_outlasts_a_new_default():
    data = stored(Policy())
    data["keys"]["processes"] = 7
    assert restored(data).processes == 7


@pytest.mark.parametrize(
    ("data", "fragment"),
    [
        ({"format": 2}, "upgrade"),
        ({"format": 1}, "damaged"),
        ([], "damaged"),
        ({"format": 1, "keys": "abc", "given": []}, "damaged"),
        ({"format": 1, "keys": {"tools": {"t": 1}}, "given": []}, "damaged"),
        ({"format": 1, "keys": {"cpus": "x"}, "given": []}, "cpus"),
    ],
)
def test_bad_stored_data(data, fragment):
    assert fragment in complaint(restored, data)
