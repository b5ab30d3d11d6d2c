"""Brings changes into a checkout that may have moved on: all of them, or none."""

import os
from contextlib import closing

from agent.worktrees.baseline import Change, Changes
from agent.worktrees.files import LINK, MAX_FILE, NO_GIT, PLAIN, Files
from policies import PolicyError
from sandbox import STDOUT, FileWrite, Sandbox
from sandbox.journal.unified_diff import Side

# With no repository and no settings, git converts nothing and runs no filter: the bytes land as they are.
_PLAIN_GIT = {
    "GIT_DIR": os.devnull,
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
}


class ApplyError(PolicyError):
    """The changes were not applied."""


def apply(changes: Changes, box: Sandbox, top: str) -> None:
    """Through `box`, so protected files are asked about, and the journal can undo it."""
    with closing(Files(box, top)) as files:
        merged, problems = [], []
        for change in changes.files:
            try:
                merged.append(_merge(change, files))
            except (ApplyError, OSError) as error:
                problems.append(f"{change.name}: {getattr(error, 'strerror', error)}")
    if problems:
        raise ApplyError("\n".join(["Nothing was applied.", *problems]))
    written = _write_protected(merged, box, top)
    try:
        rest = (_after(change) if f"{top}/{change.name}" in written else change for change in merged)
        if patch := Changes(tuple(rest)).patch:
            _write(patch, box, top)
    except BaseException as error:
        box.write_files([FileWrite(path, old, new) for path, new, old, _ in written.values()])
        if isinstance(error, FileNotFoundError):
            raise ApplyError(f"Nothing was applied. {NO_GIT}") from None
        raise


def _write_protected(changes: list[Change], box: Sandbox, top: str) -> dict[str, FileWrite]:
    """These go first, so that the checkout is not half changed while the user thinks about a question."""
    writes = {
        (path := f"{top}/{name}"): FileWrite(path, new.data if new else None, old.data if old else None)
        for name, old, new in changes
        if old != new and all(side.mode != LINK for side in (old, new) if side)
    }
    try:
        asked = {objection.path for objection in box.objections(list(writes.values()))}
        if protected := {path: write for path, write in writes.items() if path in asked}:
            box.write_files(list(protected.values()))
    except OSError as error:
        raise ApplyError(f"Nothing was applied.\n{error.filename}: {error.strerror}") from None
    return protected


def _after(change: Change) -> Change:
    """What is left of it once its content is written: at most the mode."""
    name, old, new = change
    return Change(name, new and new._replace(mode=old.mode if old else PLAIN), new)


def _merge(change: Change, files: Files) -> Change:
    """From the file as it is in the checkout, to what it should become."""
    name, base, theirs = change
    box, path = files.box, f"{files.top}/{name}"
    if rule := box.permissions.blocks_write(path, names=not box.enforcement.brokered):
        raise ApplyError(f"it is {rule}. --add-dir opens it")
    mine = files.read(name)
    if mine in (base, theirs):
        return Change(name, mine, theirs)
    if not (base and mine and theirs) or LINK in (base.mode, mine.mode, theirs.mode):
        raise ApplyError("both sides changed it, or one removed it")
    mode = theirs.mode if mine.mode == base.mode else mine.mode
    return Change(name, mine, Side(mode, _merge_lines(box, mine.data, base.data, theirs.data)))


def _merge_lines(box: Sandbox, mine: bytes, base: bytes, theirs: bytes) -> bytes:
    if base in (mine, theirs) or mine == theirs:
        return theirs if mine == base else mine
    stem = f"{box.enforcement.temp}/merge-{os.urandom(8).hex()}"
    sides = {f"{stem}.{number}": data for number, data in enumerate((mine, base, theirs))}
    box.write_files([FileWrite(path, data, None) for path, data in sides.items()])
    try:
        if box.run(["git", "merge-file", *sides], env=_PLAIN_GIT).returncode:
            raise ApplyError("both sides changed the same lines")
        return box.read_file(f"{stem}.0", limit=MAX_FILE)  # not from git's output, which may be redacted
    finally:
        box.run(["rm", "-f", *sides])


def _write(patch: bytes, box: Sandbox, top: str) -> None:
    command = ["git", "-c", f"core.attributesFile={os.devnull}", "apply", "--whitespace=nowarn"]
    process = box.spawn(command, cwd=top, env=_PLAIN_GIT, input=patch, stderr=STDOUT, drain=False)
    try:
        result = process.collect()
    finally:
        stuck = box.roll_back(process) if process.returncode != 0 else []
    if result.returncode:
        causes = [f"{denial.target}: {denial.rule}" for denial in result.denials]
        outcome = (
            "Some files may have changed: check them, then apply again." if stuck else "Nothing was applied."
        )
        raise ApplyError("\n".join([outcome, *(causes or [result.stdout.decode(errors="replace").strip()])]))
