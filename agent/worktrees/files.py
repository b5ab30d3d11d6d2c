"""Lists and reads a project's files as a command would see them."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from subprocess import TimeoutExpired

from agent.config import Settings
from policies import PolicyError
from policies.permissions import Network
from sandbox import Result, Sandbox
from sandbox.journal.descriptors import Folders
from sandbox.journal.gitignore import Shown
from sandbox.journal.rebuilt import is_rebuilt
from sandbox.journal.unified_diff import Side

MAX_FILE = 512 << 20  # bytes
LINK, PROGRAM, PLAIN = 0o120000, 0o100755, 0o100644  # the only modes that git tells apart
NO_GIT = "Commands cannot find git. Install it, or put it on PATH."
_GIT_SECONDS = 120  # a FIFO in place of one of git's files would hold it for good


@contextmanager
def read_only(settings: Settings, top: str) -> Iterator["Files"]:
    """Through a sandbox of its own, which reads what commands can, and has no network."""
    permissions = settings.permissions
    if permissions.confined:
        permissions = permissions._replace(mode="read-only", writable=(), network=Network(), kept_home="")
    box = Sandbox(permissions, backend=settings.backend, image=settings.container_image)
    with box, closing(Files(box, top)) as files:
        yield files


def git_mode(mode: int) -> int:
    return LINK if stat.S_ISLNK(mode) else PROGRAM if mode & stat.S_IXUSR else PLAIN


class Files:
    """Names are relative to `top`. Content comes from the sandbox. Looking for it follows no link."""

    def __init__(self, box: Sandbox, top: str) -> None:
        self.box, self.top = box, top
        self._folders = Folders()

    def close(self) -> None:
        self._folders.close()

    def git(self, *arguments: str, folder: str = "", data: bytes | None = None) -> Result:
        """Only on the repository of that very folder."""
        cwd = os.path.join(self.top, folder)
        env = {"GIT_DIR": os.path.join(cwd, ".git"), "GIT_WORK_TREE": cwd, "GIT_INDEX_FILE": None}
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        try:
            return self.box.run(command, cwd=cwd, env=env, input=data, max_output=None, timeout=_GIT_SECONDS)
        except FileNotFoundError:
            raise PolicyError(NO_GIT) from None
        except TimeoutExpired:
            raise PolicyError(f"git did not answer in {cwd}. Check its repository there.") from None

    def has_repository(self, folder: str = "") -> bool:
        return self.status(os.path.join(folder, ".git")) is not None

    def is_hidden(self, name: str) -> bool:
        """So is each secret file, whose stand-in is not the project's content."""
        return self.box.permissions.blocks_read(f"{self.top}/{name}") is not None

    def names(self, folder: str = "") -> Iterator[str]:
        """What git tracks or would offer to add, in submodules and nested repositories too."""
        listed = self.has_repository(folder) and self.git(
            "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=folder
        )
        if not listed or listed.returncode:
            yield from self.walk(folder, ignored=False)
            return
        for entry in sorted(set(os.fsdecode(listed.stdout).split("\0"))):
            name = os.path.join(folder, entry.rstrip("/"))
            # Commands can write the index, and so choose these names.
            if not {"", ".", "..", ".git"}.isdisjoint(name.casefold().split("/")) or self.is_hidden(name):
                continue
            status = self.status(name)
            yield from self.names(name) if status and stat.S_ISDIR(status.st_mode) else [name]

    def walk(self, folder: str = "", *, ignored: bool) -> Iterator[str]:
        """Every file, less those that a tool can make again and the top's own `.git`.

        Without `ignored`, also less any `.git` and what a `.gitignore` names.
        """
        start, now = os.path.join(self.top, folder).rstrip("/"), time.time_ns()
        rules = Shown(start, self._folders)

        def is_left_out(path: str, is_folder: bool = True) -> bool:
            if path == f"{self.top}/.git" or (is_folder and is_rebuilt(path, now)):
                return True
            if ignored:
                return False
            closed = path.casefold().endswith("/.git") or self.box.permissions.blocks_read(path)
            return bool(closed or rules.hidden_by(path, is_folder=is_folder))

        for path, status in self._folders.walk(start, is_left_out):
            if not stat.S_ISDIR(status.st_mode) and not is_left_out(path, False):
                yield path[len(self.top) + 1 :]

    def read(self, name: str) -> Side | None:
        """None if no file or link has the name. Raises OSError."""
        path, status = f"{self.top}/{name}", self.status(name)
        if status and stat.S_ISLNK(status.st_mode):
            return Side(LINK, os.fsencode(self._folders.readlink(path)))
        if status and stat.S_ISREG(status.st_mode):
            return Side(git_mode(status.st_mode), self.box.read_file(path, limit=MAX_FILE))
        return None

    def status(self, name: str) -> os.stat_result | None:
        return self._folders.status(f"{self.top}/{name}")
