"""Turns a command's path into a pinned descriptor, as the kernel would for that command.

Nothing here decides. Callers ask `locate` where the descriptor really is, judge that, and then act
on the descriptor, never on the command's path.
"""

import ctypes
import errno
import os
import stat
import struct

from sandbox.broker.call import ENCODING, Call, check, error
from sandbox.kernel.syscalls import libc

AT_FDCWD = -100
OPENAT2 = 437
RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS = 2, 4
MAX_LINKS = 40  # as in the kernel
HOW = {
    follow: struct.pack("=QQQ", os.O_PATH | (0 if follow else os.O_NOFOLLOW), 0, RESOLVE_NO_MAGICLINKS)
    for follow in (True, False)
}
HOW_SIZE = ctypes.c_void_p(len(HOW[True]))
_PLAIN_FOLDER = struct.pack("=QQQ", os.O_PATH | os.O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS)
PROC_SUPER_MAGIC = struct.pack("l", 0x9FA0)
_FILE_SYSTEM = ctypes.create_string_buffer(256)  # a `struct statfs`, which begins with its type
_OWN_FD = "/proc/self/fd/"
_own: list[int] = []


def handle(fd: int) -> str:
    """A path that leads to the pinned file itself, even when that is a symlink."""
    return f"/proc/self/fd/{fd}"


def own_descriptors() -> int:
    """Our /proc/self/fd, which saves three look-ups on each use. Only for a process that forks no more."""
    if not _own:
        _own.append(os.open("/proc/self/fd", os.O_PATH))
    return _own[0]


def locate(fd: int) -> str:
    return os.readlink(str(fd), dir_fd=own_descriptors())


def in_another_proc(fd: int, place: str) -> bool:
    """As in a chroot's. There the broker could not tell its own entries from a command's."""
    if place == "/proc" or place.startswith("/proc/"):
        return False
    check(libc.fstatfs(fd, _FILE_SYSTEM))
    return _FILE_SYSTEM.raw.startswith(PROC_SUPER_MAGIC)


def start(call: Call, folder: int, path: str = "") -> int:
    """Pins the folder that `path` starts from, or with no path the descriptor itself."""
    if path.startswith("/"):
        return AT_FDCWD
    return call.pin("cwd" if folder == AT_FDCWD else f"fd/{folder}")


def pin(call: Call, base: int, path: str, follow: bool = True) -> tuple[int, str]:
    """Returns the descriptor, and where it is."""
    if (
        follow and path.startswith(_OWN_FD) and path[len(_OWN_FD) :].isdecimal()
    ):  # as the C library's `lchmod`
        fd = call.hold(os.open(f"/proc/{call.thread}/fd/{path[len(_OWN_FD) :]}", os.O_PATH))
        call.confirm()
        return fd, _not_ours(locate(fd))
    if not path.startswith(("/proc/", "/dev/fd", "/dev/std")):
        try:
            fd = call.hold(check(libc.syscall(OPENAT2, base, os.fsencode(path), HOW[follow], HOW_SIZE)))
        except OSError as failure:
            if failure.errno != errno.ELOOP:
                raise
        else:
            place = locate(fd)
            if not place.startswith("/proc/"):
                return fd, place
    fd = _walk(call, base, path, follow)
    return fd, _not_ours(locate(fd))


def entry(call: Call, folder: int, path: str) -> tuple[int, str, str]:
    """As `pin_parent`, and quicker for most paths: one that passes through no link is where it says."""
    head, _, name = path.rpartition("/")
    if name and name != "." and name != "..":
        if path[0] != "/":
            try:
                origin = (
                    f"/proc/{call.thread}/cwd" if folder == AT_FDCWD else f"/proc/{call.thread}/fd/{folder}"
                )
                head = f"{os.readlink(origin)}/{head}" if head else os.readlink(origin)
            except OSError:
                head = ""
        if head[:1] == "/" and head[1:2] not in "/":
            encoded = head.encode(ENCODING, "surrogateescape")
            if (fd := libc.syscall(OPENAT2, AT_FDCWD, encoded, _PLAIN_FOLDER, HOW_SIZE)) >= 0:
                if "/." in head or "//" in head or head[-1] == "/":
                    head = os.path.normpath(head).rstrip("/")
                return call.hold(fd), name, f"{head}/{name}"
    return pin_parent(call, start(call, folder, path), path)


def pin_parent(call: Call, base: int, path: str) -> tuple[int, str, str]:
    """Returns the folder's descriptor, the last name as written, and where that name is."""
    if not path:
        raise error(errno.ENOENT)
    head, slash, name = path.rstrip("/").rpartition("/")
    fd, place = pin(call, base, head + slash or ("." if name else "/"))
    if name in ("", ".", ".."):
        return fd, name or ".", os.path.normpath(os.path.join(place, name))
    return fd, name + "/" * path.endswith("/"), os.path.join(place, name)


def _walk(call: Call, base: int, path: str, follow: bool) -> int:
    """One name at a time, because in /proc "self" must mean the caller and not the broker."""
    names, links = _names(path), 0
    while names:
        name = names.pop()
        fd = call.hold(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=base))
        if not stat.S_ISLNK(os.fstat(fd).st_mode) or not (follow or names):
            base = fd
            continue
        links += 1
        if links > MAX_LINKS:
            raise error(errno.ELOOP)
        place = _not_ours(locate(fd))
        if place == "/proc/self":
            names.append(str(call.status(b"Tgid")))
        elif place == "/proc/thread-self":
            names += _names(f"{call.status(b'Tgid')}/task/{call.thread}")
        elif _process_of(place):
            # A magic link. Landlock lets the broker follow only those of its own commands.
            base = call.hold(os.open(name, os.O_PATH, dir_fd=base))
            call.confirm()
        else:
            names += _names(os.readlink("", dir_fd=fd))
    return base


def _names(path: str) -> list[str]:
    """Last name first. A final slash becomes ".", which asks for a folder just as it does."""
    return [name or "." for name in reversed(path.split("/"))] + ["/"] * path.startswith("/")


def _process_of(place: str) -> str:
    name = place.split("/")[2] if place.startswith("/proc/") else ""
    return name if name.isdigit() else ""


def _not_ours(place: str) -> str:
    """The kernel lets the broker into its own entries in /proc, so it has to refuse itself."""
    process = _process_of(place)
    if process and os.path.exists(f"/proc/self/task/{process}"):
        raise error(errno.EACCES)
    return place
