"""Runs in the broker. Logs each change before it happens, and keeps what the change would destroy.

A file that is going away is kept by a hard link, and one that is about to be written by a copy. The broker
may be killed at any instant, so nothing that undo needs waits in memory: without its last stamps, undo asks.
"""

from __future__ import annotations

import errno
import os
import stat
import time

from sandbox.journal import records as r
from sandbox.journal import segment as segments
from sandbox.journal.backups import Backups, is_git_state, packed_refs_of
from sandbox.journal.quota import Quota
from sandbox.journal.rebuilt import Rebuilt
from sandbox.journal.records import (
    EVERYTHING,
    FROM_SAVEPOINTS,
    LOST,
    NONE,
    RecorderSettings,
    encode,
    stamp_of,
)
from sandbox.journal.segment import Segment
from sandbox.journal.writers import OtherWriters, still_writing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SMALL = 64 << 10  # a file of this size is copied even if it only moves, so that it can come back unaltered
MAX_DIGESTS = 100  # files of one command: enough for edits, and no burden on an install
YES, MAKE_ROOM = b"y", b"room"
IDLE_MS, STILL_OPEN_MS = 20, 500
BUSY_SECONDS = 0.5


class _Entry:
    """One command's changes since its last savepoint."""

    def __init__(self, tag: int, backups: Backups, savepoint: int) -> None:
        self.tag, self.backups, self.segment, self.savepoint = tag, backups, backups.segment, savepoint
        self.begun, self.digests_left = False, MAX_DIGESTS
        self.unstamped: dict[str, int] = {}  # each with its inode, or 0 where that is not known
        self.waiting: list[str] = []  # those of them that `keep_up` saw last time
        self.noted: set[str] = set()  # paths that need only one record


class Recorder:
    """`tag` names a command, `place` is a resolved path, `parent` pins its folder and `fd` the file."""

    def __init__(self, settings: RecorderSettings, fds: list[int]) -> None:
        """`fds` are the store, each root, a file that holds the turn's number, and a socket to the agent.

        Without the last two, as in an undo, `settings` gives the turn, and what cannot be kept is refused.
        """
        self._scope, self._limit, roots, began, self._turn = settings
        self._roots = dict(zip(roots, fds[1:], strict=False))
        self._store, self._clock, self._agent = (*fds[:1], *fds[1 + len(roots) :], -1, -1, -1)[:3]
        self._rebuilt = Rebuilt(roots, began)
        self._backups: Backups | None = None
        self._entries: dict[int, _Entry] = {}
        self._savepoints = 0
        # Where folders such as `.git` were moved to. Only a copy may go back to a protected name from there.
        self._set_aside: tuple[str, ...] = ()
        self.idle: int | None = None  # milliseconds without a call, after which the broker calls `catch_up`
        self._due = 0.0  # of `keep_up`
        self._owners: dict[str, _Entry] = {}  # paths whose present content that entry need not keep
        self._others = OtherWriters()
        self._last: tuple[_Entry, int, str, str, int | None] | None = None  # what `failed` takes back

    def join(self, tag: int) -> None:
        """What follows continues a command's changes, which its broker is in the middle of recording."""
        if entry := self._enter(tag):
            entry.begun = True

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
            self._rebuilt.known[place] = ""

    def created(self, tag: int, fd: int, place: str) -> None:
        """The command may hold the new file for long, while someone else saves another under its name."""
        if (entry := self._entries.get(tag)) and place in entry.unstamped:
            entry.unstamped[place] = os.fstat(fd).st_ino

    def writing(self, tag: int, fd: int, place: str) -> None:
        entry = self._enter(tag)
        if self._is_nameless(fd, place) or not entry or self._owners.get(place) is entry:
            return
        if not self._only_named(entry, place):
            status = os.fstat(fd)
            if self._agent >= 0:  # In the agent's own recorder, the agent is who has the file open.
                self._others.opening(tag, place, status)
            content = self._keep(place, entry.backups.changing, fd, place, status)
            self._log(entry, place, _record(r.WRITE, tag, place, status, content))
            entry.unstamped[place] = status.st_ino
            self._owners[place] = entry

    def removing(self, tag: int, parent: int, name: str, place: str) -> None:
        if not (entry := self._enter(tag)) or self._only_named(entry, place):
            return
        if status := _status(parent, name):
            content = self._going(entry, parent, name, place, status)
            self._log(entry, place, _record(r.REMOVE, tag, place, status, content), content)
            self._owners.pop(place, None)
            entry.unstamped.pop(place, None)

    def replacing(self, tag: int, parent: int, name: str, place: str) -> None:
        if not (entry := self._enter(tag)) or self._only_named(entry, place):
            return
        if status := _status(parent, name):
            content = self._going(entry, parent, name, place, status)
            self._log(entry, place, _record(r.WRITE, tag, place, status, content), content)
        else:
            self._log(entry, place, encode(r.CREATE, tag, place, r.NEW_FILE))
        self._owners[place] = entry

    def replaced(self, tag: int, place: str) -> None:
        """The copy is in place, and no command has it open."""
        if (entry := self._entries.get(tag)) and place in entry.unstamped:
            self._stamp(entry, [place])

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
        if self._rebuilt.folder_of(place) and self._only_named(entry, new_place):
            self._only_named(entry, place)
            return
        status, target = _status(parent, name), _status(new_parent, new_name)
        if not status or (os.path.samestat(status, target) if target else exchange):
            return  # it will fail, or do nothing
        if stat.S_ISDIR(status.st_mode) or (target and stat.S_ISDIR(target.st_mode)):
            self._before_folder_moves(
                {place: new_place, new_place: place} if exchange else {place: new_place}
            )
        own, moved, content = self._owners.get(place) is entry, NONE, NONE
        # Git renames each file into place when it is complete, so this is how the command leaves it.
        final = own and self._scope == EVERYTHING and is_git_state(new_place) and "/logs/" not in new_place
        if final:
            moved = entry.backups.git_state(place, status)
        elif stat.S_ISLNK(status.st_mode):
            moved = "=" + os.readlink(name.rstrip("/"), dir_fd=parent)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= SMALL and not own:
            try:
                moved = entry.backups.copy(parent, name, status)
            except OSError:
                pass  # it can still be moved back
        log = encode(r.EXCHANGE if exchange else r.MOVE, tag, place, stamp_of(status), moved, new_place)
        if target and exchange:
            log = encode(r.MODE, tag, new_place, stamp_of(target), other=place) + log
        elif target:
            content = self._going(entry, new_parent, new_name, new_place, target)
            log = _record(r.REMOVE, tag, new_place, target, content) + log
        self._log(entry, new_place, log, content, 2 if target else 1)
        entry.unstamped[new_place] = status.st_ino
        if final:
            del entry.unstamped[new_place]
        if stat.S_ISDIR(status.st_mode) and name.startswith("."):
            self._set_aside = (*self._set_aside[-15:], f"{new_place}/")
        self._owners.pop(place, None)
        self._owners.pop(new_place, None)
        if own and not final:
            self._owners[new_place] = entry
        if stat.S_ISDIR(status.st_mode) or self._rebuilt.folder_of(new_place):
            self._rebuilt.known[new_place] = ""  # what is moved among rebuilt files is not thereby rebuilt

    def changing_mode(self, tag: int, fd: int, place: str) -> None:
        """Or, where the broker sees those, its owner or times."""
        entry = self._enter(tag)
        if self._is_nameless(fd, place) or not entry or self._owners.get(place) is entry:
            return
        if not self._only_named(entry, place):
            self._log(entry, place, encode(r.MODE, tag, place, stamp_of(os.fstat(fd))))

    def failed(self, tag: int) -> None:
        if not self._last or self._last[0].tag != tag:
            return
        (entry, count, place, content, unstamped), self._last = self._last, None
        entry.unstamped.pop(place, None)
        if unstamped is not None:
            entry.unstamped[place] = unstamped
        self._owners.pop(place, None)
        try:
            entry.segment.append(encode(r.FAILED, tag, NONE, str(count)))
        except OSError:
            return
        entry.segment.discard(content)

    def savepoint(self, tag: int) -> int:
        """0 if none can be made."""
        try:
            entry = self._enter(tag)
            if entry and self._scope == EVERYTHING:
                return self._next_entry(entry, list(entry.unstamped)).savepoint
            if entry and not entry.begun:
                return entry.savepoint
            self.settle(tag)
            if self._scope == FROM_SAVEPOINTS:
                self._start_afresh(tag)
            return entry.savepoint if (entry := self._enter(tag)) else 0
        except OSError:
            return 0

    def before_roll_back(self, tag: int) -> None:
        """Settles what the command has changed since its savepoint. The command goes on afterwards."""
        if (entry := self._entries.get(tag)) and self._scope == EVERYTHING:
            older = [place for place in entry.unstamped if self._owners.get(place) is not entry]
            self._next_entry(entry, older)
        else:
            self.settle(tag)

    def ended(self, tag: int) -> None:
        """Settles a command, but not the open files of what it left running, as in `server > log &`."""
        if (entry := self._entries.get(tag)) and self._scope == EVERYTHING:
            entry = self._next_entry(entry, list(entry.unstamped))
            if entry.unstamped:
                return
        self.settle(tag)

    def settle(self, tag: int) -> None:
        """Notes how the command left each path, so that later changes can be told from its own."""
        self._last = None
        if entry := self._entries.get(tag):
            self._stamp(entry)
            if self._scope == EVERYTHING:
                del self._entries[tag]

    def catch_up(self) -> None:
        """Stamps what each command has closed, so that a long one absorbs no edit of the user's."""
        for entry in self._entries.values():
            self._stamp_closed(entry, list(entry.unstamped))
        self.idle = STILL_OPEN_MS if any(entry.unstamped for entry in self._entries.values()) else None

    def keep_up(self) -> None:
        """The same while commands never pause. It spares the newest files, whose times may yet be set."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + BUSY_SECONDS
            for entry in self._entries.values():
                self._stamp_closed(entry, [path for path in entry.waiting if path in entry.unstamped])
                entry.waiting = list(entry.unstamped)

    def close(self) -> None:
        for tag in list(self._entries):
            self.settle(tag)
        for backups in {self._backups, *(entry.backups for entry in self._entries.values())}:
            if backups:
                backups.segment.close()
        self._backups, self._entries = None, {}

    def _next_entry(self, entry: _Entry, places: list[str]) -> _Entry:
        """Settles an entry, but passes on those `places` that are still open, as in `git diff > file`."""
        still_open = still_writing(entry.tag, [place for place in places if not is_git_state(place)])
        unstamped = {place: entry.unstamped.pop(place) for place in still_open}
        self.settle(entry.tag)
        following = self._add_entry(entry.tag, entry.backups)
        following.unstamped = unstamped
        return following

    def _before_folder_moves(self, moves: dict[str, str]) -> None:
        """Stamps what can be, while the paths still lead there. What is still being written moves along."""
        self.catch_up()
        for entry in self._entries.values():
            moved = {}
            for old, new in moves.items():
                for path in [path for path in entry.unstamped if path.startswith(f"{old}/")]:
                    self._owners.pop(path, None)
                    moved[new + path[len(old) :]] = entry.unstamped.pop(path)
            entry.unstamped |= moved

    def _enter(self, tag: int) -> _Entry | None:
        self._last = None
        if self._scope != EVERYTHING:
            return self._entries.get(tag)
        if self._clock >= 0 and (turn := int.from_bytes(os.pread(self._clock, 8, 0))) != self._turn:
            self.close()
            self._rebuilt.known.clear()
            self._others = OtherWriters()
            self._turn = turn
        if entry := self._entries.get(tag):
            return entry
        try:
            self._backups = self._backups or self._open(str(self._turn))
        except OSError as error:
            self._may_lose("", error)
            raise
        return self._add_entry(tag, self._backups)

    def _add_entry(self, tag: int, backups: Backups) -> _Entry:
        savepoint = self._turn << r.OFFSET_BITS | os.fstat(backups.segment.log).st_size
        self._entries[tag] = entry = _Entry(tag, backups, savepoint)
        return entry

    def _open(self, name: str) -> Backups:
        return Backups(
            Segment(self._store, name), self._roots, Quota(self._limit, self._clock, self._make_room)
        )

    def _start_afresh(self, tag: int) -> None:
        """Drops this command's last segment, and those that the agent has removed as their commands ended."""
        for other, entry in list(self._entries.items()):
            if other == tag or not os.fstat(entry.segment.log).st_nlink:
                self.settle(other)
                segments.remove(self._store, entry.segment.name)
                self._entries.pop(other).segment.close()
        self._savepoints += 1
        self._rebuilt.known.clear()
        self._entries[tag] = _Entry(
            tag, self._open(f"{tag}.{self._savepoints}"), self._savepoints << r.OFFSET_BITS
        )

    def _log(self, entry: _Entry, place: str, log: bytes, content: str = NONE, count: int = 1) -> None:
        try:
            if ".git/" in place and self._scope == EVERYTHING:
                log = b"".join(self._packed_refs(entry, path) for path in packed_refs_of(place)) + log
            if not entry.begun:
                log = encode(r.BEGIN, entry.tag, NONE, str(entry.segment.now())) + log
            entry.segment.append(log)
        except OSError as error:
            entry.segment.discard(content)
            if self._scope == EVERYTHING:
                self._may_lose("", error)
                raise
            segments.remove(self._store, entry.segment.name)  # so that no roll-back passes for whole
            return
        entry.begun, self.idle = True, IDLE_MS
        self._last = entry, count, place, content, entry.unstamped.get(place)
        entry.unstamped[place] = 0

    def _packed_refs(self, entry: _Entry, place: str) -> bytes:
        """Where a ref has no file of its own, its value is the one in there."""
        if place in entry.noted or not (status := _status(None, place)):
            return b""
        entry.noted.add(place)
        return encode(r.AFTER, entry.tag, place, stamp_of(status), entry.backups.git_state(place, status))

    def _stamp_closed(self, entry: _Entry, places: list[str]) -> None:
        self._last = None
        still_open = still_writing(entry.tag, places)
        self._stamp(entry, [place for place in places if place not in still_open])

    def _stamp(self, entry: _Entry, places: list[str] | None = None) -> None:
        log = []
        for place in list(entry.unstamped) if places is None else places:
            inode = entry.unstamped.pop(place, 0)
            if own := place in self._owners and self._owners[place].tag == entry.tag:
                del self._owners[place]
            try:
                status, content = os.lstat(place), NONE
            except OSError:
                continue  # It is gone, so there is nothing to stamp.
            replaced = inode and inode != status.st_ino
            if replaced or (not is_git_state(place) and self._others.may_have_changed(status)):
                # It is not as the command alone left it. No file matches a stamp that holds only the mode.
                if (own or not replaced) and not is_git_state(place):
                    log.append(encode(r.AFTER, entry.tag, place, f"{status.st_mode:o}"))
                continue
            if ".git/" in place and self._scope == EVERYTHING and is_git_state(place):
                content = entry.backups.git_state(place, status)
            stamp, digest = stamp_of(status), NONE
            if entry.digests_left and stat.S_ISREG(status.st_mode) and "/.git/" not in place:
                entry.digests_left -= 1
                digest = _digest(place, stamp)
            log.append(encode(r.AFTER, entry.tag, place, stamp, content, digest))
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
        temporary = place.endswith(f"/#{status.st_ino} (deleted)")  # made by O_TMPFILE
        if self._scope and status.st_nlink and not temporary:
            raise OSError(errno.EACCES, "")
        return True

    def _only_named(self, entry: _Entry, place: str) -> bool:
        if not (folder := self._rebuilt.folder_of(place)):
            return False
        # Two levels tell a virtualenv's programs, or one package, from the rest.
        name = "/".join(place.split("/", (depth := folder.count("/")) + 3)[: depth + 3])
        if name not in entry.noted:
            self._log(entry, folder, encode(r.NAMED, entry.tag, name, other=folder))
            entry.noted.add(name)
            self._last = None
        return True

    def _going(self, entry: _Entry, parent: int, name: str, place: str, status: os.stat_result) -> str:
        if self._owners.get(place) is entry:
            return NONE
        if stat.S_ISREG(status.st_mode) and status.st_size <= SMALL and place.startswith(self._set_aside):
            return self._keep(place, entry.backups.copy, parent, name, status)
        return self._keep(place, entry.backups.going, parent, name, place, status)

    def _keep(self, place: str, keep: Callable[..., str], *arguments: object) -> str:
        try:
            return keep(*arguments)
        except OSError as error:
            if self._may_lose(place, error):
                return LOST
            raise

    def _make_room(self) -> None:
        """Waits while the agent drops the copies that undo will not need."""
        os.write(self._agent, MAKE_ROOM)
        os.read(self._agent, 1)

    def _may_lose(self, place: str, error: OSError) -> bool:
        """Tells the agent, and waits. With no place, the log has failed, and the change is refused anyway."""
        if self._scope != EVERYTHING or self._agent < 0:
            return bool(self._scope != EVERYTHING)
        os.write(self._agent, b"%d %s" % (error.errno or errno.EIO, os.fsencode(place)))
        return os.read(self._agent, 1) == YES


def _status(parent: int | None, name: str) -> os.stat_result | None:
    try:
        return None if name in (".", "..") else os.lstat(name.rstrip("/"), dir_fd=parent)
    except OSError:
        return None


def _record(kind: str, tag: int, place: str, status: os.stat_result, content: str) -> bytes:
    return encode(kind, tag, place, stamp_of(status), content, str(status.st_ctime_ns))


def _digest(place: str, stamp: str) -> str:
    try:
        with open(os.open(place, segments.READ_FILE), "rb", buffering=0) as file:
            return r.digest_of(file.fileno(), stamp)
    except OSError:
        return NONE  # Then only its stamp tells whether it has changed.
