"""What `jail` adds to `subprocess`, and where it differs on purpose."""

import os
import pickle
import subprocess

import pytest

import jail
from tests.support import bare, eventually, python, sleepers, unique_seconds

ANY = jail.Policy()


@pytest.mark.parametrize("name", ["preexec_fn", "user", "group", "extra_groups"])
def test_refused_options_name_the_alternative(name):
    for start in (jail.run, jail.Popen):
        with pytest.raises(ValueError, match=f"^{name} is not supported: .*; (use|run|grant)"):
            start("true", **{name: 0})


def test_a_directory_cannot_be_passed(ws):
    fd = os.open(ws, os.O_RDONLY)
    try:
        for options in ({"pass_fds": [fd]}, {"stdin": fd}):
            with pytest.raises(ValueError, match="directory"):
                jail.run("true", **options)
    finally:
        os.close(fd)


def test_the_environment_enters_only_when_given(monkeypatch):
    monkeypatch.setenv("CANARY", "seen")
    assert jail.getoutput("echo $CANARY") == ""
    assert jail.check_output("echo $CANARY", shell=True, env=os.environ) == b"seen\n"


def test_a_limit_returns_where_a_timeout_raises():
    done = jail.run(["sleep", "99"], policy=jail.Policy(timeout=0.05))
    assert (done.returncode, done.receipt.reason) == (-9, "timeout")


def test_receipt_and_changes_come_at_the_end():
    process = jail.Popen("cat > new", shell=True, stdin=jail.PIPE, policy=ANY)
    assert process.receipt is process.changes is None
    process.communicate(b"data")
    assert (process.receipt.reason, process.changes.read_file("new")) == ("exited", b"data")


@pytest.mark.parametrize("start", ["jail", "jail.Sandbox()"])
def test_no_signal_starts_out_ignored(start):
    code = f"import jail; {start}.run(['grep', 'SigIgn', '/proc/self/status'])"
    done = bare(["env", "--ignore-signal=HUP,INT,QUIT,USR1,TERM", *python(code)])
    assert int(done.stdout.split()[1], 16) == 0


def test_kill_ends_the_whole_tree():
    seconds = unique_seconds()
    process = jail.Popen(f"setsid sleep {seconds} & sleep {seconds}", shell=True)
    eventually(lambda: len(sleepers(seconds)) == 2)
    process.kill()
    assert process.wait() == -9 and not sleepers(seconds)


def test_ctrl_c_in_a_with_block_reaches_the_program():
    with pytest.raises(KeyboardInterrupt), jail.Popen(["sleep", "99"]) as process:
        raise KeyboardInterrupt
    assert process.returncode in (-2, -9)


def test_changes_that_cannot_be_applied_are_raised_once(ws):
    policy = jail.Policy(changes="apply")
    process = jail.Popen("cat > new", shell=True, stdin=jail.PIPE, policy=policy)
    (ws / "new").write_text("the host's")
    with pytest.raises(jail.ConflictError) as caught:
        process.communicate(b"the jail's")
    assert caught.value.receipt.returncode == process.wait() == 0


def test_results_and_exceptions_pickle():
    def raised(command, **options):
        with pytest.raises(subprocess.SubprocessError) as caught:
            jail.run(command, shell=True, **{"policy": ANY} | options)
        return caught.value

    done = jail.run("echo 1 | tee new", shell=True, capture_output=True, policy=ANY)
    failed = raised("echo 1 > new; exit 2", check=True)
    late = raised("sleep 99", timeout=0.01)
    refused = raised("true", policy=jail.Policy(refuse_at=0))
    for original in (done, failed, late, refused):
        copy = pickle.loads(pickle.dumps(original))
        assert (type(copy), str(copy), copy.receipt) == (
            type(original),
            str(original),
            original.receipt,
        )
        assert [copy.changes.read_file(change.path) for change in copy.changes] == (
            [b"1\n"] if original in (done, failed) else []
        )
    assert pickle.loads(pickle.dumps(jail.check_output)) is jail.check_output


@pytest.mark.parametrize("start", ["jail.run({})", "jail.Popen({}).wait()"])
def test_the_first_change_without_a_policy_warns_once(start):
    lines = [
        "import jail, warnings; warnings.simplefilter('always')",
        start.format("['touch', 'a'], policy=jail.Policy()"),
        start.format("'true'"),
        start.format("['touch', 'a']"),
        start.format("['touch', 'b']"),
    ]
    errors = bare(python("\n".join(lines))).stderr
    assert errors.count("stay off the host") == 1
    assert "Popen" in start or errors.startswith("<string>:4:")


@pytest.mark.parametrize("text", [False, True])
def test_max_output_under_communicate(text):
    policy = jail.Policy(max_output=1000)
    process = jail.Popen(["yes", "é"], stdout=jail.PIPE, text=text, policy=policy)
    kept = ("é\n" * 334).encode()[:1000]
    with pytest.raises(jail.JailError, match="max_output") as caught:
        process.communicate()
    assert caught.value.stdout == (kept.decode(errors="replace") if text else kept)
    assert (process.returncode, process.receipt.reason) == (-9, "output")


def test_streaming_is_not_held_to_max_output():
    command = ["head", "-c", "5000000", "/dev/zero"]
    with jail.Popen(command, stdout=jail.PIPE, policy=jail.Policy(max_output=1000)) as process:
        assert len(process.stdout.read()) == 5_000_000
    assert process.returncode == 0


def test_a_gigabyte_of_output_leaves_the_caller_small():
    code = """if True:
        import jail
        command = ["head", "-c", "1G", "/dev/zero"]
        done = jail.run(command, capture_output=True)
        print(len(done.stdout) >> 20, done.receipt.reason)
        del done
        process = jail.Popen(command, stdout=jail.PIPE)
        try:
            process.communicate()
        except jail.JailError as error:
            print(len(error.stdout) >> 20, process.receipt.reason)
        print(jail.call(command, stdout=jail.PIPE))
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    *said, peak = bare(python(code)).stdout.splitlines()
    assert said == ["64 output", "64 output", "-9"]
    assert int(peak) < 300_000  # KiB
