"""Keeps all histories together within their limit, by dropping whole turns, least recently used first."""

import os
import shutil
import time

from policies.paths import entries
from sandbox.journal.results import UndoError
from sandbox.journal.store import ALIASES, SIZE, WORKSPACE, Part, lock, read_part

DAY = 86_400
KEEP_DAYS = 30
KEEP_TURNS = 200  # of one history; as many again that changed nothing


def size_of(segment: str) -> int:
    return sum(entry.stat(follow_symlinks=False).st_blocks * 512 for entry in entries(segment))


def prune(root: str, limit: int) -> int:
    """Returns the bytes that are left. A turn in use stays.

    A turn that has removed more than the limit would take all others with it, so it is not counted. The
    latest such turn stays for a day.
    """
    oldest = time.time() - KEEP_DAYS * DAY
    turns: list[tuple[float, bool, list[Part]]] = []
    for workspace in entries(root):
        for history in entries(workspace.path):
            turns += _turns_in(history.path)
    turns.sort(key=lambda turn: turn[0])
    sizes = [sum(map(_size, parts)) for *_, parts in turns]
    total = sum(size for size in sizes if size <= limit)
    large = [turn for turn, size in zip(turns, sizes, strict=True) if size > limit]
    expired = large[:-1] if large and large[-1][0] > time.time() - DAY else large
    # A history loses its turns in order, so that undo never passes over one.
    until = {os.path.dirname(parts[0].path): used for used, _, parts in expired}
    for (used, surplus, parts), size in zip(turns, sizes, strict=True):
        history_end = until.get(os.path.dirname(parts[0].path), oldest)
        if (used <= history_end or surplus or (total > limit and size <= limit)) and _remove(parts):
            total -= size if size <= limit else 0
    for folder in (*(entry.path for entry in entries(root)), f"{os.path.dirname(root)}/checkpoints"):
        _tidy(folder, oldest)  # The last is format 1's.
    return total


def _size(part: Part) -> int:
    return int(part.noted(SIZE)[-1]) if part.ended else size_of(part.path)


def _turns_in(history: str) -> list[tuple[float, bool, list[Part]]]:
    turns: dict[int, list[Part]] = {}
    try:
        for number in sorted(int(entry.name) for entry in entries(history) if entry.name.isdecimal()):
            part = read_part(f"{history}/{number}")
            turns.setdefault(part.turn, []).append(part)
        counts, found = {True: 0, False: 0}, []
        for parts in reversed(turns.values()):
            counts[kind := os.path.exists(f"{parts[0].path}/log")] += 1
            found.append((parts[-1].time, counts[kind] > KEEP_TURNS, parts))
    except (UndoError, OSError):
        return []  # a later version's, or another process is pruning it
    return found


def _remove(parts: list[Part]) -> bool:
    held = []
    try:
        for part in parts:
            if (fd := lock(part.path)) is None:
                return False
            held.append(fd)
        for part in parts:
            os.rename(part.path, f"{part.path}.old")  # so that no half of one is ever read
            shutil.rmtree(f"{part.path}.old")
    except OSError:
        return False
    finally:
        for fd in held:
            os.close(fd)
    return True


def _tidy(workspace: str, oldest: float) -> None:
    for entry in entries(workspace):
        try:
            for left in (inner for inner in entries(entry.path) if inner.name.endswith(".old")):
                shutil.rmtree(left)
            if entry.stat().st_mtime < oldest and not entry.name.endswith((".lock", WORKSPACE)):
                os.rmdir(entry) if entry.is_dir() else os.unlink(entry)
            elif entry.name == ALIASES and entry.stat().st_size > 64 << 20:
                os.unlink(entry)  # at worst, undo asks about a file that it need not
        except OSError:
            continue  # It is in use, or another process is pruning it.
