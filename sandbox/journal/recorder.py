"""Runs in the broker. Logs each change before it happens, and keeps what the change would destroy.

A file that is going away is kept by a hard link, and one that is about to be written by a copy. The broker
may be killed at any instant, so nothing that undo needs waits in memory: without its last stamps, undo asks.
"""

from __future__ import annotations

import errno
import os
import stat

from sandbox.journal import records as r
from sandbox.journal import segment as segments
from sandbox.journal.records import LOST, NONE, encode, stamp_of
from sandbox.journal.segment import READ_FILE, Segment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Folders that can be made again. If one was there before the turn, only names are recorded in it.
REBUILT_NAMES = ("node_modules", "__pycache__")
REBUILT_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")
SMALL = 64 << 10  # a file of this size is copied even if it only moves, so that it can come back unaltered
OFF, FROM_SAVEPOINTS, EVERYTHING = 0, 1, 2
YES = b"y"


class _Entry:
    """One command's changes since its last savepoint."""

    def __init__(self, tag: int, segment: Segment, savepoint: int) -> None:
        self.tag, self.segment, self.savepoint = tag, segment, savepoint
        self.begun = False
        self.unstamped: set[str] = set()
        self.named: set[str] = set()


class Recorder:
    """`tag` names a command, `place` is a resolved path, `parent` pins its folder and `fd` the file."""

    def __init__(self, plan: Any, fds: list[int]) -> None:
        self._scope, self._limit, roots = plan
        self._roots = dict(zip(roots, fds[1:], strict=False))
        # `clock` holds the turn's number and start. `agent` is asked about what cannot be kept.
        self._store, self._clock, self._agent = (*fds[:1], *fds[1 + len(roots) :], -1, -1, -1)[:3]
        self._turn, self._turn_began = b"", 0
        self._segment: Segment | None = None
        self._entries: dict[int, _Entry] = {}
        self._savepoints = 0
        self._owners: dict[str, _Entry] = {}  # paths whose present content that entry need not keep
        self._rebuilt: dict[str, str] = {}  # path: the folder that can be made again and holds it, or ""
        self._last: tuple[_Entry, int, str, str, bool] | None = None  # what `failed` takes back

    def creating(self, tag: int, parent: int, name: str, place: str, is_folder: bool) -> None:
        if not (entry := self._enter(tag)) or self._only_named(entry, place):
            return
        if self._owners.get(place.rpartition("/")[0]) is entry and place not in self._owners:
            pass  # in a folder that this command made
        elif os.access(name.rstrip("/"), os.F_OK, dir_fd=parent, effective_ids=True, follow_symlinks=False):
            return
        self._log(entry, place, encode(r.CREATE, tag, place, r.NEW_FOLDER if is_folder else r.NEW_FILE))
        self._owners[place] = entry
        if is_folder:
            self._rebuilt[place] = ""

    def writing(self, tag: int, fd: int, place: str) -> None:
        entry = self._enter(tag)
        if self._is_nameless(fd, place) or not entry or self._owners.get(place) is entry:
            return
        if not self._only_named(entry, place):
            status = os.fstat(fd)
            content = self._copy(entry, place, status, f"/proc/self/fd/{fd}", None)
            self._log(entry, place, _record(r.WRITE, tag, place, status, content), content)
            self._owners[place] = entry

    def removing(self, tag: int, parent: int, name: str, place: str) -> None:
        if not (entry := self._enter(tag)) or self._only_named(entry, place):
            return
        if status := _status(parent, name):
            content = self._keep(entry, parent, name, place, status)
            self._log(entry, place, _record(r.REMOVE, tag, place, status, content), content)
            self._owners.pop(place, None)
            entry.unstamped.discard(place)

    def replacing(self, tag: int, parent: int, name: str, place: str) -> None:
        if not (entry := self._enter(tag)) or self._only_named(entry, place):
            return
        if status := _status(parent, name):
            content = self._keep(entry, parent, name, place, status)
            self._log(entry, place, _record(r.WRITE, tag, place, status, content), content)
        else:
            self._log(entry, place, encode(r.CREATE, tag, place, r.NEW_FILE))
        self._owners[place] = entry

    def moving(
        self,
        tag: int,
        parent: int,
        name: str,
        place: str,
        new_parent: int,
        new_name: str,
        new_place: str,
        exchange: bool,
    ) -> None:
        if not (entry := self._enter(tag)):
            return
        if self._rebuilt_folder(place) and self._only_named(entry, new_place):
            self._only_named(entry, place)
            return
        status, target = _status(parent, name), _status(new_parent, new_name)
        if not status or (os.path.samestat(status, target) if target else exchange):
            return  # it will fail, or do nothing
        own = self._owners.get(place) is entry
        if stat.S_ISDIR(status.st_mode) or (target and stat.S_ISDIR(target.st_mode)):
            for each in self._entries.values():
                self._stamp(each)  # while the paths beneath still lead there
            self._owners.clear()
            own = False
        moved = NONE
        if stat.S_ISLNK(status.st_mode):
            moved = "=" + os.readlink(name, dir_fd=parent)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= SMALL and not own:
            moved = self._copy(entry, place, status, name, parent, needed=False)
        log = encode(r.EXCHANGE if exchange else r.MOVE, tag, place, stamp_of(status), moved, new_place)
        content = NONE
        if target and exchange:
            log = encode(r.MODE, tag, new_place, stamp_of(target)) + log
        elif target:
            content = self._keep(entry, new_parent, new_name, new_place, target)
            log = _record(r.REMOVE, tag, new_place, target, content) + log
        self._log(entry, new_place, log, content, 2 if target else 1)
        if exchange:
            entry.unstamped.add(place)
        self._owners.pop(place, None)
        self._owners.pop(new_place, None)
        if own:
            self._owners[new_place] = entry
        if stat.S_ISDIR(status.st_mode) or self._rebuilt_folder(new_place):
            self._rebuilt[new_place] = ""  # what is moved among rebuilt files is not thereby rebuilt

    def changing_mode(self, tag: int, fd: int, place: str) -> None:
        """Or its owner or times, which are part of its stamp."""
        entry = self._enter(tag)
        if self._is_nameless(fd, place) or not entry or self._owners.get(place) is entry:
            return
        if not self._only_named(entry, place):
            self._log(entry, place, encode(r.MODE, tag, place, stamp_of(os.fstat(fd))))

    def failed(self, tag: int) -> None:
        if not self._last or self._last[0].tag != tag:
            return
        (entry, count, place, content, unstamped), self._last = self._last, None
        (entry.unstamped.add if unstamped else entry.unstamped.discard)(place)
        self._owners.pop(place, None)
        try:
            entry.segment.append(encode(r.FAILED, tag, NONE, str(count)))
        except OSError:
            return
        if content[0] not in (NONE, LOST, "="):
            entry.segment.discard(content)

    def savepoint(self, tag: int) -> int:
        """0 if none can be made."""
        entry = self._entries.get(tag) if self._scope != EVERYTHING else self._enter(tag)
        if entry and not entry.begun:
            return entry.savepoint
        self.settle(tag)
        if self._scope != FROM_SAVEPOINTS:
            return entry.savepoint if (entry := self._enter(tag)) else 0
        if entry:
            self._entries.pop(tag, None)
            segments.remove(self._store, entry.segment.name)
        self._savepoints += 1
        self._forget_ended()
        try:
            segment = Segment(self._store, f"{tag}.{self._savepoints}")
        except OSError:
            return 0
        finally:
            if entry:
                entry.segment.close()
        self._turn_began = segment.now()
        self._entries[tag] = entry = _Entry(tag, segment, self._savepoints << r.OFFSET_BITS)
        return entry.savepoint

    def settle(self, tag: int) -> None:
        """Notes how the command left each path, so that later changes can be told from its own."""
        self._last = None
        if entry := self._entries.get(tag):
            self._stamp(entry)
            if self._scope == EVERYTHING:
                del self._entries[tag]

    def close(self) -> None:
        for tag in list(self._entries):
            self.settle(tag)
        for segment in {self._segment, *(entry.segment for entry in self._entries.values())}:
            if segment:
                segment.close()
        self._segment, self._entries = None, {}

    def _enter(self, tag: int) -> _Entry | None:
        self._last = None
        if self._scope != EVERYTHING:
            return self._entries.get(tag)
        if (turn := os.pread(self._clock, 16, 0)) != self._turn:
            self.close()
            self._rebuilt.clear()
            self._turn, self._turn_began = turn, int.from_bytes(turn[8:])
        if entry := self._entries.get(tag):
            return entry
        number = int.from_bytes(turn[:8])
        try:
            self._segment = self._segment or Segment(self._store, str(number))
        except OSError as error:
            self._ask("", error)
            return None
        savepoint = number << r.OFFSET_BITS | os.fstat(self._segment.log).st_size
        self._entries[tag] = entry = _Entry(tag, self._segment, savepoint)
        return entry

    def _forget_ended(self) -> None:
        """The agent removes a command's segment when it has ended."""
        for tag, entry in list(self._entries.items()):
            if not os.fstat(entry.segment.log).st_nlink:
                self.settle(tag)
                self._entries.pop(tag).segment.close()

    def _log(self, entry: _Entry, place: str, log: bytes, content: str = NONE, count: int = 1) -> None:
        try:
            if not entry.begun:
                log = encode(r.BEGIN, entry.tag, NONE, str(entry.segment.now())) + log
            entry.segment.append(log)
        except OSError as error:
            if content[0] not in (NONE, LOST, "="):
                entry.segment.discard(content)
            if self._scope != EVERYTHING:
                segments.remove(self._store, entry.segment.name)  # so that no roll-back passes for whole
            self._ask("", error)
            return
        entry.begun = True
        self._last = entry, count, place, content, place in entry.unstamped
        entry.unstamped.add(place)

    def _stamp(self, entry: _Entry) -> None:
        log = []
        for place in entry.unstamped:
            if self._owners.get(place) is entry:
                del self._owners[place]
            try:
                log.append(encode(r.AFTER, entry.tag, place, stamp_of(os.lstat(place))))
            except OSError:
                continue
        entry.unstamped.clear()
        try:
            entry.segment.append(b"".join(log))
        except OSError:
            pass  # undo will ask about these

    def _is_nameless(self, fd: int, place: str) -> bool:
        """A removed file that still has a name may be one that we keep, so it must not change."""
        if not place.endswith(" (deleted)"):
            return False
        status, named = os.fstat(fd), _status(None, place)
        if named and os.path.samestat(named, status):
            return False
        if (
            self._scope and status.st_nlink and not place.endswith(f"/#{status.st_ino} (deleted)")
        ):  # O_TMPFILE
            raise OSError(errno.EACCES, "")
        return True

    def _only_named(self, entry: _Entry, place: str) -> bool:
        if not (folder := self._rebuilt_folder(place)):
            return False
        # Two levels tell a virtualenv's programs, or one package, from the rest.
        name = "/".join(place.split("/", (depth := folder.count("/")) + 3)[: depth + 3])
        if name not in entry.named:
            self._log(entry, folder, encode(r.NAMED, entry.tag, name, other=folder))
            entry.named.add(name)
            self._last = None
        return True

    def _rebuilt_folder(self, place: str) -> str:
        known = self._rebuilt
        if (found := known.get(place)) is not None:
            return found
        if (found := known.get(folder := place.rpartition("/")[0])) is not None:
            return found
        unknown = []
        while folder and folder not in known and folder not in self._roots:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        found = known.setdefault(folder, "")
        for folder in reversed(unknown):
            known[folder] = found = found or (folder if self._is_rebuilt(folder) else "")
        return found

    def _is_rebuilt(self, folder: str) -> bool:
        if "/.git/" in f"{folder}/":
            return False
        if folder.rpartition("/")[2] in REBUILT_NAMES:
            return True
        marks = (_status(None, f"{folder}/{mark}") for mark in REBUILT_MARKS)
        return any(mark and mark.st_ctime_ns < self._turn_began for mark in marks)

    def _keep(self, entry: _Entry, parent: int, name: str, place: str, status: os.stat_result) -> str:
        """What is about to lose its name."""
        if stat.S_ISLNK(status.st_mode):
            return "=" + os.readlink(name.rstrip("/"), dir_fd=parent)
        if not stat.S_ISREG(status.st_mode) or self._owners.get(place) is entry:
            return NONE
        if status.st_nlink == 1:  # through another name, it could still change
            for root, fd in self._roots.items():
                inside = place.removeprefix(f"{root}/")
                if inside != place and (kept := entry.segment.link(fd, inside, status)):
                    return kept
        return self._copy(entry, place, status, name, parent)

    def _copy(
        self,
        entry: _Entry,
        place: str,
        status: os.stat_result,
        path: str,
        parent: int | None,
        needed: bool = True,
    ) -> str:
        try:
            if entry.segment.copied + status.st_blocks * 512 > self._limit:
                raise OSError(errno.EDQUOT, "")
            source = os.open(path, os.O_RDONLY if parent is None else READ_FILE, dir_fd=parent)
            try:
                return entry.segment.copy(source)
            finally:
                os.close(source)
        except OSError as error:
            if not needed:
                return NONE
            self._ask(place, error)
            return LOST

    def _ask(self, place: str, error: OSError) -> None:
        """Returns if the change may go ahead though it cannot be undone. No place: the log failed."""
        if self._scope != EVERYTHING:
            return
        if self._agent >= 0:
            os.write(self._agent, b"%d %s" % (error.errno or errno.EIO, os.fsencode(place)))
            if os.read(self._agent, 1) == YES:
                return
        raise error


def _status(parent: int | None, name: str) -> os.stat_result | None:
    try:
        return None if name in (".", "..") else os.lstat(name.rstrip("/"), dir_fd=parent)
    except OSError:
        return None


def _record(kind: str, tag: int, place: str, status: os.stat_result, content: str) -> bytes:
    return encode(kind, tag, place, stamp_of(status), content, str(status.st_ctime_ns))
