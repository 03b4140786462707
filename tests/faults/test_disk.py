"""Full and read-only disks. Each is a small tmpfs in the test's own namespaces."""

import json

from tests.faults.support import is_clear_error

FULL = "No space left"
SMALL_STATE = """
cp -r "$PYJAIL_HOME" "$SCRATCH/earlier"
mount -t tmpfs -o size=32m,mode=700 small "$PYJAIL_HOME"
cp -r "$SCRATCH/earlier/." "$PYJAIL_HOME"
"""


def test_a_full_state_folder_stops_only_runs_that_must_be_recorded(own_host):
    plain, changing, audited, _, after, log = own_host(
        SMALL_STATE
        + """
        fill "$PYJAIL_HOME"
        attempt pyjail exec -- echo ran
        attempt pyjail exec -- sh -c 'echo new > made'
        attempt pyjail exec --audit full --write . -- sh -c 'touch marker'
        attempt rm "$PYJAIL_HOME/filler"
        attempt pyjail exec --label when=after -- echo ran
        attempt pyjail log --json --label when=after
        test ! -e marker
        """
    )
    assert plain[0] == 0 and "ran\n" in plain[1] and FULL in plain[1]
    assert changing[0] == 0 and "`pyjail apply" not in changing[1]
    assert is_clear_error(audited, "cannot record", FULL)
    assert after == (0, "ran\n")
    assert log[0] == 0 and '"after"' in log[1]


def test_changes_that_do_not_fit_are_applied_whole_or_not_at_all(own_host):
    refused, before, applied, after = own_host(
        """
        mount -t tmpfs -o size=1m small "$PWD" && cd "$PWD"
        echo old > a; echo old > z
        pyjail exec -q -- sh -c 'echo new > a; yes | head -c 600000 > m; rm z'
        yes | head -c 600000 > filler
        attempt pyjail apply
        attempt sh -c 'ls -A; cat a z'
        rm filler
        attempt pyjail apply
        attempt sh -c 'ls -A; cat a; wc -c < m'
        """
    )
    assert is_clear_error(refused, FULL)
    assert before == (0, "a\nfiller\nz\nold\nold\n")
    assert (applied[0], after) == (0, (0, "a\nm\nnew\n600000\n"))


def test_a_sandbox_that_cannot_be_saved_says_so_and_keeps_its_earlier_state(own_host):
    failed, after = own_host(
        SMALL_STATE
        + """
        pyjail exec -q --sandbox box -- sh -c 'echo first > kept'
        fill "$PYJAIL_HOME"
        attempt pyjail exec --sandbox box -- sh -c 'head -c 99999 /dev/urandom > kept'
        rm "$PYJAIL_HOME/filler"
        attempt pyjail exec -q --sandbox box -- cat kept
        """
    )
    assert is_clear_error(failed, FULL, "/sandboxes/")
    assert after == (0, "first\n")


def test_a_batch_whose_disk_fills_resumes_with_one_row_for_each_job(own_host, ws):
    jobs = [{"id": number, "shell": "yes | head -c 9000"} for number in range(8)]
    (ws / "jobs").write_text("\n".join(map(json.dumps, jobs)))
    failed, resumed, rows = own_host(
        """
        mkdir ../small && mount -t tmpfs -o size=1m small ../small
        head -c 960k /dev/zero > ../small/filler
        attempt pyjail batch jobs --output ../small/results
        rm ../small/filler
        attempt pyjail batch jobs --output ../small/results
        attempt cat ../small/results
        """
    )
    assert is_clear_error(failed, FULL)
    assert resumed[0] == 0 and "done earlier" in resumed[1]
    assert sorted(json.loads(row)["id"] for row in rows[1].splitlines()) == list(range(8))


def test_a_read_only_home_costs_only_what_would_be_stored_there(own_host):
    plain, applied, made, sandbox, log = own_host(
        """
        export HOME="$SCRATCH/home"; unset PYJAIL_HOME XDG_STATE_HOME
        mkdir "$HOME" && mount -t tmpfs -o ro home "$HOME"
        attempt pyjail exec -- sh -c 'echo ran > ~/own; cat ~/own'
        attempt pyjail exec --changes apply -- sh -c 'echo new > made'
        attempt cat made
        attempt pyjail exec --sandbox box -- true
        attempt pyjail log
        """
    )
    assert plain[0] == 0 and "ran\n" in plain[1] and plain[1].count("PYJAIL_HOME") == 1
    assert (applied[0], made) == (0, (0, "new\n")) or is_clear_error(applied, "cannot apply")
    assert is_clear_error(sandbox, "Read-only")
    assert log[0] == 0
