"""Where a history lies in our home.

journal/WORKSPACE/aliases     the stamps of files that were put back, each with its original's
journal/WORKSPACE/workspace.path
journal/WORKSPACE/NAME/N/     a segment: one turn, undo or redo, with its `notes`, `log` and kept files
"""

import fcntl
import os
from _blake2 import blake2b  # hashlib would load OpenSSL
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from policies.paths import entries
from policies.permissions import Permissions
from sandbox.common import files
from sandbox.journal import records as r
from sandbox.journal.recorder import Recorder
from sandbox.journal.records import EVERYTHING
from sandbox.journal.results import UndoError
from sandbox.journal.segment import CHUNK, PIN_FOLDER, READ_FOLDER, Segment

if TYPE_CHECKING:
    from sandbox.journal.replay import Replay
    from sandbox.journal.undo_plan import Plan

FOLDER, NOTES, ALIASES, WORKSPACE = "journal", "notes", "aliases", "workspace.path"
BROKERS_LOCK = "broker.lock"  # in our home, where no command can take it; whoever holds it stops all changes
UNLIMITED = 1 << 62
TURN, UNDO, REDO = "turn", "undo", "redo"
# The kinds of note, each with its fields.
HEAD = "head"  # version, role, the number of the turn that it is or belongs to, title
TIME = "time"  # when it began or, of an undo, ended
PROTECTED = "protected"  # a path
SCAN, SCANNED = "scan", "scanned"  # a snapshot that is yet to be compared with a later one; and that it was
UNRECORDED = "unrecorded"  # why its changes are not known
OVERRULED = {UNDO: "undone-over", REDO: "redone-over"}  # a conflict that the user let one of them overwrite
SIZE = "size"  # bytes; it has ended
UNTITLED = "(commands that were left running)"
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class Part(NamedTuple):
    """A segment, by its notes."""

    path: str
    number: int
    role: str
    turn: int
    title: str
    notes: list[list[str]]

    def noted(self, kind: str) -> list[str]:
        return [note[1] for note in self.notes if note[0] == kind]

    @property
    def time(self) -> float:
        return float(times[-1]) if (times := self.noted(TIME)) else os.lstat(self.path).st_mtime

    @property
    def ended(self) -> bool:
        return bool(self.noted(SIZE))


class Store:
    def __init__(self, home: str, workspace: str, name: str) -> None:
        self.root = os.path.join(home, FOLDER)
        self.shared = os.path.join(self.root, blake2b(os.fsencode(workspace), digest_size=10).hexdigest())
        self.folder, self.workspace = os.path.join(self.shared, name), workspace

    def segment(self, number: int) -> str:
        return f"{self.folder}/{number}"

    def open(self, number: int) -> Segment:
        folder = os.open(self.folder, READ_FOLDER)
        try:
            return Segment(folder, str(number))
        finally:
            os.close(folder)

    def make(self) -> None:
        if not os.path.isdir(self.folder):
            for path in os.path.dirname(self.root), self.root, self.shared, self.folder:
                os.makedirs(path, 0o700, exist_ok=True)
            with open(f"{self.shared}/{WORKSPACE}", "wb") as file:
                file.write(os.fsencode(self.workspace))

    def others(self) -> Iterator[tuple[str, str]]:
        """The workspace and name of each history of another workspace."""
        for shared in entries(self.root):
            if shared.path != self.shared and (workspace := files.read(f"{shared.path}/{WORKSPACE}")):
                names = (
                    entry.name for entry in entries(shared.path) if entry.is_dir() and "." not in entry.name
                )
                yield from ((os.fsdecode(workspace), name) for name in names)

    def numbers(self) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(self.folder) if name.isdecimal())
        except FileNotFoundError:
            return []

    def parts(self) -> list[Part]:
        return [read_part(self.segment(number)) for number in self.numbers()]

    def add(self, role: str, title: str, turn: int = 0, more: Iterable[tuple[str, str]] = ()) -> int:
        """Makes the next segment, and returns its number."""
        self.make()
        number = max(self.numbers(), default=0)
        while True:
            try:
                os.mkdir(self.segment(number := number + 1), 0o700)
                break
            except FileExistsError:
                continue  # Another process took that number.
        self.note(number, (HEAD, str(r.VERSION), role, str(turn or number), title), *more)
        return number

    def note(self, number: int, *notes: tuple[str, ...]) -> None:
        """Each is a kind, and up to four fields of any text."""
        fields = (
            [field.replace("\0", " ").encode(errors="replace").decode() or r.NONE for field in note]
            for note in notes
        )
        _append(
            f"{self.segment(number)}/{NOTES}", b"".join(r.encode(kind, 0, *rest) for kind, *rest in fields)
        )

    def replay(self, *numbers: int) -> "Replay":
        from sandbox.journal.replay import Replay

        replay, logged = Replay(), [n for n in numbers if os.path.exists(f"{self.segment(n)}/{r.LOG}")]
        for number in logged:
            replay.read(self.segment(number), latest=number == logged[-1])
        return replay

    def log(self, number: int) -> bytes:
        try:
            with open(f"{self.segment(number)}/{r.LOG}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def withdraw_unfinished(self, number: int) -> None:
        """Call before changing the files, after which nothing could tell what its last records came to."""
        from sandbox.journal.replay import withdrawals

        if withdrawn := withdrawals(r.decode(self.log(number))):
            _append(f"{self.segment(number)}/{r.LOG}", withdrawn)

    def seal(self, number: int, hold: Callable[[], AbstractContextManager[object]]) -> int:
        """Ends a segment: keeps the git objects that its undo needs, and drops large files that it won't."""
        log = self.log(number)
        if b".git/" in log and b"refs" in log:
            from sandbox.journal.git.reachable import keep_unreferenced

            with closing(self.open(number)) as segment:
                keep_unreferenced(self.replay(number).result(), segment, hold)
        size = self.drop_superseded(number)[0]
        self.note(number, (SIZE, str(size)))
        return size

    def drop_superseded(self, number: int) -> tuple[int, int]:
        """Removes the large files that undo will not need. Returns the bytes that stay, and those that go."""
        sizes, dropped, path = {}, 0, self.segment(number)
        for entry in entries(path):
            with suppress(FileNotFoundError):  # A broker may discard one meanwhile.
                sizes[entry.path] = entry.stat(follow_symlinks=False).st_blocks * 512
        large = {name for name, size in sizes.items() if size > CHUNK and name != f"{path}/{r.LOG}"}
        for name in large & self.replay(number).superseded() if large else ():
            size = sizes.pop(name)
            with suppress(FileNotFoundError):  # Another broker has asked for room too.
                os.unlink(name)
                dropped += size
        return sum(sizes.values()), dropped

    def aliases(self) -> dict[str, str]:
        return {new: old for _, _, new, old, _, _ in _read(f"{self.shared}/{ALIASES}")}

    def add_aliases(self, aliases: Mapping[str, str]) -> None:
        if records := [r.encode("=", 0, new, old) for new, old in aliases.items() if new != old]:
            try:
                _append(f"{self.shared}/{ALIASES}", b"".join(records))
            except OSError:
                pass  # undo will ask about these files

    @contextmanager
    def recorder(self, number: int) -> Iterator[Recorder]:
        """For changes that the agent makes itself, where no broker sees them."""
        fds = [os.open(self.folder, READ_FOLDER), os.open("/", PIN_FOLDER)]
        try:
            with closing(Recorder((EVERYTHING, UNLIMITED, [""], 0, number), fds)) as recorder:
                yield recorder
        finally:
            for fd in fds:
                os.close(fd)

    def apply(self, plan: "Plan", permissions: Permissions, number: int, tag: int) -> dict[str, str]:
        """Carries out a plan, and records that in a segment. Returns what failed, with the reasons."""
        from sandbox.journal.restore import Restorer

        with self.recorder(number) as recorder:
            failed = Restorer(permissions, recorder, tag).apply(plan.steps, plan.companions)
        stamps = ((r.stamp_at(path), old) for path, old in plan.alike.items() if path not in failed)
        self.add_aliases({new: old for new, old in stamps if new})
        return failed


def read_part(path: str) -> Part:
    notes = [[kind, *fields] for kind, _, *fields in _read(f"{path}/{NOTES}")]
    number = int(os.path.basename(path))
    _, version, role, turn, title = next(
        (n for n in notes if n[0] == HEAD), ("", r.VERSION, TURN, number, UNTITLED)
    )
    if int(version) > r.VERSION:
        raise UndoError(f"{path} was written by a newer version of agent. Upgrade agent.")
    return Part(path, number, str(role), int(turn), str(title), notes)


def lock(path: str) -> int | None:
    """A segment is locked while a sandbox or an undo uses it. None if someone else holds it."""
    fd = os.open(path, READ_FOLDER)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    except OSError:
        pass  # a file system with no locks
    return fd


def _read(path: str) -> list[list[str]]:
    try:
        with open(path, "rb") as file:
            return r.decode(file.read())
    except FileNotFoundError:
        return []


def _append(path: str, data: bytes) -> None:
    with open(os.open(path, _APPEND, 0o600), "wb") as file:
        file.write(data)
