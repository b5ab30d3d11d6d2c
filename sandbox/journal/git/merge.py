"""Turns the changes to git's own files into the files that undo them, given what the user has done since."""

import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext

from policies.paths import beneath
from policies.remotes import is_ref
from sandbox.git import gitconfig
from sandbox.git.gitindex import id_size
from sandbox.journal.changes import Change, Changes, State, Versions, alike, is_folder
from sandbox.journal.descriptors import Folders
from sandbox.journal.git import reachable as stores
from sandbox.journal.git import states
from sandbox.journal.git.kept_commits import KeptCommits
from sandbox.journal.git.reachable import Objects, ids_in
from sandbox.journal.git.states import (
    PACKED,
    STASH,
    Edits,
    LogEdit,
    Staged,
    Unreadable,
    common_of,
    locate,
    meaning,
    without,
)
from sandbox.journal.git.uncommitted import Uncommitted
from sandbox.journal.records import LOST, stamp_of
from sandbox.journal.undo_plan import CHANGED, OBJECT, UNKNOWN

PRUNED = "git has since pruned what it needs"
SHALLOW = "the commits that were fetched stay, and lack their parents"
CHECKED_OUT = "you have checked this branch out since"
ELSEWHERE = "you have checked out other commits since"
YOUR_COMMIT = "it holds, or held, a commit that you made during the turn"
YOUR_WORK = "it holds uncommitted work of yours that would be nowhere else"
MOVED_ON = "the branch that it would go back to has moved since"
# Git rewrites these as it goes. They are put back if nobody else has, and never asked about.
_NOTES = re.compile(r".*/(\w+_(HEAD|EDITMSG)|AUTO_MERGE|gc\.\w+|info/(refs|packs))")
# These describe the objects as they are now. An old one may name a pack that git has since removed.
_CATALOGUES = ("objects/info/commit-graph", "objects/pack/multi-pack-index")
_PACKED_REF = re.compile(rb"(?m)^\w+ (\S+)\n(\^.*\n)?")
_IN_PROGRESS = re.compile(r".*/(MERGE|CHERRY_PICK|REVERT|REBASE)_HEAD")


class Repositories:
    def __init__(
        self, changes: Changes, folders: Folders, aliases: Mapping[str, str], keep: Collection[str]
    ) -> None:
        self._folders, self._aliases, self._keep = folders, aliases, keep
        self.changes: list[Change] = []
        self.conflicts: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.held: set[str] = set()  # files that stay as the commits that the user keeps have them
        self.whole: set[str] = set()  # git folders that are undone file by file, all or nothing
        self.meant = False  # whether any ref or staged file was changed
        self._files: list[Change] = []  # outside the git folders
        self._before: dict[str, bytes | None] = {}  # by path, each ref that the turn changed
        self._planned: dict[str, bytes | None] = {}  # by path, each ref that the undo changes
        inside: dict[str, list[Change]] = {}
        for change in changes.changes:
            if place := locate(change.at or change.path):
                inside.setdefault(place[0], []).append(change)
            else:
                self._files.append(change)
        self._written = changes.written
        self._spare = changes.objects
        self._returning = changes.objects | {
            change.path: change.before.content
            for change in changes.changes
            if change.before and change.before.content[0] == "/" and OBJECT.fullmatch(change.path)
        }
        self._places = {change.at for change in changes.changes}
        self._made = {change.at for change in changes.changes if not change.before}
        self._trees = {
            git: tree for git in inside if git in self._made and (tree := self._tree_of(git)) in self._made
        }
        versions = states.by_folder(changes.git)
        for git, found in sorted(inside.items()):
            count = len(self.changes)
            try:
                if self._whole_of(git) or not self._stands(git, found):
                    raise Unreadable
                self._merge(git, found, versions.get(git, []))
            except Unreadable:
                del self.changes[count:]
                self._take_whole(git, found)
        self.changes[:0] = self._files

    def unit_of(self, path: str) -> str:
        """A clone or worktree that the turn made is one with its git folder."""
        git = self._whole_of(path)
        inner = self._trees.get(git, git) if git else path
        return min((tree for tree in self._trees.values() if beneath(inner, tree)), default=inner)

    def _whole_of(self, path: str) -> str | None:
        return min((git for git in self.whole if beneath(path, git)), default=None)

    def _tree_of(self, git: str) -> str:
        if git.endswith("/.git"):
            return os.path.dirname(git)
        try:
            return os.path.dirname(os.fsdecode(self._folders.read(f"{git}/gitdir")).strip())
        except OSError:
            return ""

    def _stands(self, git: str, changes: list[Change]) -> bool:
        """Whether it was a repository before, and still is, at the same place."""
        frame = {git, f"{git}/HEAD", *(f"{common_of(git)}/{name}" for name in ("objects", "refs"))}
        for path, before, at, _, moved, *_ in changes:
            carried = before and at not in (None, path) and not moved  # along with a folder above it
            if carried or (moved and not beneath(path, git)) or "/reftable/" in path:
                return False
            if path in frame and not (before and at == path):
                return False
        try:
            return all(map(self._folders.status, frame))
        except PermissionError:
            return False

    def _take_whole(self, git: str, changes: list[Change]) -> None:
        self.whole.add(git)
        self.meant = True
        for change in changes:
            # Git rewrites the index, and renews the times of objects, with nothing changed.
            if (
                change.at
                and not change.before
                and (change.at == f"{git}/index" or OBJECT.fullmatch(change.at))
            ):
                change = change._replace(after=self._stamp(change.at), disturbed=False)
            self.changes.append(change)
        # What the user has done in a repository that the turn made goes with it, if they agree.
        for top in {git, self._trees.get(git, git)} & self._made:
            for path, _ in (
                self._folders.walk(top, lambda inner: inner.endswith("/.git"))
                if is_folder(self._stamp(top))
                else ()
            ):
                if path not in self._made and path not in self._places and (locate(path) or (git,))[0] == git:
                    self._made.add(path)
                    self.changes.append(Change(path, None, path, LOST))

    def _merge(self, git: str, changes: list[Change], versions: list[Versions]) -> None:
        self._git, self._size = git, id_size(common := common_of(git))
        edits = Edits(map(self._completed, versions), self._size)
        if any(version[1] == LOST for each in versions for version in each.values()):
            self.conflicts[git] = UNKNOWN
        self._refs: dict[str, bytes | None] = {}  # as they are to be
        returning = {
            path: kept for path, kept in self._returning.items() if beneath(path, f"{common}/objects")
        }
        with stores.opened(common, returning) as objects:
            if git in self._keep and git in self.conflicts:
                if kept := self._kept_commits(edits, objects, pinned=True):
                    self._keep_committed(kept)
                return
            # If the user keeps their commit on this branch, HEAD and the committed files stay with it.
            branch = os.fsdecode(self._read("HEAD") or b"").removeprefix("ref: ").strip()
            pinned = f"{git}/HEAD" in self._keep or f"{common}/{branch}" in self._keep
            staying = self._merge_refs(edits, objects, pinned)
            self._ask_about_uncommitted(edits, objects)
            staying |= {STASH} if f"{git}/{STASH}" in self._keep else set()
            for name, steps in edits.logs.items():
                if name.removeprefix("logs/") not in staying:
                    self._merge_log(name, steps, objects)
            self._write_refs()
            kept = self._kept_commits(edits, objects, pinned)
            try:
                if kept or not pinned:
                    self._merge_index(edits, objects, kept)
                merged = {PACKED, "index"}
            except Unreadable:
                merged = {PACKED, "index"} if pinned else {PACKED}
            if kept:
                self._keep_committed(kept)
            changes = [
                c for c in changes if c.path != f"{git}/shallow" or not self._stays_shallow(c, objects)
            ]
        for change in changes:
            name = (locate(change.path) or (git, ""))[1]
            done = name in merged or states.is_ref(name) or name.startswith(("logs/", *_CATALOGUES))
            if not done or name.endswith(".lock") or change.is_folder:
                self._take_file(change, name)
        self._take_pruned()

    def _kept_commits(self, edits: Edits, objects: Objects, pinned: bool) -> KeptCommits | None:
        self._before |= {f"{self._git}/{name}": edit.before for name, edit in edits.refs.items()}
        self._planned |= {f"{self._git}/{name}": value for name, value in self._refs.items()}
        old, new = self._head(self._before), self._head(self._planned)
        if lines := [line for edit in edits.logs.get("logs/HEAD", ()) for line in edit.added]:
            old = next(iter(ids_in(lines[0].partition(b" ")[0], self._size)), None)  # on whichever branch
            if "HEAD" in self._refs and (left := self._left_behind(edits, lines)) not in (None, new):
                # The files must follow the branch, or they would take back its newer commits.
                self.conflicts.setdefault(f"{self._git}/HEAD", MOVED_ON)
                old, pinned = left, True
            moved = old not in ids_in(lines[-1].partition(b" ")[2], self._size)
            if moved and old != new and not pinned and self._has_gone_on(edits):
                self.conflicts.setdefault(f"{self._git}/HEAD", ELSEWHERE)
        elif not old:
            old = new
        if not (pinned and new and (top := self._tree_of(self._git) or self._submodule_tree())):
            return None
        return KeptCommits(objects.store, self._folders, top, old, new)

    def _left_behind(self, edits: Edits, lines: list[bytes]) -> bytes | None:
        """The commit of the branch that the turn switched from, unless the turn also moved that branch."""
        if os.fsdecode(self._refs["HEAD"] or b"").removeprefix("ref: ").strip() in edits.refs:
            return None
        switches = (line.partition(b" ")[0] for line in lines if b"\tcheckout: " in line)
        return next(iter(ids_in(next(switches, b""), self._size)), None)

    def _ask_about_uncommitted(self, edits: Edits, objects: Objects) -> None:
        """Before a branch or a stash entry goes that holds the only copy of the user's work."""
        if top := self._tree_of(self._git) or self._submodule_tree():
            kept = (c for c in self._files if (c.at or c.path) in self._keep and not c.by_user)
            work = Uncommitted(objects.store, self._size, self._folders, top, self._written, kept)
            holders = work.holders(edits, self._refs, self._head({}))
            self.conflicts |= {f"{self._git}/{name}": YOUR_WORK for name in holders}

    def _head(self, values: Mapping[str, bytes | None]) -> bytes | None:
        """The commit that is checked out, if the refs at these paths had these values."""

        def value(git: str, name: str) -> bytes | None:
            return values[path] if (path := f"{git}/{name}") in values else self._read(name, git)

        head, common = value(self._git, "HEAD") or b"", common_of(self._git)
        if head.startswith(b"ref: "):
            name = os.fsdecode(head[5:]).strip()
            head = (value(common, name) if is_ref(name) else None) or b""
            if not head and f"{common}/{name}" not in values:
                head = states.packed(self._read(PACKED, common)).get(name, b"")
        return next(iter(ids_in(head, self._size)), None)

    def _submodule_tree(self) -> str:
        settings = gitconfig.parse(self._read("config") or b"")[0]
        trees = [s.value for s in settings if s.key == "core.worktree" and s.value]
        return os.path.normpath(os.path.join(self._git, trees[-1])) if trees else ""

    def _keep_committed(self, kept: KeptCommits) -> None:
        try:
            index = states.staged(self._read("index"), self._size)
        except Unreadable:
            index = {}
        may_copy = stores.is_self_contained(f"{common_of(self._git)}/objects")
        self._files = kept.uncommitted(self._files, index, may_copy)
        self.held |= kept.held
        self.skipped |= kept.skipped

    def _stays_shallow(self, change: Change, objects: Objects) -> bool:
        """Fetched commits stay, and the user may have built on them. So must the marks where they end."""
        old = (states.read(change.before.content if change.before else None) or b"").splitlines(True)
        now = (self._read("shallow") or b"").splitlines(True)
        cut = [line for line in now if line not in old and objects.lacks_parents(ids_in(line, self._size))]
        if cut:
            self.skipped[change.path] = SHALLOW
            if set(old + cut) != set(now):
                self._write("shallow", b"".join(old + cut))
        return bool(cut)

    def _take_pruned(self) -> None:
        spare = {path: kept for path, kept in self._spare.items() if beneath(path, f"{self._git}/objects")}
        with stores.opened(self._git, {}) if spare else nullcontext() as objects:
            for path, kept in spare.items():
                if objects and not objects.store.has(bytes.fromhex("".join(path.split("/")[-2:]))):
                    self.changes.append(Change(path, self._new_state(0o444)._replace(content=kept), None))

    def _completed(self, versions: Versions) -> Versions:
        """Where nothing recorded how a command ended, the files as they are now stand in."""

        def now(name: str) -> str | None:
            return (
                None if (data := self._read(name)) is None else "=" + data.decode("utf-8", "surrogateescape")
            )

        if not (missing := [name for name, version in versions.items() if version[1] == LOST]):
            return versions
        before = versions[PACKED][0] if versions.get(PACKED, [LOST])[0] != LOST else now(PACKED)
        ends = {name: [versions[name][0], now(name)] for name in missing}
        return versions | ends | {PACKED: [before, now(PACKED)]}

    def _take_file(self, change: Change, name: str) -> None:
        now = self._stamp(change.at or change.path)
        if OBJECT.fullmatch(change.path):
            if change.before:  # A new one stays: later commits may rest on it.
                at = change.path if now else None
                self.changes.append(change._replace(at=at, after=now, disturbed=False))
        elif _NOTES.fullmatch(change.path) and not _IN_PROGRESS.fullmatch(change.path):
            if not change.disturbed and alike(self._aliases, change.after if change.at else None, now):
                self.changes.append(change)
        elif not (name and is_folder(now) and not change.before and self._is_in_use(change.path)):
            self.changes.append(change)

    def _is_in_use(self, folder: str) -> bool:
        """Whether a folder of refs or logs that the turn made will still hold one."""
        leaving = {change.at for change in self.changes if not change.before}
        return any(
            path not in leaving and not stat.S_ISDIR(status.st_mode)
            for path, status in self._folders.walk(folder)
        )

    def _merge_refs(self, edits: Edits, objects: Objects, pinned: bool) -> set[str]:
        """Returns the refs that stay as they are."""
        staying = {"HEAD"} if pinned else set()
        for git in (
            git for git, tree in self._trees.items() if tree in self._keep and common_of(git) == self._git
        ):
            head = self._read(os.path.relpath(f"{git}/HEAD", self._git)) or b""
            staying.add(os.fsdecode(head).removeprefix("ref: ").strip())  # a kept worktree's branch
        if not (edits.refs or edits.since_user):
            return staying
        branches = (f"{self._git}/refs/heads/", f"{self._git}/HEAD")
        if any(path.startswith(branches) for path in self._keep):  # It may hold what was fetched or pushed.
            staying.update(name for name in edits.refs if name.startswith("refs/remotes/"))
        packed = states.packed(self._read(PACKED))
        for name, edit in sorted(edits.refs.items()):  # HEAD comes first
            loose = self._read(name)
            if name == STASH or (name in edits.packed_only and loose is not None and loose == edit.after):
                continue  # The stash goes by its log. And packing a ref does not change it.
            self.meant = True
            now, path = packed.get(name) if loose is None else loose, f"{self._git}/{name}"
            if now == edit.before:
                continue
            if now != edit.after or edit.disturbed or (name == "HEAD" and self._has_gone_on(edits)):
                self.conflicts[path] = CHANGED
            elif not edit.before and self._is_checked_out(name, edits):
                self.conflicts[path] = CHECKED_OUT
            if not objects.is_whole(ids_in(edit.before, self._size)):
                self.skipped[path] = PRUNED
                self.conflicts.pop(path, None)
            if name in staying or path in self._keep or path in self.skipped:
                staying.add(name)
            else:
                self._refs[name] = edit.before
        for name, edit in edits.since_user.items():
            now = self._read(name) or packed.get(name)
            if self._ask_about_users_commit(name, edit.before, now, edits, objects) and now == edit.after:
                self._refs[name] = edit.before
                staying.add(name)
        return staying

    def _ask_about_users_commit(
        self, name: str, value: bytes | None, now: bytes | None, edits: Edits, objects: Objects
    ) -> bool:
        """The user gave that ref `value` in mid-turn. True if it must go back there, for them to keep it."""

        def holds(tip: bytes | None) -> bool:
            return objects.contains(ids_in(tip, self._size), ids_in(value, self._size))

        # A command may have merged or renamed the branch, and undoing that would lose the commit.
        others = () if holds(now) else [other for other in edits.refs if other.startswith("refs/heads/")]
        moved = {other: edits.refs[other] for other in (name, *others) if other in edits.refs}
        holders = [other for other, edit in moved.items() if holds(edit.after) and not holds(edit.before)]
        self.conflicts |= {f"{self._git}/{other}": YOUR_COMMIT for other in holders}
        if holders or holds(now):
            return False
        self.meant, path = True, f"{self._git}/{name}"
        if not objects.is_whole(ids_in(value, self._size)):
            self.skipped[path] = PRUNED
            return False
        self.conflicts[path] = YOUR_COMMIT
        return path in self._keep

    def _has_gone_on(self, edits: Edits) -> bool:
        """Whether the user has committed on the branch that the turn checked out."""
        ours = [line for edit in edits.logs.get("logs/HEAD", ()) for line in edit.added][-1:]
        lines = (self._read("logs/HEAD") or b"").splitlines(True)
        return bool(ours) and not without(ours, lines) and bool(without(ours, lines[-1:]))

    def _is_checked_out(self, name: str, edits: Edits) -> bool:
        """Not if the branch had no commit yet, and HEAD named it all along."""
        born = any(b"(initial)" in line for edit in edits.logs.get("logs/HEAD", ()) for line in edit.added)
        return not born and self._refs.get("HEAD", self._read("HEAD")) == b"ref: %b\n" % os.fsencode(name)

    def _write_refs(self) -> None:
        """A ref's own file overrides `packed-refs`, so that changes only when a ref must go."""
        for name, value in self._refs.items():
            self._write(name, value, by_user=f"{self._git}/{name}" in self._keep)
        gone = {os.fsencode(name) for name, value in self._refs.items() if value is None}
        if gone and (data := self._read(PACKED)):
            self._write(PACKED, _PACKED_REF.sub(lambda line: b"" if line[1] in gone else line[0], data))

    def _merge_log(self, name: str, steps: list[LogEdit], objects: Objects) -> None:
        """The stash is a reflog too, and its ref follows the last line."""
        lines = now = (self._read(name) or b"").splitlines(True)
        stash = name == f"logs/{STASH}"
        for added, removed, before in reversed(steps):
            self.meant |= stash and bool(added or removed)
            lines, back = without(lines, added), without(removed, lines)
            whole = [line for line in back if objects.is_whole(ids_in(line, self._size)[-stash:])]
            if stash and len(whole) < len(back):
                self.skipped[f"{self._git}/{STASH}"] = PRUNED
            if whole:  # What was there before keeps its order, and what has been added since follows it.
                lines = without(before, without(before, lines + whole)) + without(lines, before)
        if stash and lines != now:
            tips = [b"0" * 2 * self._size, *(line.partition(b" ")[2].partition(b" ")[0] for line in lines)]
            lines = [
                b"%b %b" % (old, line.partition(b" ")[2]) for old, line in zip(tips, lines, strict=False)
            ]
            self._refs[STASH] = tips[-1] + b"\n" if lines else None
        if lines != now:
            self._write(name, b"".join(lines) or None)

    def _merge_index(self, edits: Edits, objects: Objects, kept: KeptCommits | None) -> None:
        if not (changed := edits.index()):
            return
        self.meant, path = True, f"{self._git}/index"
        entries = states.staged(self._read("index"), self._size)
        if kept:
            changed = {
                name: edit._replace(before=kept.staged(name, entries.get(name), edit.before))
                for name, edit in changed.items()
            }
        differing = {
            name: edit for name, edit in changed.items() if meaning(entries.get(name)) != meaning(edit.before)
        }
        before = dict(entries)
        for name, edit in differing.items():
            if edit.disturbed or meaning(entries.get(name)) != meaning(edit.after):
                if kept:
                    continue
                self.conflicts[path] = CHANGED
                if path in self._keep:
                    continue
            if not all(_is_stored(entry, self._size, objects) for entry in edit.before or ()):
                self.skipped[path] = PRUNED
                continue
            # With no times and no size, git compares the content.
            entries[name] = [bytes(24) + entry[24:28] + bytes(12) + entry[40:] for entry in edit.before or ()]
        if entries != before:
            status = self._folders.status(path)
            data = _index(entries, self._size, int(status.st_mtime) if status else 0)
            self._write("index", data, by_user=path in self.conflicts and path in self._keep)

    def _read(self, name: str, git: str = "") -> bytes | None:
        status = self._folders.status(path := f"{git or self._git}/{name}")
        if not status or stat.S_ISDIR(status.st_mode):
            return None
        try:
            return self._folders.read(path)
        except OSError:
            raise Unreadable from None

    def _write(self, name: str, data: bytes | None, by_user: bool = False) -> None:
        """`by_user`: the user keeps their part of this file, and `data` has it."""
        now = self._stamp(path := f"{self._git}/{name}")
        now = None if is_folder(now) else now
        if data is not None:
            state = self._new_state(0o666)._replace(data=data)
            self.changes.append(Change(path, state, path if now else None, now, by_user=by_user))
        elif now:
            self.changes.append(Change(path, None, path, now))

    def _new_state(self, mode: int) -> State:
        """As open to others as the git folder is, and its owner's."""
        folder = self._folders.status(self._git)
        assert folder
        return State(f"{stat.S_IFREG | folder.st_mode & mode:o},{folder.st_uid},{folder.st_gid},0,0,0")

    def _stamp(self, path: str) -> str | None:
        return stamp_of(status) if (status := self._folders.status(path)) else None


def _is_stored(entry: bytes, size: int, objects: Objects) -> bool:
    submodule, intended = entry[26] >> 4 == 0o16, len(entry) > 42 + size and entry[-2] & 0x20
    return bool(submodule or intended or objects.store.has(entry[40 : 40 + size]))


def _index(entries: Staged, size: int, written: int) -> bytes:
    """With no extensions: git makes those again. An entry as new as the old index is checked afresh."""
    rows: Iterable[tuple[bytes, bytes]] = [
        (name, entry) for name in sorted(entries) for entry in entries[name]
    ]
    parts = []
    for name, entry in rows:
        entry = entry[:36] + bytes(4) + entry[40:] if int.from_bytes(entry[8:12]) >= written else entry
        parts.append(entry + name + bytes(8 - (len(entry) + len(name)) % 8))
    version = 3 if any(len(entry) > 42 + size for _, entry in rows) else 2
    data = b"DIRC" + version.to_bytes(4) + len(parts).to_bytes(4) + b"".join(parts)
    return data + (hashlib.sha256 if size == 32 else hashlib.sha1)(data).digest()
