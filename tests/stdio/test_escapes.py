"""The terminal filter, against random mixtures of the parts that sequences are made of."""

import random
import re

import pytest

from jail.stdio.escapes import MAX_SEQUENCE, EscapeFilter

PARTS = [
    *(bytes([byte]) for byte in b"\x1b\x1b\x1b[]P_^Xk\\\x07\n\r\x18\x05\x00\x7f;?>$ 0138mhltncJ("),
    *(bytes([byte]) for byte in b"\x9b\x9d\x9c\x90\xc2\xe2\xff"),
    *("é ŝ € \x9d \x9b \x9c".encode().split(b" ")),
    *(b"\x1b[", b"\x1b]", b"\x1b\\", b"52;c;", b"\x1b]8;;", b"https://a", b"\x1b[?1000", b"21t"),
]
# Written apart from the filter's own tables.
HARMLESS = re.compile(
    r"""(?: [^\x01-\x06\x10-\x1f\x80-\x9f\udc80-\udc9f]
      | \x1b\[ [0-9;:]* (?: [@A-MPSTXZ`abd-gmrsu] | \ [@Aq] )
      | \x1b\[ (?: 4 | \?[0-9;]+ ) [hl]
      | \x1b (?: [78=>DEHMc] | [()][0AB] )
      | \x1b\]8; [^\x00-\x1f\x7f-\x9f]* (?: \x07 | \x1b\\ )
    )*""",
    re.VERBOSE,
)


def filtered(pieces, **options):
    escapes = EscapeFilter(encoding="utf-8", **options)
    return b"".join(map(escapes.feed, pieces)) + escapes.end()


@pytest.mark.parametrize("seed", range(4))
def test_only_harmless_sequences_pass_however_the_bytes_are_split(seed):
    chance = random.Random(seed)
    for _ in range(3000):
        data = b"".join(chance.choices(PARTS, k=chance.randrange(24)))
        whole = filtered([data])
        assert HARMLESS.fullmatch(whole.decode(errors="surrogateescape")), data
        at = chance.randrange(len(data) + 1)
        assert filtered([data[:at], data[at:]]) == whole, data
        assert filtered(bytes([byte]) for byte in data) == whole, data


def test_a_question_passes_only_if_the_program_will_get_the_answer():
    assert filtered([b"\x1b[6n\x1b[21t"], may_ask=True) == b"\x1b[6n"
    assert filtered([b"\x1b[6n"]) == b""


def test_a_stray_opener_hides_no_more_than_its_line():
    assert filtered([b"a\x9d b\nc"]) == b"a\nc"


@pytest.mark.parametrize(("start", "end"), [(b"\x1b]8;;https://", b"\x07"), (b"\x1b[", b"m")])
def test_an_overlong_sequence_is_dropped_whole(start, end):
    assert filtered([start, *[b"1" * MAX_SEQUENCE] * 9, end + b"a"]) == b"a"
