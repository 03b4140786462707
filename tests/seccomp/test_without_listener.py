"""A filter without its listener gives the verdicts that init would have given."""

import os
import random

import pytest

from jail import seccomp
from jail.seccomp.rules import ALLOW, ERRNO, MACHINES, USER_NOTIF
from tests.seccomp.model import decode, interpret


@pytest.mark.parametrize("stops", [{}, {"probe": True}, {"watch": True, "probe": True}])
def test_every_verdict_is_kept(stops):
    asking = seccomp.load("strict", deny_setid=True, **stops)
    alone = seccomp.without_listener(asking)
    assert (alone.notify, alone.watched, alone.probed) == (False, {}, asking.probed)
    before, after = decode(asking.program), decode(alone.program)
    arch, rng, asked = MACHINES[os.uname().machine].audit, random.Random(1), 0
    for number in range(500):
        for args in ([0] * 6, [rng.getrandbits(32) for _ in range(6)]):
            expected = interpret(before, arch, number, args)
            if expected == USER_NOTIF:
                asked += 1
                runs = number in asking.watched or number in asking.probed
                errno = asking.errnos.get(number, asking.default_errno)
                expected = ALLOW if runs else ERRNO | errno
            assert interpret(after, arch, number, args) == expected
    assert asked
