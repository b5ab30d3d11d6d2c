"""What the editing tools share: work out every file's new bytes, then have the sandbox write all or none."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable

from agent.approvals import one_change
from agent.events import Change, FileChange, ItemCompleted, ItemStarted, Question, SandboxDenied, Status
from agent.items import Json
from agent.patch.diffs import diff, encode, whole
from agent.patch.envelope import PatchError, Section, usable_path
from agent.patch.replace import replace, rewrite
from agent.patch.update import update
from agent.tools.tool import Action, Approval, Context, Tool, ToolError, new_item_id
from policies import Grant, Permissions, PolicyError
from policies.commands.decision import Decision, decide_patch
from policies.grants import make_grant
from policies.paths import beneath, resolve
from policies.permissions import NOT_READABLE, NOT_WRITABLE, PROTECTED
from sandbox import Denial, FileWrite, ProtectedChange
from sandbox.denials import describe, path_denial
from sandbox.redaction import MARK

MAX_FILE_BYTES = 64 << 20
# An edit that was made on a stand-in would put the masks in the real file.
_MASKED = "Change single lines with a command such as `sed -i`, asking to `write` it, or tell the user."
_MAX_NEWS = 6000  # characters of a diff in a refusal
_GAP = re.compile(rb"\[\.\.\. \d+ bytes omitted \.\.\.\]")


class _NeedsRead(Exception):
    """Whether an edit fits a file tells what the file holds, so a closed one needs a grant first."""

    def __init__(self, path: str) -> None:
        self.grant = Grant("read", path)


class Editor(Tool):
    def __init__(self, context: Context) -> None:
        self._context = context

    @abstractmethod
    def edit(self, draft: "Draft", arguments: Json) -> None:
        """Makes the call's changes in `draft`. Raises PatchError."""

    def prepare(self, arguments: Json) -> Action:
        return self._prepare(arguments, new_item_id(), ())

    def _prepare(self, arguments: Json, item_id: str, reads: tuple[Grant, ...]) -> Action:
        context = self._context
        draft = Draft(context, item_id, resolve(arguments.get("workdir") or ".", context.cwd), reads)
        try:
            self.edit(draft, arguments)
            draft.check()
            context.emit(ItemStarted(FileChange(draft.id, tuple(draft.changes))))
            return self._prepare_write(draft)
        except (PatchError, PolicyError) as error:
            raise ToolError(draft.abandon(str(error), "failed")) from None
        except _NeedsRead as needs:
            grant, path = needs.grant, needs.grant.target
            question = Question(
                "patch", f"--- {path}\n", "", cwd=context.cwd, grants=(grant,), item_id=item_id
            )
            return Action(
                lambda _: self._prepare(arguments, item_id, (*reads, grant)),
                Approval(Decision("ask", f"the edit must read {path}"), question),
                changes=False,
                declined=draft.abandon,
            )

    def _prepare_write(self, draft: "Draft") -> Action:
        context, writes = self._context, draft.writes()
        permissions, names = context.box.permissions, not context.box.enforcement.brokered
        paths = [write.path for write in writes if not self._is_temporary(write.path)]
        blocked = {path: rule for path in paths if (rule := permissions.blocks_write(path, names=names))}
        grants = {path: make_grant("write", path, permissions, context.cwd) for path in blocked}
        # The broker judges protected files by their content. Its questions join ours, so there is only one.
        objections = context.box.objections(writes)
        blocked |= {change.path: f"{PROTECTED}: {change.reason}" for change in objections}
        decision = decide_patch(blocked, context.approvals.policy)
        shown = "".join(change.diff for change in draft.changes)
        opens = tuple(one_change(change.path) for change in objections)
        question = Question(
            "patch", shown, "", cwd=context.cwd, grants=tuple(grants.values()), item_id=draft.id, opens=opens
        )
        if decision.decision == "refuse":
            for path, rule in blocked.items():
                context.emit(SandboxDenied(path_denial("write", path, rule, path, permissions), draft.id))
        return Action(
            lambda once: self._write(draft, once, objections),
            Approval(decision, question),
            declined=draft.abandon,
            edits=tuple(write.path for write in writes),
        )

    def _write(self, draft: "Draft", grants: tuple[Grant, ...], approved: list[ProtectedChange]) -> str:
        try:
            self._context.box.write_files(draft.writes(), grants=grants, approved=approved)
        except OSError as error:
            problem = f"Cannot write {error.filename}: {error.strerror}."
            raise ToolError(draft.abandon(problem, "failed")) from None
        except PolicyError as error:
            raise ToolError(draft.abandon(str(error), "failed")) from None
        for path, new, old, _ in draft.writes():
            self._context.seen.edited(path, old, new, whole=path in draft.replaced)
        self._context.emit(ItemCompleted(FileChange(draft.id, tuple(draft.changes), "completed")))
        marks = {"add": "A", "update": "M", "delete": "D"}
        return "Applied:\n" + "\n".join(f"{marks[c.kind]} {draft.shown(c.path)}" for c in draft.changes)

    def _is_temporary(self, path: str) -> bool:
        """In the private temp folder. A name that the host has in its own `/tmp` means the host's."""
        temp = self._context.box.enforcement.temp
        if (
            not temp
            or not beneath(path, temp)
            or self._context.box.permissions.blocks_write(path) != NOT_WRITABLE
        ):
            return False
        return temp != "/tmp" or not os.path.lexists("/".join(path.split("/")[:3]))


class Draft:
    """The files that a patch touches, as they are and as they will be."""

    def __init__(self, context: Context, item_id: str, folder: str, reads: tuple[Grant, ...]) -> None:
        self.id = item_id
        self.changes: list[Change] = []
        self.replaced: set[str] = set()  # the files that are written or deleted whole
        self._context = context
        self._folder = folder  # where relative paths start
        self._reads = reads  # what the user has let this call read
        self._before: dict[str, bytes | None] = {}
        self._after: dict[str, bytes | None] = {}
        self._moved_from: dict[str, str] = {}

    def apply(self, section: Section) -> None:
        path = resolve(section.path, self._folder)
        target = resolve(section.move_to, self._folder) if section.move_to else path
        if section.action == "delete" or target != path:
            self._refuse_link(section.path)
        old = self._read(path)
        if section.action in ("add", "delete"):
            self.replaced.add(path)
        if section.action == "add":
            if old is not None:
                raise PatchError(
                    f"{section.path} exists. Use 'Update File', or delete it first in this patch."
                )
            new = self._after[path] = encode(section.content)
            self._note(Change(path, "add", whole("+", new)), None, path)
        elif old is None:
            raise self._missing(section.path)
        elif section.action == "delete":
            self._after[path] = None
            self._note(Change(path, "delete", whole("-", old)), path, None)
        else:
            if target != path and self._read(target) is not None:
                raise PatchError(
                    f"{section.move_to} exists. Delete it first in this patch, or move elsewhere."
                )
            self._after[path] = None
            self._after[target], hunks = update(section.path, old, section.chunks)
            if target != path:
                self._moved_from[target] = self._moved_from.get(path, path)
                self.changes.append(Change(path, "delete", ""))
            self._note(Change(target, "update" if target == path else "add", hunks), path, target)

    def replace(self, name: str, old: str, new: str, *, every: bool) -> None:
        path = resolve(usable_path(name), self._folder)
        if (data := self._read(path)) is None:
            raise self._missing(name)
        self._after[path], hunks = replace(name, data, old, new, every=every)
        self._note(Change(path, "update", hunks), path, path)

    def write(self, name: str, content: str) -> None:
        path = resolve(usable_path(name), self._folder)
        if (data := self._read(path)) is None:
            return self.apply(Section("add", name, content=content))
        self.replaced.add(path)
        self._after[path], hunks = rewrite(data, content)
        return self._note(Change(path, "update", hunks), path, path)

    def check(self) -> None:
        """Refuses a result that cannot be what the model meant."""
        if not (writes := self.writes()):
            raise PatchError("The result is the same as what is there.")
        for path, new, old, moved_from in writes:
            old = self._before[moved_from] if moved_from else old
            if old and new and new != old and (fault := _misread(old, new, self._context.box.redact or str)):
                raise PatchError(f"{self.shown(path)} {fault}.")
        whole_files = self.replaced.difference(self._moved_from.values())
        if unseen := [why for write in writes if write.path in whole_files and (why := self._unseen(write))]:
            raise PatchError("\n".join(unseen))

    def _unseen(self, write: FileWrite) -> str | None:
        """Why the file may not be replaced or deleted yet. The reason shows the model what it had missed."""
        path, new, old, _ = write
        seen = self._context.seen
        known = seen.get(path)
        # To delete a file unread is a choice that rests on no idea of its content.
        if not old or old == known or (basis := new if known is None else known) is None:
            return None
        name = self.shown(path)
        why = f"You have not seen all of {name}" if known is None else f"{name} has changed since you saw it"
        news = diff(basis.decode(errors="replace"), old.decode(errors="replace"))
        if len(news) > _MAX_NEWS:
            return f"{why}. Print it whole with `cat` and try again, or edit it in parts."
        seen.show(path, old)
        source = "your text" if known is None else "then"
        return f"{why}. Keep what should stay, and call again. From {source} to the file as it is:\n{news}"

    def writes(self) -> list[FileWrite]:
        return [
            FileWrite(path, data, self._before[path], self._moved_from.get(path))
            for path, data in self._after.items()
            if data != self._before[path]
        ]

    def abandon(self, reason: str, status: Status = "declined") -> str:
        """Reports that nothing is written. Returns the model's output."""
        self._context.emit(ItemCompleted(FileChange(self.id, tuple(self.changes), status, reason)))
        return f"No file was changed. {reason}"

    def shown(self, path: str) -> str:
        return os.path.relpath(path, self._context.cwd) if beneath(path, self._context.cwd) else path

    def _missing(self, name: str) -> PatchError:
        return PatchError(f"{name} does not exist. Paths are relative to {self._folder}.")

    def _note(self, change: Change, old: str | None, new: str | None) -> None:
        old, new = (self.shown(path) if path else "/dev/null" for path in (old, new))
        self.changes.append(change._replace(diff=f"--- {old}\n+++ {new}\n{change.diff}"))

    def _refuse_link(self, name: str) -> None:
        """Paths are resolved, so going on would remove the link's target and not the link."""
        if os.path.islink(os.path.join(self._folder, os.path.expanduser(name))):
            raise PatchError(f"{name} is a symbolic link. Move or delete it with a command.")

    def _grants_to_read(self, path: str) -> tuple[Grant, ...]:
        """Inside the sandbox a closed file can look absent, and must not be taken for a new one."""
        context = self._context
        if not (rule := context.box.permissions.blocks_read(path)) or not os.path.exists(path):
            return ()
        if (grant := Grant("read", path)) in self._reads:
            return (grant,)
        if rule == NOT_READABLE and context.approvals.policy != "never":
            raise _NeedsRead(path)
        raise PermissionError

    def _read(self, path: str) -> bytes | None:
        if path in self._after:
            return self._after[path]
        box, data = self._context.box, None
        _refuse_stand_in(path, box.permissions)
        try:
            data = box.read_file(
                path, limit=MAX_FILE_BYTES + 1, truncate=True, grants=self._grants_to_read(path)
            )
            _refuse_stand_in(path, box.permissions)  # The read may have found a new secret.
        except FileNotFoundError:
            pass
        except OSError as error:
            if not (rule := box.permissions.blocks_read(path)):
                raise PatchError(f"Cannot read {path}: {error.strerror}.") from None
            denial = Denial("read", path, rule, Grant("read", path))
            self._context.emit(SandboxDenied(denial, self.id))
            raise PatchError(describe(denial)) from None
        if data and len(data) > MAX_FILE_BYTES:
            raise PatchError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Edit it with a command.")
        self._before[path] = self._after[path] = data
        return data


def _refuse_stand_in(path: str, permissions: Permissions) -> None:
    if path in dict(permissions.stand_ins):
        raise PatchError(f"{path} is hidden behind a stand-in. {_MASKED}")


def _misread(old: bytes, new: bytes, redact: Callable[[str], str]) -> str | None:
    """How the file differs from what a command's output showed of it, if the edit would damage it by that."""
    if b"\0" in old:
        return "is binary or UTF-16. Change it with a command"
    if len(_GAP.findall(new)) > len(_GAP.findall(old)):
        return "would get the mark that stands for output that was cut. Read the missing part first"
    if new.count(MARK.encode()) > old.count(MARK.encode()):
        text = old.decode(errors="replace")
        if redact(text) != text:
            return f"holds a secret that you saw as {MARK}. Edit only the lines around it"
    try:
        old.decode()
    except UnicodeDecodeError:
        # Some bytes are not UTF-8. With no UTF-8 beside them, the file is in another encoding.
        added = _non_ascii(new) - _non_ascii(old)
        if "\ufffd" in added or (added and not _non_ascii(old)):
            return "is not UTF-8. Add only ASCII, or change it with a command that knows its encoding"
    return None


def _non_ascii(data: bytes) -> set[str]:
    return {character for character in set(data.decode(errors="ignore")) if not character.isascii()}
