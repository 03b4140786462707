"""What is timed. pyjail always runs with the default policy, and every call must succeed."""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from timing import Contenders, Row, Times, faster, interleave, no_slower

import jail

TRUE = ["/bin/true"]
# No stream is inherited, or the result would depend on where this script's own output goes.
QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | {"check": True}
CAPTURED = QUIET | dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
PYJAIL = str(Path(sys.executable).with_name("pyjail"))
WORKERS = 2


@dataclass
class Bench:
    scratch: Path
    scale: float
    humaneval: Path | None

    def rounds(self, usual: int) -> int:
        return max(round(usual * self.scale), 1)

    def folder(self, files: int = 1) -> Path:
        top = Path(tempfile.mkdtemp(dir=self.scratch))
        for number in range(files):
            path = top / f"{number // 100}" / f"{number}.txt" if files > 1 else top / "file.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{number:<1024}" if files <= 10_000 else "")
        return top

    def project(self) -> Path:
        top = self.folder(2000)
        (top / ".gitignore").write_text(".env\n")
        (top / ".env").write_text("TOKEN=example\n")
        subprocess.run("git init -q && git add -A", shell=True, cwd=top, **QUIET)
        return top

    def programs(self) -> list[str]:
        if self.humaneval is None:
            print("skipped: it needs --humaneval", file=sys.stderr)
            return []
        with gzip.open(self.humaneval, "rt") as file:
            tasks = [json.loads(line) for line in file]
        parts = "{prompt}{canonical_solution}{test}\ncheck({entry_point})"
        return [parts.format(**task) for task in tasks]


def bubblewrap(cwd: Path) -> list[str]:
    system = ["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for name in ("/bin", "/lib", "/lib64"):
        if os.path.exists(name):
            link = os.path.islink(name)
            system += ["--symlink", os.readlink(name), name] if link else ["--ro-bind", name, name]
    flags = ["--unshare-all", "--die-with-parent", "--new-session"]
    return ["bwrap", *flags, *system, "--bind", str(cwd), str(cwd), *TRUE]


def spawners(cwd: Callable[[], Path]) -> Contenders:
    return {
        "subprocess": lambda: subprocess.run(TRUE, cwd=cwd(), **QUIET),
        "pyjail": lambda: jail.run(TRUE, cwd=cwd(), **QUIET),
        "bubblewrap": lambda: subprocess.run(bubblewrap(cwd()), **QUIET),
    }


def rivals(cwd: Callable[[], Path]) -> Contenders:
    found: Contenders = {}
    if shutil.which("firejail"):
        command = ["firejail", "--quiet", "--noprofile", "--net=none", "--seccomp", *TRUE]
        found["firejail"] = lambda: subprocess.run(command, cwd=cwd(), **QUIET)
    try:
        import sandlock
    except ImportError:
        return found

    def in_sandlock() -> None:
        readable = [path for path in ("/usr", "/lib", "/lib64", "/bin") if os.path.exists(path)]
        if not sandlock.Sandbox(fs_readable=readable, fs_writable=[str(cwd())]).run(TRUE).success:
            raise RuntimeError("sandlock failed")

    return found | {"sandlock": in_sandlock}


def same_folder(bench: Bench) -> list[Row]:
    cwd = bench.folder()
    times = interleave(spawners(lambda: cwd), bench.rounds(300))
    row = faster("/bin/true, 20 ms apart", times, "bubblewrap", 3)
    row.charted = True
    # pyjail relays a host file through a pipe, which the others need not.
    with open(bench.scratch / "out", "wb") as out, open(bench.scratch / "err", "wb") as err:
        options = QUIET | {"stdout": out, "stderr": err}
        to_files: Contenders = {
            "pyjail": lambda: jail.run(TRUE, cwd=cwd, **options),
            "bubblewrap": lambda: subprocess.run(bubblewrap(cwd), **options),
        }
        times = interleave(to_files, bench.rounds(200))
    return [row, faster("the same, with output to two files", times, "bubblewrap", 3)]


def new_folder(bench: Bench) -> list[Row]:
    folders: list[Path] = []
    contenders = spawners(lambda: folders[-1])
    times = interleave(contenders, bench.rounds(300), before=lambda: folders.append(bench.folder()))
    return [faster("/bin/true, in a new folder each time", times, "bubblewrap", 2)]


def back_to_back(bench: Bench) -> list[Row]:
    cwd = bench.folder()
    times = interleave(spawners(lambda: cwd), bench.rounds(8), burst=100, gap=0.1, warm_up=1)
    row = faster("/bin/true, back to back", times, "bubblewrap", 1.3)
    row.charted = True
    return [row]


def other_jails(bench: Bench) -> list[Row]:
    """Apart from the rest: sandlock forks this process, whose pages then fault on the next call."""
    cwd = bench.folder()
    if not (others := rivals(lambda: cwd)):
        return []
    times = interleave(spawners(lambda: cwd) | others, bench.rounds(150))
    return [Row("/bin/true, among other jails", times)]


def first_call(bench: Bench) -> list[Row]:
    """In a new process, with the imports that each contender needs."""
    cwd = bench.folder()
    calls = {
        "subprocess": f"import subprocess; subprocess.run({TRUE}, check=True)",
        "pyjail": f"import jail; jail.run({TRUE}, check=True)",
        "bubblewrap": f"import subprocess; subprocess.run({bubblewrap(cwd)}, check=True)",
    }
    times = {name: Times() for name in calls}
    for _, (name, call) in itertools.product(range(bench.rounds(20)), calls.items()):
        code = f"import time; t = time.perf_counter(); {call}; print(time.perf_counter() - t)"
        done = subprocess.run([sys.executable, "-c", code], cwd=cwd, **CAPTURED)
        times[name].seconds.append(float(done.stdout))
    return [Row("first call of a process", times)]


def _warm(bench: Bench, code: str, preload: list[str], rounds: int) -> dict[str, Times]:
    cwd = bench.folder()
    with jail.Interpreter(preload) as python:
        contenders: Contenders = {
            "unjailed python": lambda: subprocess.run([sys.executable, "-c", code], **CAPTURED),
            "pyjail": lambda: python.run(code, cwd=cwd, **CAPTURED),
        }
        return interleave(contenders, bench.rounds(rounds))


def warm_python(bench: Bench) -> list[Row]:
    row = faster("`print(1)`, warm", _warm(bench, "print(1)", [], 200), "unjailed python", 5)
    row.charted = True
    return [row]


def pandas(bench: Bench) -> list[Row]:
    times = _warm(bench, "import pandas; print(pandas.Series([1, 2, 3]).sum())", ["pandas"], 20)
    return [faster("a line of pandas, preloaded", times, "unjailed python", 50)]


def _grade(programs: list[str], run: Callable[[str], object]) -> None:
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(run, programs))


def _unjailed(program: str) -> object:
    return subprocess.run([sys.executable, "-c", program], **CAPTURED)


def humaneval(bench: Bench) -> list[Row]:
    if not (programs := bench.programs()):
        return []
    cwd, passes = bench.folder(), itertools.count()

    def fresh() -> list[str]:
        """A grader sees each program once, so no remembered risk score may help."""
        number = next(passes)
        return [f"{program}\n# {number}" for program in programs]

    def jailed() -> None:
        with jail.Interpreter(["typing"]) as python:
            _grade(fresh(), lambda program: python.run(program, cwd=cwd, **CAPTURED))

    contenders = {"unjailed python": lambda: _grade(fresh(), _unjailed), "pyjail": jailed}
    times = interleave(contenders, bench.rounds(5), warm_up=1)
    return [faster("HumanEval, 2 threads", times, "unjailed python", 2)]


def batch(bench: Bench) -> list[Row]:
    if not (programs := bench.programs()):
        return []
    cwd, jobs = bench.folder(), bench.scratch / "jobs.jsonl"
    jobs.write_text(
        "".join(json.dumps({"id": n, "python": p}) + "\n" for n, p in enumerate(programs))
    )

    def jailed() -> None:
        command = [PYJAIL, "batch", "--jobs", str(WORKERS), "--preload", "typing", str(jobs)]
        lines = subprocess.run(command, cwd=cwd, **CAPTURED).stdout.splitlines()
        if [json.loads(line)["returncode"] for line in lines] != [0] * len(programs):
            raise RuntimeError("not every program passed")

    contenders = {"unjailed python": lambda: _grade(programs, _unjailed), "pyjail": jailed}
    times = interleave(contenders, bench.rounds(5), warm_up=1)
    return [faster("HumanEval by `pyjail batch`, whole process", times, "unjailed python", 2)]


def command_line(bench: Bench) -> list[Row]:
    def command(cwd: Path) -> Callable[[], object]:
        return lambda: subprocess.run([PYJAIL, "exec", "--", *TRUE], cwd=cwd, **QUIET)

    python, usual = "`python -c pass`", "the usual"
    contenders = {
        python: lambda: subprocess.run([sys.executable, "-c", "pass"], **QUIET),
        usual: command(bench.folder()),
        "project": command(bench.project()),
        "large": command(bench.folder(100_000)),
    }
    times = interleave(contenders, bench.rounds(100))
    return [
        no_slower(work, {other: times[other], "pyjail": times[ours]}, other, ceiling)
        for work, ours, other, ceiling in (
            ("`pyjail exec -- /bin/true`", usual, python, 3.5),
            ("the same, in a git project with a .env", "project", usual, 1.2),
            ("the same, among 100,000 files", "large", usual, 1.2),
        )
    ]


_CALLER = """
import jail, sys, time
held, null = b"x" * int(sys.argv[1]), jail.DEVNULL
for _ in sys.stdin:
    start = time.perf_counter()
    jail.run(["/bin/true"], stdin=null, stdout=null, stderr=null, check=True)
    print(time.perf_counter() - start, flush=True)
"""


def _start_caller(cwd: Path, holding: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", _CALLER, str(holding)]
    return subprocess.Popen(
        command, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _one_call(caller: subprocess.Popen[str]) -> float:
    assert caller.stdin and caller.stdout
    print(file=caller.stdin, flush=True)
    return float(caller.stdout.readline())


def size(bench: Bench) -> list[Row]:
    """Each contender is a process of its own, so that it differs in that one thing."""
    small, large = bench.folder(), bench.folder(100_000)
    callers = [_start_caller(small, 0), _start_caller(large, 0), _start_caller(small, 2 << 30)]
    times = [Times() for _ in callers]
    for number, index in itertools.product(range(-5, bench.rounds(200)), range(len(callers))):
        time.sleep(0.02)
        times[index].seconds += [_one_call(callers[index])][: number >= 0]
    for caller in callers:
        caller.communicate()
    usual = "the usual"
    return [
        no_slower(
            "a workspace of 100,000 files", {usual: times[0], "pyjail": times[1]}, usual, 1.2
        ),
        no_slower("a caller holding 2 GB", {usual: times[0], "pyjail": times[2]}, usual, 1.2),
    ]


def idle(bench: Bench) -> list[Row]:
    with _start_caller(bench.folder(), 0) as caller:
        for _ in range(10):
            _one_call(caller)
        time.sleep(0.5)
        helpers = psutil.Process(caller.pid).children(recursive=True)
        switches = sum(sum(helper.num_ctx_switches()) for helper in helpers)
        time.sleep(2)
        woken = sum(sum(helper.num_ctx_switches()) for helper in helpers) - switches
        # A worker, its init and its waiting program are one address space, which each reports.
        above = {helper: {parent.name() for parent in helper.parents()} for helper in helpers}
        own = [helper for helper in helpers if "pyjail-worker" not in above[helper]]
        try:
            memory, measure = sum(helper.memory_full_info().pss for helper in own), "PSS"
        except psutil.AccessDenied:  # they are not dumpable, so only root can see their shares
            memory, measure = sum(helper.memory_info().rss for helper in own), "summed RSS"
    result = f"{memory / 1e6:.1f} MB ({measure}, {len(helpers)} processes), {woken} wake-ups in 2 s"
    return [
        Row(
            "an idle launcher and its spares",
            {},
            result,
            "30 MB, no CPU",
            memory < 30e6 and not woken,
        )
    ]


def sandbox(bench: Bench) -> list[Row]:
    cwd = bench.folder(10_000)
    repository = Path(shutil.copytree(cwd, bench.scratch / "repository"))
    commit = (
        "git add -A && git -c user.name=b -c user.email=b@example.com -c gc.auto=0 commit -qm b"
    )
    subprocess.run(f"git init -q && {commit}", shell=True, cwd=repository, **QUIET)
    edit = "for i in 0 1 2 3 4 5 6 7 8 9; do echo more >> $i/$((i * 100)).txt; done"
    with jail.Sandbox(f"benchmark-{os.getpid()}", jail.Policy(workspace=cwd)) as box:

        def change_both() -> None:
            box.run(edit, shell=True, **QUIET)
            subprocess.run(edit, shell=True, cwd=repository, **QUIET)

        calls: Contenders = {
            "pyjail": lambda: box.run(TRUE, **QUIET),
            "bubblewrap": lambda: subprocess.run(bubblewrap(cwd), **QUIET),
        }
        rows = [
            faster("a call in a sandbox", interleave(calls, bench.rounds(200)), "bubblewrap", 2)
        ]
        git: Contenders = {
            "git": lambda: subprocess.run(commit, shell=True, cwd=repository, **QUIET)
        }
        steps = {"snapshot": box.snapshot, "rollback": lambda: box.rollback(box.snapshots()[-1])}
        for name, step in steps.items():
            times = interleave(git | {"pyjail": step}, bench.rounds(15), before=change_both)
            rows.append(no_slower(f"{name}, 10 of 10,000 files changed", times, "git", 3))
    return rows


ALL = {
    row.__name__.replace("_", "-"): row
    for row in (
        *(same_folder, new_folder, back_to_back, first_call, warm_python, pandas, humaneval),
        *(batch, command_line, size, idle, sandbox, other_jails),
    )
}
