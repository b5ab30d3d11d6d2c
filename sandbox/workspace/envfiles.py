"""Decides which `.env` files hold the user's secrets.

A tracked one is readable, but commands can write git's index. So a name that was ever hidden, or that a
command put in an index, counts as tracked only while the file equals the blob: that reveals nothing new.
"""

import os
import stat
from collections.abc import Collection

from policies.paths import beneath, depth
from sandbox import files
from sandbox.git import gitindex, repository
from sandbox.workspace import ledger

_TEMPLATES = (".env.example", ".env.sample", ".env.template", ".env.dist")


class EnvFiles:
    def __init__(self, record: ledger.Ledger) -> None:
        self.hidden: set[str] = set()  # only grows
        self._ledger = record
        self._inodes: set[int] = set()  # of the hidden ones, which the user may move
        self._tracked: set[str] = set()
        self._made: dict[str, files.Stamp] = {}  # by a command, so with nothing that it does not know
        self.pending: dict[str, bool] = {}  # each with whether commands ran when it changed

    def found(self, path: str, status: os.stat_result, by_command: bool, busy: bool = False) -> None:
        if path in self.hidden or self._made.get(path) == files.stamp(status):
            return
        if by_command and path not in self.pending and status.st_ino not in self._inodes:
            self._made[path] = files.stamp(status)
        else:
            self._made.pop(path, None)
            self.pending[path] = busy

    def decide(self) -> None:
        """Sorts the files found since the last call."""
        indexes: dict[str, gitindex.Index] = {}
        for path, busy in self.pending.items():
            if self._is_secret(path, busy, indexes):
                self.hide(files.real(path))
                self._ledger.put("doubted", path)
        self.pending.clear()

    def hide(self, path: str) -> None:
        self.hidden.add(path)
        if os.path.lexists(path) and (status := files.look(path)):
            self._inodes.add(status.st_ino)

    def staged_by_command(self, top: str, index: gitindex.Index) -> None:
        for name in index.env_files:
            if (path := f"{top}/{name}") not in self._tracked and len(path) < 4096:
                self._ledger.put("doubted", path)

    def close(self) -> None:
        for path, stamp in self._made.items():
            if os.path.lexists(path):
                self._ledger.put("made", path, ledger.text(stamp))

    def _is_secret(self, path: str, busy: bool, indexes: dict[str, gitindex.Index]) -> bool:
        try:
            status = os.lstat(path)
            if not os.path.isfile(path):  # a folder of this name is a virtualenv
                return False
        except OSError:
            return False
        if self._ledger.has("made", path, ledger.text(files.stamp(status))) or (busy and _is_template(path)):
            self._made[path] = files.stamp(status)
            return False
        top = repository.top_of(os.path.dirname(path))
        if top is None or not (folder := repository.git_folder_of(top)):
            return True
        if top not in indexes:
            indexes[top] = gitindex.load(folder, repository.common_folder(folder))
        object_id = indexes[top].env_files.get(path[len(top) + 1 :])
        if object_id is None:
            return True
        # Another sandbox's command may have staged it, which that sandbox has yet to record.
        unsure = path not in self._tracked and any(
            other.alive and other.may_have_planted(path, status) and status.st_ctime_ns >= other.since
            for other in self._ledger.sessions()
        )
        if not unsure and not self._ledger.has("doubted", path):
            self._tracked.add(path)
            return False
        data = None if stat.S_ISLNK(status.st_mode) else files.read(path)
        return data is None or not gitindex.holds(object_id, data)


def _is_template(path: str) -> bool:
    """Whether it is a copy of a template beside it, and so holds nothing new."""
    data = files.read(path)
    twins = (f"{os.path.dirname(path)}/{name}" for name in _TEMPLATES)
    return data is not None and any(
        (status := files.look(twin))
        and stat.S_ISREG(status.st_mode)
        and status.st_nlink == 1
        and files.read(twin) == data
        for twin in twins
        if not os.path.islink(path)
    )


def ignore_rules(hidden: set[str], workspace: str, home: str, writable: Collection[str]) -> bytes:
    """The user's own global ignore rules, and one for each hidden file, so that git passes over them."""
    rules = []
    for path in sorted(hidden):
        top = repository.top_of(os.path.dirname(path)) or workspace
        if beneath(path, top) and "\n" not in path:
            rules.append("".join("\\" + c if c in "\\*?[ " else c for c in path[len(top) :]))
    if not rules:
        return b""
    settings = repository.path_settings(repository.user_configs(home), home)
    named = [path for key, path in settings if key == "core.excludesfile" and path.startswith("/")]
    own = named[-1] if named else f"{repository.config_folder(home)}/ignore"
    # If commands could write it, it could be a link to a secret by now.
    trusted = not any(depth(step, (workspace, *writable)) for step in files.trail(own))
    return ((trusted and files.read(own)) or b"") + os.fsencode("\n" + "\n".join(rules) + "\n")
