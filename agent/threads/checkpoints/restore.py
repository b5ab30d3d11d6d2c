"""Writes a plan. Files are replaced by a rename, so no hard link or symlink is written through."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from agent.threads.checkpoints.folders import READ_FOLDER, opened, parent_of, set_mode, unlocked
from agent.threads.checkpoints.store import Store
from agent.threads.checkpoints.trees import FOLDER, LINK, Change, Entry, kind_of

TEMPORARY = ".agent-undo.tmp"
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Restorer:
    def __init__(self, store: Store, workspace: str, shared: Sequence[str]) -> None:
        self._store, self._workspace, self._shared = store, workspace, shared
        self._failed: dict[str, str] = {}

    def apply(self, steps: Sequence[Change]) -> dict[str, str]:
        """Returns the paths that could not be restored, each with its reason."""
        steps = sorted(steps, key=lambda step: (step.path != ".", step.path.split("/")))
        for step in reversed(steps):
            if step.old and (not step.new or (step.old.kind == FOLDER) != (step.new.kind == FOLDER)):
                self._try(self._remove, step.path, step.old)
        for path, _, wanted in steps:
            if wanted:
                self._try(self._write, path, wanted)
        for path, _, wanted in reversed(steps):  # last, since a folder's mode may forbid writing in it
            if wanted and kind_of(wanted) == FOLDER:
                self._try(lambda folder, name, entry: set_mode(folder, name, entry.mode), path, wanted)
        return self._failed

    def _try(self, action: Callable[[int, str, Entry], None], path: str, entry: Entry) -> None:
        try:
            if path not in self._failed:
                with self._reach(path) as (folder, name):
                    action(folder, name, entry)
        except OSError as error:
            if error.errno in OUT_OF_ROOM:
                raise
            self._failed[path] = (error.strerror or str(error)).lower()

    @contextmanager
    def _reach(self, path: str) -> Iterator[tuple[int, str]]:
        root = next((root for root in self._shared if f"{path}/".startswith(f"{root}/")), self._workspace)
        inside = os.path.relpath(os.path.join(self._workspace, path), root)
        with ExitStack() as stack:
            folder, name = stack.enter_context(parent_of(root))
            for inner in inside.split("/") if inside != "." else ():
                try:
                    status = os.lstat(name, dir_fd=folder)
                except FileNotFoundError:
                    status = _make_folder(folder, name, 0o777)
                if stat.S_ISDIR(status.st_mode):
                    stack.enter_context(unlocked(folder, name, status, 0o700))
                folder, name = stack.enter_context(opened(name, READ_FOLDER, folder)), inner
            yield folder, name

    def _remove(self, folder: int, name: str, entry: Entry) -> None:
        with suppress(FileNotFoundError):
            (os.rmdir if entry.kind == FOLDER else os.unlink)(name, dir_fd=folder)

    def _write(self, folder: int, name: str, entry: Entry) -> None:
        if entry.kind == FOLDER:
            with suppress(FileExistsError):
                _make_folder(folder, name, 0o700)
            return
        _discard(folder)
        try:
            if entry.kind == LINK:
                os.symlink(self._store.read(entry.digest), TEMPORARY, dir_fd=folder)
            else:
                with opened(TEMPORARY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as descriptor:
                    with open(descriptor, "wb", closefd=False) as file:
                        file.writelines(self._store.chunks(entry.digest))
                    os.fchmod(descriptor, entry.mode)
            _hand_over(folder, TEMPORARY)
            os.rename(TEMPORARY, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            _discard(folder)
            raise


def _discard(folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(TEMPORARY, dir_fd=folder)


def _make_folder(folder: int, name: str, mode: int) -> os.stat_result:
    os.mkdir(name, mode, dir_fd=folder)
    _hand_over(folder, name)
    return os.lstat(name, dir_fd=folder)


def _hand_over(folder: int, name: str) -> None:
    """What root restores in another user's folder belongs to that user."""
    if os.geteuid() == 0 and (owner := os.fstat(folder)).st_uid != 0:
        with suppress(PermissionError):
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)
