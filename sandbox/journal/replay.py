"""Folds logs into net changes. Each file and folder is followed through its moves."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sandbox.journal import records as r
from sandbox.journal.backups import is_git_state
from sandbox.journal.changes import Change, Changes, State, Versions, is_folder, mode_of
from sandbox.journal.records import LOST, NONE, stamp_at

NO_PLACE = "a command changed a file of yours there, and another has its place"
_NOT_EDITED = re.compile(r"/(\.git|__pycache__)/")


class _Node:
    __slots__ = (
        *("after", "before", "children", "displaces", "disturbed", "edited", "folder", "gone"),
        *("name", "new", "origin", "parent", "path", "since", "stamped", "tag", "vacated"),
    )

    def __init__(self, parent: "_Node | None", name: str, new: bool = False) -> None:
        self.parent, self.name = self.origin = parent, name  # no parent: the root, or removed
        self.path: str = f"{parent.path}/{name}" if parent else ""  # before any move
        self.new, self.folder, self.disturbed, self.tag, self.since = new, True, False, 0, 0
        # Its path is one that something else is to get back.
        self.displaces: bool = bool(parent and (parent.displaces or name in parent.vacated))
        self.before: State | None = None
        self.after: str | None = None
        self.stamped = False  # `after` was taken when the command had finished with it
        self.edited = ""  # its stamp as someone else left it, if no command has written it since
        self.children: dict[str, _Node] = {}
        self.vacated: set[str] = set()  # the names here that something was moved from, and is to get back
        self.gone: dict[str, _Node] = {}  # what first had each of these names here, and has been removed

    def was_only_opened(self) -> bool:
        in_place = (self.parent, self.name) == self.origin and not (self.folder or self.disturbed)
        return in_place and self.before is not None and self.before.stamp == self.after


class _UserEdit(NamedTuple):
    """A file as the user had left it when a command overwrote or removed it."""

    node: _Node
    parent: _Node
    name: str
    state: State


class Replay:
    def __init__(self) -> None:
        self._root = _Node(None, "")
        self._touched: dict[_Node, None] = {}
        self._named: dict[str, dict[str, int]] = {}
        self._user_edits: dict[str, _UserEdit] = {}  # the last, by path before any folder's move
        self._written: set[str] = set()
        self._began = 0
        self._uncovered: dict[str, str] = {}
        self._scanned = False
        self._contents: set[str] = set()
        self._objects: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._git: list[Versions] = []
        self._versions: dict[str, Versions] = {}  # by tag
        self._since: dict[str, int] = {}  # by tag

    def read(self, segment: str, offset: int = 0, tag: int | None = None, *, latest: bool = False) -> None:
        """Adds a segment's log, or one command's part of it. The `latest` is checked against the files."""
        with open(os.path.join(segment, r.LOG), "rb") as file:
            file.seek(offset)
            records = r.decode(data := file.read())
        if latest and (withdrawn := withdrawals(records)):
            records = r.decode(data + withdrawn)
        self._add(segment, (record for record in records if tag is None or record[1] == str(tag)))

    def _add(self, segment: str, records: Iterable[list[str]]) -> None:
        for kind, tag, path, stamp, content, other in records:
            content = f"{segment}/{content}" if r.is_file(content) else content
            if ".git/" in path or ".git/" in other:
                self._note_version(kind, tag, path, stamp, content, other)
            if kind in (r.MOVE, r.EXCHANGE):
                self._written |= {path, other}
            elif kind in (r.CREATE, r.WRITE, r.REMOVE, r.MODE) and not is_folder(stamp):
                self._written.add(path)
            if kind == r.OBJECT:
                self._objects[path] = content
            elif kind == r.SCANNED:
                self._scanned = True
            elif kind == r.UNCOVERED:
                self._uncovered[path] = other
            elif kind == r.BEGIN:
                self._versions.pop(tag, None)
                self._began, self._since[tag] = self._began or int(stamp), int(stamp)
            elif kind == r.NAMED:
                self._named.setdefault(other, {})[path] = int(tag)
            elif kind == r.AFTER:
                parent, name = self._slot(path)
                if node := parent.children.get(name):
                    node.after, node.stamped = stamp, True
                if other != NONE:
                    self._digests[stamp] = other
            elif kind == r.CREATE:
                self._create(*self._slot(path), is_folder(stamp)).tag = int(tag)
            else:
                self._contents.add(content)
                changed = int(other) if kind in (r.WRITE, r.REMOVE) else 1 << 63
                node = self._existing(path, state := State(stamp, content, path, changed), tag != "0")
                if node.edited and kind in (r.WRITE, r.REMOVE):
                    self._note_user_edit(node, state)
                node.tag, node.since = int(tag), node.since or self._since.get(tag, 0)
                if kind == r.MODE and other != NONE:  # the other side of an exchange
                    node.after = stamp
                elif kind == r.REMOVE:
                    self._remove(node)
                elif kind in (r.MOVE, r.EXCHANGE):
                    node.after = stamp  # which a move does not change
                    self._move(node, *self._slot(other), kind == r.EXCHANGE)

    def result(self) -> Changes:
        places: dict[_Node | None, str | None] = {self._root: "", None: None}

        def locate(node: _Node) -> str | None:
            chain: list[_Node] = []
            above: _Node | None = node
            while above and above not in places:
                chain.append(above)
                above = above.parent
            for each in reversed(chain):
                folder = places[each.parent]
                places[each] = None if folder is None else f"{folder}/{each.name}"
            return places[node]

        changes: dict[_Node, Change] = {}
        for node in self._touched:
            at = locate(node)
            if node.new and at and node.parent:
                path = f"{node.parent.path}/{node.name}"
                changes[node] = Change(path, None, at, node.after, False, node.disturbed, node.tag)
            elif node.before:
                moved = bool(at) and (node.parent, node.name) != node.origin
                rest = node.after, moved, node.disturbed, node.tag, node.since
                changes[node] = Change(node.path, node.before, at, *rest)
        return Changes(
            list(changes.values()),
            self._named,
            self._began,
            self._uncovered,
            self._scanned,
            self._git,
            self._objects,
            self._digests,
            self._written,
            list(self._since_user_edits(changes, locate)),
        )

    def superseded(self) -> set[str]:
        """Contents that only rolling back a single command could need."""
        needed = {node.before.content for node in self._touched if node.before}
        needed |= {edit.state.content for edit in self._user_edits.values()}
        return (
            self._contents
            - needed
            - {str(c) for each in self._git for version in each.values() for c in version}
        )

    def _since_user_edits(
        self, changes: dict[_Node, Change], locate: Callable[[_Node], str | None]
    ) -> Iterator[Change]:
        """From each of the user's versions to whatever the commands have left under its name."""
        by_place = {change.at: node for node, change in changes.items()} if self._user_edits else {}
        for path, edit in self._user_edits.items():
            folder = locate(edit.parent)
            node = by_place.get(at := path if folder is None else f"{folder}/{edit.name}")
            rewritten = node and (
                node is edit.node or (changes[node].path == path and not changes[node].moved)
            )
            if node and rewritten and not node.edited:
                yield Change(path, edit.state, at, node.after, by_user=True)
            else:  # Nothing is there, or another file that must not be replaced.
                yield Change(path, edit.state, None, by_user=True)

    def _note_user_edit(self, node: _Node, state: State) -> None:
        state, node.edited = state._replace(stamp=node.edited), ""
        # Git's own files are undone by their meaning, and Python makes its caches again.
        if not node.parent or state.content == NONE or _NOT_EDITED.search(state.seen):
            return
        path = f"{node.parent.path}/{node.name}"
        if node.parent.displaces or path in self._user_edits:
            self._uncovered[path] = NO_PLACE
        else:
            state = state._replace(seen="" if state.seen == path else state.seen)
            self._user_edits[path] = _UserEdit(node, node.parent, node.name, state)

    def _note_version(self, kind: str, tag: str, path: str, stamp: str, content: str, other: str) -> None:
        if kind in (r.MODE, r.NAMED, r.UNCOVERED, r.OBJECT) or is_folder(stamp):
            return
        if tag not in self._versions:
            self._git.append(self._versions.setdefault(tag, {}))
        versions = self._versions[tag]
        if is_git_state(path):
            version = versions.setdefault(path, [None if kind == r.CREATE else content, None])
            version[1] = {r.AFTER: content, r.REMOVE: None, r.MOVE: None}.get(kind, LOST)
        if kind in (r.MOVE, r.EXCHANGE) and is_git_state(other):
            versions.setdefault(other, [None, None])[1] = LOST if content == NONE else content

    def _slot(self, path: str) -> tuple[_Node, str]:
        *names, last = path.split("/")[1:]
        node = self._root
        for name in names:
            if name not in node.children:
                node.children[name] = _Node(node, name)
            node = node.children[name]
        return node, last

    def _create(self, parent: _Node, name: str, folder: bool) -> _Node:
        """What takes the name of a removed thing of its kind counts as that thing, rewritten."""
        if stale := parent.children.get(name):
            self._remove(stale)  # by someone else
        node = parent.gone.get(name)
        if node and node.folder == folder:
            del parent.gone[name]
        else:
            node = _Node(parent, name, new=True)
        node.parent, node.name, node.folder, node.after = parent, name, folder, None
        parent.children[name] = node
        self._touched[node] = None
        return node

    def _existing(self, path: str, state: State, by_command: bool) -> _Node:
        """An undo has asked about whatever it changes, so it need not be asked about again."""
        parent, name = self._slot(path)
        node = parent.children.get(name)
        # Someone else has put a file at a name that a command had freed.
        put = not node and (name in parent.gone or name in parent.vacated or parent.displaces)
        edited = put or (node and not self._is_as_left(node, state))
        if edited and node and node.was_only_opened():  # as a database is, for a query
            node.before, edited = None, False
        if by_command and (edited or not node):
            self._user_edits.pop(f"{parent.path}/{name}", None)  # This is a later version of theirs.
        if put:
            node = self._create(parent, name, is_folder(state.stamp))
        elif not node:
            node = parent.children[name] = _Node(parent, name)
        assert node
        if not by_command:
            node.disturbed, node.edited = False, ""
        elif edited:
            node.disturbed, node.edited = True, state.stamp
        if not node.new and not (node.before and node.before.content != NONE):
            stamp = node.before.stamp if node.before else state.stamp
            node.before = State(stamp, state.content, "" if path == node.path else path, state.changed)
        node.folder, node.after, node.stamped = is_folder(state.stamp), None, False
        self._touched[node] = None
        return node

    def _is_as_left(self, node: _Node, state: State) -> bool:
        """Also if it was written again with the same content, as by `git stash pop`."""
        if not node.after or node.after == state.stamp:
            return True
        if not node.stamped:  # as it was moved, and the command may have gone on writing it
            return node.after.split(",")[3:4] == state.stamp.split(",")[3:4]
        digest = self._digests.get(node.after)
        return bool(digest) and mode_of(node.after) == state.mode and digest == state.digest()

    def _remove(self, node: _Node) -> None:
        if node.parent:
            del node.parent.children[node.name]
        node.parent = None
        if node.before and (home := node.origin[0]):
            home.gone.setdefault(node.origin[1], node)

    def _move(self, node: _Node, parent: _Node, name: str, exchange: bool) -> None:
        above: _Node | None = parent
        while above and above is not node:
            above = above.parent
        if above or not node.parent:
            return  # into itself, which the kernel refused
        del node.parent.children[node.name]
        if not node.new and (node.parent, node.name) == node.origin:
            node.parent.vacated.add(node.name)
        if (other := parent.children.get(name)) and exchange:
            other.parent, other.name = node.parent, node.name
            node.parent.children[node.name] = other
        elif other:
            self._remove(other)
        if node.new and not node.folder and (old := parent.gone.get(name)) and not old.folder:
            node.parent = None  # an editor's save: a new file is renamed over the old one
            self._create(parent, name, False)
            old.tag, old.after, old.stamped = node.tag, node.after, False
            old.disturbed, old.edited = old.disturbed or node.disturbed, node.edited
        else:
            node.parent, node.name = parent, name
            parent.children[name] = node


def withdrawals(records: list[list[str]]) -> bytes:
    """Records that take back a last move or removal which its writer was killed too soon to make."""
    found = []
    # By path, the last record that put something there. What is there now may be that.
    arrivals = {
        other if kind == r.MOVE else path: at
        for at, (kind, _, path, _, _, other) in enumerate(records)
        if kind in (r.CREATE, r.MOVE)
    }
    for at in {record[1]: at for at, record in enumerate(records)}.values():
        kind, tag, path, stamp, _, other = records[at]
        if kind in (r.MOVE, r.EXCHANGE, r.REMOVE) and arrivals.get(path, 0) <= at and stamp_at(path) == stamp:
            replaces = kind != r.REMOVE and records[at - 1][:3] == [r.REMOVE, tag, other] and stamp_at(other)
            found.append(r.encode(r.FAILED, int(tag), NONE, "2" if replaces else "1"))
    return b"".join(found)
