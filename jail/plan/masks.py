"""What is covered up even though a folder around it is shown."""

from __future__ import annotations

import os
import stat

from jail import errors
from jail.host.survey import within
from jail.plan.grants import SHOWS_THE_HOST, enclosing
from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from jail.host.survey import Survey
    from jail.launcher.spec import Mount
    from jail.plan.grants import Grants

CREDENTIALS = (
    ".aws .azure .bash_history .cache/huggingface/token .cargo/credentials .cargo/credentials.toml"
    " .condarc .config/chromium .config/gcloud .config/gh .config/git/credentials"
    " .config/google-chrome .config/pip .config/rclone .docker .gem/credentials .git-credentials"
    " .gnupg .gradle/gradle.properties .kube .local/share/keyrings .m2/settings.xml .mozilla"
    " .my.cnf .netrc .npmrc .password-store .pgpass .pypirc .python_history .ssh .terraformrc"
    " .vault-token .zsh_history"
).split()
WORKSPACE_CREDENTIALS = (".env", ".env.local")
# Under root, a grant of /etc would make the program their owner. No policy can show these.
NEVER_SHOWN = (
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/security/opasswd"),
    *("/var/backups/shadow.bak", "/var/backups/gshadow.bak"),
)
MAX_MASKS = 5000


def credential_paths(home: str) -> tuple[str, ...]:
    """Dotfiles are often symlinks into a repository, which may be the very workspace."""
    present = set(os.listdir(home)) if os.access(home, os.R_OK) and os.path.isdir(home) else set()
    return tuple(
        os.path.realpath(f"{home}/{name}") if name.split("/")[0] in present else f"{home}/{name}"
        for name in CREDENTIALS
    )


def workspace_credentials(grants: Grants, workspace: str) -> Iterator[str]:
    look = grants.look
    for name in WORKSPACE_CREDENTIALS:
        status = look.lstat(path := f"{workspace}/{name}")
        if status and stat.S_ISLNK(status.st_mode):
            look.repeatable = False
            status = look.lstat(real := os.path.realpath(path))
            if status and stat.S_ISREG(status.st_mode) and real not in grants.mounts:
                yield from (path, real)  # the link too, or removing it would unmask the next run
        elif status and stat.S_ISREG(status.st_mode):  # a folder of that name is a venv
            yield path


def hidden(look: Survey, workspace: str, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        found: Iterable[str] = [os.path.join(workspace, pattern)]
        if any(char in pattern for char in "*?["):
            look.repeatable = False
            start = "" if pattern.startswith("/") else workspace
            found = [*found, *_matches(start, [part for part in pattern.split("/") if part])]
        for path in found:
            try:
                yield look.resolve(path)
                # A link too, or removing it would unmask its target for the next run.
                folder, name = os.path.split(path)
                if os.path.islink(link := os.path.join(look.resolve(folder), name)):
                    yield link
            except OSError:
                continue  # a loop of symlinks leads to nothing that could be read


def _matches(start: str, parts: list[str]) -> Iterator[str]:
    """Unlike `glob`, `**` follows no symlink: one to / would have us walk the whole host."""
    from fnmatch import fnmatchcase

    todo, done = [(start, 0)], set()
    while todo:
        folder, index = state = todo.pop()
        if state in done:
            continue
        done.add(state)
        if index == len(parts) or parts[index:] == ["**"]:
            yield folder
            continue
        part = parts[index]
        if not any(char in part for char in "*?["):
            todo.append((f"{folder}/{part}", index + 1))
            continue
        try:
            with os.scandir(folder or "/") as listing:
                entries = list(listing)
        except OSError:
            continue
        if part == "**":
            todo.append((folder, index + 1))
            todo += [(e.path, index) for e in entries if e.is_dir(follow_symlinks=False)]
        else:
            todo += [(e.path, index + 1) for e in entries if fnmatchcase(e.name, part)]


def cover(grants: Grants, earlier: dict[str, Mount], copied: str, paths: Iterable[str]) -> None:
    """Mask those of `paths` that the jail would see. `copied` is a copied workspace, if any."""
    mounts, whole = earlier | grants.mounts, {copied, *grants.pieces}
    shown = tuple([t for t, m in mounts.items() if m.kind in SHOWS_THE_HOST or t in whole])
    for path in sorted({path for path in paths if path.startswith(shown)}):
        around = mounts.get(path) or enclosing(mounts, path)
        if around is None or around.target not in shown or not grants.look.lstat(path):
            continue
        if around.identity and around.source != around.target:
            continue  # a substitute is there, not the real thing
        if around.source == "masked":
            continue
        for piece in [piece for piece in grants.pieces if piece != path and within(piece, path)]:
            mounts.pop(piece, None)
            grants.mounts.pop(piece, None)
        grants.mask(path)
        mounts[path] = grants.mounts[path]
        if len(grants.mounts) > MAX_MASKS:
            raise errors.PolicyError(
                f"hide matches more than {MAX_MASKS} paths, such as {printable(path)};"
                " hide the folders that hold them instead"
            )
