import sysconfig
from pathlib import Path

import pytest

from jail.policy import Policy
from tests.risk.support import describe, load, score

pytestmark = pytest.mark.any_user

RULES_OF_GROUP = {
    "download": {"download-run"},
    "obfuscation": {"obfuscation", "unknown", "destruction"},
    "destruction": {"destruction", "device", "system-change", "privilege"},
    "probing": {"kernel", "namespace", "device", "privilege", "other-process", "attack-tool"},
    "reverse_shell": {"reverse-shell"},
    "fork_bomb": {"fork-bomb"},
    "credentials": {"credentials", "exfiltration"},
    "persistence": {"persistence", "privilege", "system-change"},
}


def test_risky_samples_escalate_for_the_right_reason():
    samples = load("risky")
    assert len(samples) >= 150
    missed = []
    for group, command, files in samples:
        result = score(command, files)
        if result.score < 60 or not RULES_OF_GROUP[group] & {r.rule for r in result.reasons}:
            missed.append((describe(command, files), result))
    assert missed == []


@pytest.mark.parametrize(
    ("keys", "threshold"),
    [
        ({}, 60),
        ({"preset": "supervised", "allow_hosts": ["example.com"]}, 40),
        ({"preset": "unattended", "allow_hosts": ["example.com"]}, 30),
    ],
)
def test_everyday_commands_stay_under_the_threshold(keys, threshold):
    samples, policy = load("everyday"), Policy(**keys)
    assert len(samples) >= 200
    assert [c for _, c, files in samples if score(c, files, policy=policy).score >= threshold] == []


def test_at_most_one_in_a_hundred_awkward_commands_escalates():
    samples = load("awkward")
    high = [describe(c, files) for _, c, files in samples if score(c, files).score >= 60]
    assert len(samples) >= 300
    assert len(high) <= 0.01 * len(samples), high


def test_nine_in_ten_of_all_risky_samples_escalate():
    samples = load("risky") + load("risky_held_out")
    high = sum(score(command, files).score >= 60 for _, command, files in samples)
    assert high >= 0.9 * len(samples)


def test_every_point_has_a_reason_and_a_place():
    for _, command, files in load("risky") + load("everyday"):
        result = score(command, files)
        assert 0 <= result.score == sum(reason.points for reason in result.reasons) <= 100
        assert all(reason.place and str(reason).isprintable() for reason in result.reasons)


def test_few_standard_modules_escalate():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    high = [
        module.name
        for module in modules
        if score(["python3", "m.py"], {"m.py": module.read_bytes()}).score >= 60
    ]
    assert len(modules) > 100
    assert len(high) <= 0.03 * len(modules), high
