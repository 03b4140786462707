"""Lines in, and the file that a batch resumes from. No jail is needed for these."""

import contextlib
import gzip
import io
import json
import random
import tracemalloc

import pytest

import jail
from jail.batch import jobs
from jail.batch.results import FINISHED, Ids, Results, row

BASE = jail.Policy(timeout=10)
TWO = '{"id": 1, "shell": "echo é"}\n\n  \n{"id": 2, "shell": "\u2028"}\n'


def read(data):
    return list(jobs.read_lines(io.BufferedReader(io.BytesIO(data)), "jobs"))


def parse(line):
    fields = jobs.decode(line)
    return jobs.parse(fields, jobs.identify(fields), 1, BASE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_jobs(encoding, newline):
    found = read(TWO.rstrip("\n").replace("\n", newline).encode(encoding))
    assert [(n, parse(line).words) for n, line in found] == [(1, ["echo é"]), (4, ["\u2028"])]


def test_a_line_that_cannot_be_read_costs_no_other(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_LINE", 100)
    good = b'{"id": 1, "shell": "true"}\n'
    found = read(b"x" * (3 << 20) + b"\n" + good.replace(b"true", b"\xe9") + good)
    assert [number for number, _ in found] == [1, 2, 3]
    for (_, line), problem in zip(found, ("longer than", "not UTF-8"), strict=False):
        with pytest.raises(jobs.BadLine, match=problem):
            parse(line)
    assert parse(found[2][1]).words == ["true"]


def test_compressed_input_names_the_remedy():
    with pytest.raises(jail.JailError, match="zcat"):
        read(gzip.compress(TWO.encode()))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"id": 1,', "not JSON"),
        ('{"id": NaN}', "NaN"),
        ("[{}]", "jq -c"),
        ("3", "not an object"),
        pytest.param("[" * 100_000, "nests too deeply", id="deep"),
        ('{"shell": "true"}', 'no "id"'),
        ('{"id": true, "shell": "true"}', '"id" must be'),
        ('{"id": 1}', "no command"),
        ('{"id": 1, "shell": "a", "python": "b"}', "shell and python"),
        ('{"id": 1, "shell": "a", "shell": "b"}', "given twice"),
        ('{"id": 1, "shell": "a", "timeout": 1}', '"timeout" is not a field'),
        ('{"id": 1, "argv": "ls -l"}', 'use "shell"'),
        ('{"id": 1, "argv": []}', "list of strings"),
        ('{"id": 1, "shell": "a\\u0000"}', "NUL"),
        ('{"id": 1, "shell": "\\ud800"}', "surrogate"),
        ('{"id": 1, "shell": "a", "stdin": 1}', "must be a string"),
        ('{"id": 1, "shell": "a", "stdin": {"base64": "!"}}', "not base64"),
        ('{"id": 1, "shell": "a", "files": {"a": "", "./a": ""}}', "given twice"),
        ('{"id": 1, "shell": "a", "files": {"a": "", "a.b": "", "a/c": ""}}', "file and a folder"),
        ('{"id": 1, "shell": "a", "policy": "strict"}', "must be an object"),
        ('{"id": 1, "shell": "a", "policy": {"timeout": 11}}', "would loosen"),
        ('{"id": 1, "shell": "a", "policy": {"network": "host"}}', "would loosen"),
    ],
)
def test_a_bad_line_says_what_is_wrong(line, problem):
    with pytest.raises(jobs.BadLine, match=problem):
        parse(line)


@pytest.mark.parametrize("path", ["", ".", "/tmp/a", "../a", "a/../b", "a/", "a\0", "a" * 256])
def test_a_file_needs_a_path_inside_the_workspace(path):
    with pytest.raises(jobs.BadLine, match="the file"):
        parse(json.dumps({"id": 1, "shell": "true", "files": {path: ""}}))


def test_a_row_of_a_table_may_have_nulls_and_float_ids():
    job = parse('{"id": 1.0, "argv": null, "shell": "true", "stdin": null, "policy": null}')
    assert (json.dumps(job.id), job.kind, job.stdin, job.policy) == ("1", "shell", None, BASE)


def test_any_mix_of_fields_is_a_job_or_a_bad_line():
    chance = random.Random(8)
    names = ["argv", "python", "stdin", "files", "policy", "base64", "timeout", "env", "a/b", ""]

    def value(depth):
        match chance.randrange(4 if depth else 2):
            case 2:
                return [value(depth - 1) for _ in range(chance.randrange(3))]
            case 3:
                return {chance.choice(names): value(depth - 1) for _ in range(chance.randrange(3))}
        return chance.choice([None, True, 0, -1, 1e308, "", "a", "\udc80", "\ud800", "5s"])

    accepted = 0
    for _ in range(3000):
        with contextlib.suppress(jobs.BadLine):
            parse(json.dumps({"id": 1, "shell": "true", chance.choice(names[:5]): value(3)}))
            accepted += 1
    assert 0 < accepted < 3000


def test_ids_keep_their_type_and_stay_out_of_python_memory():
    ids = Ids()
    tracemalloc.start()
    for number in range(5000):
        ids.put(number, number + 1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (ids.line_of(7), ids.line_of("7")) == (8, None)
    assert held < 100_000


def test_a_long_row_is_the_same_line_but_is_never_held_whole(tmp_path):
    made = row("a", 1, 0, (b"\0\xff" * 4_000_000, "é😀\n".encode()), error="too much")
    with contextlib.closing(Results(str(tmp_path / "results"), Ids())) as results:
        tracemalloc.start()
        results.write(made)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    line = (tmp_path / "results").read_text()
    assert line.encode() == json.dumps(made).encode() + b"\n"
    assert peak < len(line) / 2


FIRST = b'{"id": "a", "line": 1, "returncode": 3, "stdout": "", "stderr": "", "receipt": {}}\n'
SECOND = FIRST.replace(b'"a"', b'"b"')
NOT_RUN = json.dumps(row("b", 2, error="refused")).encode() + b"\n"


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        (SECOND, SECOND),
        (SECOND[:-1], SECOND),
        (SECOND[:-2], b""),
        (SECOND[:3], b""),
        (b"\0" * 20, b""),
        (NOT_RUN, b""),
        (NOT_RUN + b"\n" + SECOND, SECOND),
    ],
)
def test_resuming_keeps_exactly_the_rows_of_jobs_that_ran(tmp_path, tail, kept):
    path = tmp_path / "results"
    path.write_bytes(FIRST + tail)
    path.chmod(0o600)
    with contextlib.closing(Results(str(path), ids := Ids())) as results:
        results.write({"id": "c"})
        with pytest.raises(jail.ConflictError, match="another batch"):
            Results(str(path), Ids())
    assert path.read_bytes() == FIRST + kept + b'{"id": "c"}\n'
    assert (ids.line_of("a"), ids.line_of("b")) == (FINISHED, FINISHED if kept else None)
    assert [(p.name, p.stat().st_mode & 0o777) for p in tmp_path.iterdir()] == [("results", 0o600)]


@pytest.mark.parametrize(
    "content", [b"notes", b'{"id": 1, "shell": "a"}', FIRST[:9] + b"\n" + FIRST]
)
def test_a_file_of_something_else_is_left_alone(tmp_path, content):
    (path := tmp_path / "results").write_bytes(content)
    with pytest.raises(jail.JailError, match="line 1 is not a row"):
        Results(str(path), Ids())
    assert path.read_bytes() == content
