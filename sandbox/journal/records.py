"""The log's format, shared by the broker, which writes it, and the agent, which reads it.

A record is two NULs, then six fields that are never empty, each ended by a NUL, then a full stop:
kind, the command's tag, path, stamp, content, other path. A write that was cut short spoils only itself.
"""

from __future__ import annotations

import os
import stat
from _blake2 import blake2b

VERSION = 2
LOG = "log"
NONE = "-"  # an empty field
LOST = "!"  # as content: it could not be kept
MAX_DIGESTED = 1 << 18  # bytes
OFFSET_BITS = 40  # a savepoint is a log's number, and below it an offset into that log

# Stamp and content are those of the path before the change.
BEGIN = "B"  # a command's first change follows. Its stamp field holds the file system's time.
CREATE = "C"  # its stamp holds only the type
WRITE, REMOVE = "W", "R"  # their last field holds the file's ctime
MOVE, EXCHANGE = "M", "X"  # to, or with, the other path
MODE = "P"
NAMED = "N"  # changed, inside the other path: a folder that can be made again
FAILED = "F"  # withdraws as many of this command's records as its stamp field says
AFTER = "A"  # how the command left the path; with its content if that is git's state, or else its digest
OBJECT = "O"  # a git object that no ref leads to any more, in case git prunes it
SCANNED = "S"  # what follows comes from two scans, so anyone may have done it
UNCOVERED = "U"  # the scans saw it change, but it cannot be put back; the other field says why

NEW_FILE, NEW_FOLDER = f"{stat.S_IFREG:o}", f"{stat.S_IFDIR:o}"

OFF, FROM_SAVEPOINTS, EVERYTHING = 0, 1, 2  # how much is recorded
# That, the most bytes to keep, the writable roots, when the history began in nanoseconds, and the turn.
RecorderSettings = tuple[int, int, list[str], int, int]
NOT_RECORDED: RecorderSettings = (OFF, 0, [], 0, 0)


def is_file(content: str) -> bool:
    return content[0] not in (NONE, LOST, "=")


def stamp_of(status: os.stat_result) -> str:
    """Mode, owner, group, inode, size and time. What a folder holds is no part of its stamp."""
    if stat.S_ISDIR(mode := status.st_mode):
        return f"{mode:o},{status.st_uid},{status.st_gid}"
    return f"{mode:o},{status.st_uid},{status.st_gid},{status.st_ino},{status.st_size},{status.st_mtime_ns}"


def digest_of(fd: int, stamp: str) -> str:
    """Of a small regular file that has this stamp before and after it is read. Else NONE."""
    status = os.fstat(fd)
    if stamp_of(status) != stamp or not stat.S_ISREG(status.st_mode) or status.st_size > MAX_DIGESTED:
        return NONE
    digest = blake2b(os.pread(fd, status.st_size, 0), digest_size=16).hexdigest()
    return digest if stamp_of(os.fstat(fd)) == stamp else NONE


def stamp_at(path: str) -> str | None:
    try:
        return stamp_of(os.lstat(path))
    except OSError:
        return None


def encode(
    kind: str, tag: int, path: str, stamp: str = NONE, content: str = NONE, other: str = NONE
) -> bytes:
    """`content` names a file beside the log, or is "=" and the text itself, as of a symlink."""
    return f"\0\0{kind}\0{tag}\0{path}\0{stamp}\0{content}\0{other}\0.".encode("utf-8", "surrogateescape")


def decode(data: bytes) -> list[list[str]]:
    """The whole records, less those that were withdrawn."""
    records: list[list[str]] = []
    for piece in data.decode("utf-8", "surrogateescape").split("\0\0"):
        record = piece.lstrip("\0").split("\0")
        if len(record) != 7 or record.pop() != ".":
            continue
        if record[0] != FAILED:
            records.append(record)
            continue
        count, at = int(record[3]), len(records)
        while count and (at := at - 1) >= 0:
            if records[at][1] == record[1]:
                del records[at]
                count -= 1
    return records
