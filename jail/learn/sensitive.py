"""Which host paths `learn` must not suggest as a plain grant, and which are not worth naming."""

from __future__ import annotations

import fnmatch
import os
import pwd
import re
import stat
from pathlib import Path

from jail.host import credentials
from jail.host.redaction import without_credentials
from jail.host.search import Search
from jail.host.stat_cache import read_regular
from jail.host.state import real_state_path
from jail.paths import within
from jail.plan.masks import NEVER_SHOWN
from jail.plan.model import Plan

USE_SECRETS = "use `secrets` (--secret NAME@HOST), which keeps the value out of the jail"
_MAX_SETTINGS_SIZE = 1 << 20
_MAX_SETTINGS_FILES = 2000  # to read in one folder. With more, the folder is not offered
_TELLING_NAME = re.compile(
    r"(^|[^a-z])(secrets?|credentials?|passw(or)?ds?|token|api.?key)(\.[a-z]+)?$", re.IGNORECASE
)
# Tokens that their issuers mark with a prefix, and JSON Web Tokens, under a name of any kind.
_MARKED_TOKEN = re.compile(
    rb"\b(gh[opsur]_|github_pat_|glpat-|xox[abps]-|sk-|[rs]k_live_|hf_|npm_|pypi-|AIza|eyJ)"
    rb"(?=[\w-]{0,40}[A-Z0-9])[\w-]{24}|\bA[KS]IA[A-Z0-9]{16}\b"
)
_SECRET_MOUNTS = ("/run/secrets", "/run/credentials", "/run/user")
_SECTIONS = credentials.read_sections(Path(__file__).with_name("paths.txt").read_text("utf-8"))


class HostPaths:
    """Judges real paths of the host, for one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._home = home = os.path.realpath(os.path.expanduser("~"))
        self._homes = {home, *(os.path.realpath(user.pw_dir) for user in pwd.getpwall())}
        self._rule = credentials.Credentials(home, ())
        files = (secret.from_file for secret in plan.policy.secrets.values())
        self._secrets = [os.path.realpath(os.path.join(plan.workspace, f)) for f in files if f]
        self._secrets += (*NEVER_SHOWN, *_SECRET_MOUNTS, real_state_path())
        self._noise = re.compile("|".join(fnmatch.translate(f"{p}/*") for p in _SECTIONS["noise"]))

    def is_noise(self, path: str) -> bool:
        short = self._short(path)
        is_base_folder = short.startswith("~/.") and short in _SECTIONS["wide"]
        return is_base_folder or bool(self._noise.match(f"{short}/"))

    def is_wide(self, folder: str) -> bool:
        return (
            self._short(folder) in _SECTIONS["wide"]
            or os.path.dirname(folder) == "/home"
            or within(self._home, folder)
            or within(self._plan.workspace, folder)
            or (folder in self._homes and not folder.startswith(("/var/", "/usr/")))
        )

    def objection(self, path: str) -> str:
        """Why the path is not to be offered, and what to do instead. Empty if it may be."""
        try:
            mode = os.stat(path).st_mode
            if stat.S_ISDIR(mode) and self.is_wide(path):
                return "a grant would show too much; name what is needed beneath it"
            if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                return "a socket or device gives control of what is behind it; see `tools`"
            if self.is_credential(path):
                return f"a credential; {USE_SECRETS}"
            return self._objection_to_contents(path) if stat.S_ISDIR(mode) else ""
        except OSError as error:
            return f"it cannot be checked for credentials: {error.strerror}"

    def is_credential(self, path: str) -> bool:
        """A file that is named in `read` is shown unmasked, so this is stricter than the masks."""
        if any(within(path, secret) for secret in self._secrets):
            return True
        above = [str(folder) for folder in (Path(path), *Path(path).parents)]
        if any(map(self._rule.is_secret_folder, above)):
            return True
        if not os.path.isfile(path):
            return False
        folder, name = os.path.split(path)
        with os.scandir(folder) as listing:  # HEAD tells the rule that this is a repository
            entries = [entry for entry in listing if entry.name in (name, "HEAD")]
        kind = self._rule.examine(folder, entries)[0].get(path)
        return kind == credentials.SECRET or self._looks_secret(path, kind == credentials.SETTINGS)

    def _looks_secret(self, file: str, is_settings: bool) -> bool:
        """For the programs that credentials.txt does not list."""
        if _TELLING_NAME.search(os.path.basename(file)):
            return True
        status = os.stat(file)
        if file.startswith("/etc/") and not status.st_mode & stat.S_IROTH:
            return True
        if not (is_settings or self._holds_settings(file)) or status.st_size > _MAX_SETTINGS_SIZE:
            return is_settings
        text = read_regular(file, _MAX_SETTINGS_SIZE)
        if _MARKED_TOKEN.search(text):
            return True
        return is_settings if b"\0" in text else without_credentials(text) != text

    def _holds_settings(self, path: str) -> bool:
        short = self._short(path)
        is_dotfile = short.startswith("~/.") and short.count("/") <= 2
        return is_dotfile or short.startswith(("/etc/", "~/.config/"))

    def _objection_to_contents(self, folder: str) -> str:
        held = [secret for secret in self._secrets if within(secret, folder)]
        found = Search(folder, self._rule, self._plan.host_mounts).refresh()
        for path, (kind, _) in found.items():
            if path.endswith("/."):
                return "it cannot be searched in full for credentials; name a smaller folder"
            if kind == credentials.SECRET:
                held.append(path)
        if not held and self._holds_settings(folder):
            files = self._settings_files(folder)
            if len(files) > _MAX_SETTINGS_FILES:
                return "it has too many files to check for credentials; name a smaller folder"
        else:
            files = [entry.path for entry in os.scandir(folder) if _TELLING_NAME.search(entry.name)]
        held += [file for file in files if os.path.isfile(file) and self._looks_secret(file, False)]
        if not held:
            return ""
        return f"it holds the credential {min(held)}; grant only what is needed, and {USE_SECRETS}"

    def _settings_files(self, folder: str) -> list[str]:
        files: list[str] = []
        for parent, folders, names in os.walk(folder):
            files += (f"{parent}/{name}" for name in names)
            folders[:] = [name for name in folders if self._holds_settings(f"{parent}/{name}/file")]
            if len(files) > _MAX_SETTINGS_FILES:
                break
        return files

    def _short(self, path: str) -> str:
        is_in_home = self._home != "/" and path.startswith(f"{self._home}/")
        return f"~{path[len(self._home) :]}" if is_in_home else path
