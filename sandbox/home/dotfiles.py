"""The copies of the user's harmless settings that commands get, with each secret masked."""

import os

from policies import detection
from policies.mentions import roots
from policies.paths import beneath, trail
from policies.permissions import HIDDEN, Permissions
from policies.tables.home import GIT_SETTINGS, named_paths
from policies.tables.toolchains import is_untrusted
from sandbox.common import files
from sandbox.common.cache import cached
from sandbox.git import gitconfig
from sandbox.home.location import digest

_INCLUDES = ("include.path", "includeif.*.path")
_INCLUDED = ".config/git/included"
_MAX_INCLUDES = 100
_MASKING_CODE = ("masking.py", "detection.py")
_SYSTEM_PIP = "/etc/pip.conf"
# Git's settings that name something more for it to read.
_GIT_PATHS = (
    "core.excludesfile",
    "core.attributesfile",
    "core.hookspath",
    "commit.template",
    "init.templatedir",
)


class Settings:
    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions
        self.copies: dict[str, bytes] = {}  # by name in the home folder
        self.links: dict[str, str] = {}  # in place of a copy, where commands may have the real file
        self.named: list[str] = []  # what the settings lead their tools to
        self.real: dict[str, tuple[str, bool]] = {}  # each copy's file, and whether that holds a secret
        self._stamps: dict[bytes, files.Stamp | None] = {}
        for name, path in permissions.settings:
            self._add(name, path, is_git=name in GIT_SETTINGS)
        self._follow(files.read(_SYSTEM_PIP) or b"")

    def changed(self) -> bool:
        """Since the last call. Asked before each command."""
        stamps = self._stamps
        if not any(
            (_stamp(path) != stamp if stamp else os.access(path, os.F_OK)) for path, stamp in stamps.items()
        ):
            return False
        self._stamps = Settings(self._permissions)._stamps
        return True

    def _add(self, name: str, path: str, *, is_git: bool) -> None:
        permissions = self._permissions
        if not os.access(path, os.F_OK):
            while not os.access(above := os.path.dirname(path), os.F_OK) and above != path:
                path = above  # one look at a missing folder stands for all beneath it
            self._stamps[os.fsencode(path)] = None
            return
        steps = trail(path)
        if by_command := next(filter(self._is_theirs, steps), None):
            self.links[name] = by_command  # the sandbox follows it from there, by its own rules
            return
        real = steps[-1]
        if real in permissions.revealed:
            self.links[name] = real
            return
        self._stamps[os.fsencode(path)] = _stamp(os.fsencode(path))
        if beneath(real, permissions.agent_home) or (data := files.read(real)) is None:
            return
        self.copies[name] = masked = _masked(
            ".gitconfig" if is_git else name, real, data, permissions.agent_home
        )
        if is_git and any(word in masked.lower() for word in (b"path", b"file", b"template")):
            self.copies[name] = self._for_git(masked, os.path.dirname(path), name)
        if not is_git:
            self._follow(masked)
        self.real[name] = real, masked != data

    def _follow(self, settings: bytes) -> None:
        for path in named_paths(os.fsdecode(settings)):
            self._open(self._spelt_out(path))

    def _open(self, path: str) -> str:
        """Has a path that a setting names made readable, and returns where it leads."""
        *_, real = steps = trail(path)
        if any(map(self._is_theirs, steps)) or beneath(self._permissions.home, real):
            return path
        self.named.append(real)
        return real

    def _is_theirs(self, path: str) -> bool:
        """Whether a command could have written it, or made it a link to anything at all."""
        return is_untrusted(path, self._permissions.home, roots(self._permissions))

    def _for_git(self, data: bytes, folder: str, own_name: str) -> bytes:
        """Inside, `~` may be another folder. So paths are spelt out, and each include leads to a copy."""
        settings = []
        for setting in gitconfig.parse(data)[0]:
            value = self._spelt_out(setting.value or "")
            if setting.key in _INCLUDES and value:
                name = f"{_INCLUDED}/{digest(path := os.path.join(folder, value))}"
                closed = self._permissions.blocks_read(files.real(path)) == HIDDEN
                if name not in self.copies and len(self.copies) < _MAX_INCLUDES and not closed:
                    self._add(name, path, is_git=True)
                kind, colon, pattern = (setting.subsection or "").partition(":")
                if kind.startswith("gitdir"):
                    pattern = folder + pattern[1:] if pattern.startswith("./") else self._spelt_out(pattern)
                value = "../" * own_name.count("/") + name
                setting = setting._replace(subsection=f"{kind}{colon}{pattern}" or None, value=value)
            elif setting.key in _GIT_PATHS and value.startswith("/"):
                setting = setting._replace(value=self._open(value))
            settings.append(setting)
        return gitconfig.render(settings)

    def _spelt_out(self, path: str) -> str:
        path = path.partition("\0")[0]
        return self._permissions.home + path[1:] if path.startswith("~/") else path


def _masked(name: str, real_path: str, data: bytes, agent_home: str) -> bytes:
    """The result is kept, since the code that masks takes milliseconds to load."""
    text = data.decode(errors="replace")
    if "\0" not in text and not detection.may_hold_secret(text) and not detection.is_random(text, 16):
        return data

    def compute() -> bytes:
        from policies.masking import mask

        return mask(name, data, source=real_path, wary=True)

    code = [_stamp(os.fsencode(f"{os.path.dirname(detection.__file__)}/{file}")) for file in _MASKING_CODE]
    return cached((name, real_path, digest(data), code), agent_home, compute)


def _stamp(path: bytes) -> files.Stamp | None:
    try:
        return files.stamp(os.stat(path))
    except OSError:
        return None
