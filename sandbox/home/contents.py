"""Keeps our entries in a private home as they should be, and takes them away once they are not wanted.

Beside the home, where no command can write, are the record of those entries and whatever they displaced.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from sandbox.common import files, folders
from sandbox.home.location import digest, make


class Entry(NamedTuple):
    kind: Literal["link", "copy", "mount"]  # a mount point is made by whoever mounts, and only removed here
    value: bytes = b""  # a link's target, or a copy's content

    def mark(self) -> str:
        return f"{self.kind} {digest(self.value)}"


class Contents:
    def __init__(self, slot: str) -> None:
        self.folder = make(f"{slot}/home")
        self._record, self._aside = f"{slot}/record", f"{slot}/aside"
        words = os.fsdecode(files.read(self._record) or b"").split("\0")
        self._placed = dict(zip(words[::2], words[1::2], strict=False))  # each name's mark

    def arrange(self, wanted: Mapping[str, Entry]) -> None:
        """What cannot be placed is absent, which opens nothing."""
        marks = {name: entry.mark() for name, entry in wanted.items()}
        kept = {name for name, mark in self._placed.items() if marks.get(name) == mark}
        for name in sorted(self._placed.keys() - kept, reverse=True):
            with suppress(OSError):  # Commands may have locked it. It is their own home.
                self._withdraw(name, self._placed[name].partition(" ")[0], marks)
        if marks != self._placed:
            self._placed = marks
            with suppress(OSError):  # On a full disk, the next start places the entries again.
                with open(f"{self._record}.new", "wb") as file:
                    file.write(os.fsencode("".join(f"{name}\0{mark}\0" for name, mark in marks.items())))
                os.rename(f"{self._record}.new", self._record)
        for name, entry in wanted.items():
            if entry.kind != "mount":
                with suppress(OSError):  # Commands then lack that entry, which opens nothing.
                    self._place(name, entry, was_placed=name in kept)

    @contextmanager
    def parent(self, name: str, *, create: bool = True) -> Iterator[int]:
        """The folder that holds `name`."""
        fd = folders.enter(self.folder)
        try:
            for step in name.split("/")[:-1]:
                if create:
                    with suppress(FileExistsError):  # It is opened next, following no link.
                        os.mkdir(step, 0o700, dir_fd=fd)
                above, fd = fd, folders.enter(step, fd)
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def _place(self, name: str, entry: Entry, *, was_placed: bool) -> None:
        last = os.path.basename(name)
        with self.parent(name) as parent:
            if found := _look(last, parent):
                if entry.kind == "copy" and was_placed:
                    return  # a command may have changed it, and that holds until the user changes theirs
                if (
                    stat.S_ISLNK(found.st_mode)
                    and os.fsencode(os.readlink(last, dir_fd=parent)) == entry.value
                ):
                    return
                folders.remove(aside := f"{make(self._aside)}/{digest(name)}")
                os.rename(last, aside, src_dir_fd=parent)
            if entry.kind == "link":
                os.symlink(entry.value, last, dir_fd=parent)
            else:
                with open(
                    os.open(last, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb"
                ) as file:
                    file.write(entry.value)

    def _withdraw(self, name: str, kind: str, marks: Mapping[str, str]) -> None:
        last = os.path.basename(name)
        with self.parent(name, create=False) as parent:
            found = _look(last, parent)
            if found and stat.S_ISDIR(found.st_mode):
                os.rmdir(last, dir_fd=parent)
            elif found and (
                kind == "copy" or (stat.S_ISLNK(found.st_mode) if kind == "link" else not found.st_size)
            ):
                os.unlink(last, dir_fd=parent)
            elif found:
                return  # a command has made the name its own
            with suppress(FileNotFoundError):
                os.rename(f"{self._aside}/{digest(name)}", last, dst_dir_fd=parent)
        # An empty folder would pass for the user's own. Dot folders are the tools', and may be in use.
        while (name := os.path.dirname(name)) and (name[0] != "." or "/" in name) and name not in marks:
            with self.parent(name, create=False) as parent:
                os.rmdir(os.path.basename(name), dir_fd=parent)


def _look(name: str, parent: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None
