"""Reads the mount table, on the host and inside a container."""

import os


def mount_points() -> dict[str, bool]:
    """Whether each is writable. Of two at one path, the later is on top."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    # The kernel writes blanks and backslashes as octal escapes.
    return {
        os.fsdecode(row[4].decode("unicode_escape").encode("latin-1")): row[5][:2] == b"rw" for row in rows
    }
