"""Folders to work on, and an independent way to compare them."""

import os
import stat
import subprocess
import sys

from jail.workspace.files.tree import let_clock_tick

SEED = """
mkdir -p src/pkg docs empty
echo main > src/main.py; echo util > src/pkg/util.py; echo guide > docs/guide.md
seq 30 > numbers; echo run > run.sh; chmod 755 run.sh; ln -s numbers link
"""

# Each script with the changes it makes: + added, ~ modified, - deleted.
EDITS = {
    "nothing": ("cat numbers >/dev/null; touch run.sh; echo main > src/main.py; chmod 755 src", ""),
    "files": ("echo new > new; echo mine > src/main.py; rm run.sh", "+new -run.sh ~src/main.py"),
    "same size and time": (
        "cp -p run.sh t; echo RUN > run.sh; touch -r t run.sh; rm t",
        "~run.sh",
    ),
    "modes": ("chmod 644 run.sh; chmod 700 docs; chmod 600 numbers", "~docs ~numbers ~run.sh"),
    "links": ("ln -sfn /etc link; ln -s ../gone src/out", "~link +src/out"),
    "empty folders": ("rmdir empty; mkdir -p a/b; mkdir -m 700 c", "+a/b +c -empty"),
    "private folder": ("mkdir -m 700 a; echo x > a/x", "+a/x"),
    "deleted folder": ("rm -r src", "-src/main.py -src/pkg/util.py"),
    "emptied folder": ("rm docs/*", "-docs/guide.md"),
    "remade folder": (
        "rm -r src; mkdir -p src/pkg; echo main > src/main.py; echo x > src/pkg/x",
        "-src/pkg/util.py +src/pkg/x",
    ),
    "moved folder": ("mv docs manual", "-docs/guide.md +manual/guide.md"),
    "folder to file": ("rm -r src; echo x > src", "~src -src/main.py -src/pkg/util.py"),
    "folder to link": ("rm -r docs; ln -s src docs", "~docs -docs/guide.md"),
    "file to folder": ("rm numbers; mkdir numbers; echo 1 > numbers/1", "~numbers +numbers/1"),
    "link to file": ("rm link run.sh; echo x > link; ln -s link run.sh", "~link ~run.sh"),
    "odd names": (
        r"""for n in "$(printf 'a\377')" "$(printf 'b\033c')" 'd"\e' -f é; do echo x >./$n; done""",
        '+-f +a\udcff +b\x1bc +d"\\e +é',
    ),
    "read-only": ("mkdir a; echo x > a/x; chmod 444 a/x; chmod 555 a docs", "+a/x ~docs"),
}
KINDS = {"added": "+", "modified": "~", "deleted": "-"}


def brief(changes):
    return " ".join(KINDS[change.kind] + change.path for change in changes)


def path_of(folder):
    return f"/proc/{os.getpid()}/fd/{folder}" if isinstance(folder, int) else str(folder)


def sh(folder, script):
    let_clock_tick()  # as any real edit would, come later than what went before
    command = ["sh", "-ec", script]
    done = subprocess.run(command, cwd=path_of(folder), check=True, stdout=subprocess.PIPE)
    return done.stdout.decode()


def python(code):
    """A shell command that runs Python code without quotes of the single kind."""
    return f"{sys.executable} -S -c 'import os\n{code}'"


def picture(folder):
    """{path: (mode, content)} for everything beneath a folder."""
    found = {}
    for base, folders, files in os.walk(root := path_of(folder) + "/"):
        for name in folders + files:
            mode = os.lstat(path := os.path.join(base, name)).st_mode
            data = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    data = file.read()
            found[path.removeprefix(root)] = (mode, data)
    return found


def directly(host, script):
    """The picture that running the script on the host itself would leave."""
    sh(host.parent, f"cp -a {host.name} direct")
    sh(host.parent / "direct", script)
    return picture(host.parent / "direct")


def in_child(function):
    """Call a function in a forked process, and return its exit code."""
    if (pid := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
