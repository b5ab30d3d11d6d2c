"""Builds the file system that one launcher sees, in a mount namespace of its own.

It runs in the staging root that `mounter` sets up. Commands of an earlier launcher may be moving things
meanwhile, so every path is opened without following links, and mounted by descriptor: the working directory
is /proc/self/fd.
"""

from __future__ import annotations

import _struct
import os
import stat

from sandbox.kernel.landlock import open_exactly
from sandbox.kernel.syscalls import call, kernel_is_at_least

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.ipc.requests import Guard, Mount, MountKind

HOST, VIEW, SHARED = "/host", "/view", "/shared"
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8  # the same bits as MOUNT_ATTR_*
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1 << 5, 1 << 12, 1 << 14, 1 << 18
_AT_EMPTY_PATH, _AT_RECURSIVE, _MNT_DETACH = 0x1000, 0x8000, 2
_BOTH_BY_DESCRIPTOR = 0x44  # MOVE_MOUNT_F_EMPTY_PATH and MOVE_MOUNT_T_EMPTY_PATH

PLAIN = MS_NOSUID | MS_NODEV
_READ_ONLY = PLAIN | MS_RDONLY  # unlike Landlock, this also stops chmod, chown, times and xattrs
_DEVICE = MS_NOSUID | MS_NOEXEC | MS_RDONLY  # a device stays writable, but its node cannot be changed
_ATTRIBUTES = {"read": _READ_ONLY, "stand-in": _READ_ONLY, "proc": _READ_ONLY, "device": _DEVICE}
_SYNTHETIC = {
    "dev": "0755",
    "unlisted": "0111",
    "parent": "0555",
}  # folders of our own making, and their modes

# Root ignores modes. These folders open only to those who may trace our init, and commands may not.
_SHUT_TO_ROOT = "/proc/1/fdinfo" if kernel_is_at_least(5, 18) else "/proc/1/map_files"

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}


def mount(source: str, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


class Opened:
    """`with Opened(path) as name`: a name for that very file, whatever happens to the path."""

    def __init__(self, path: str) -> None:
        self.fd = open_exactly(path)

    def __enter__(self) -> str:
        return str(self.fd)

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def _status(path: str) -> os.stat_result | None:
    try:
        with Opened(path) as name:
            return os.fstat(int(name))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def _restrict(path: str, attributes: int, recursive: int = _AT_RECURSIVE) -> None:
    with Opened(path) as name:
        change = _struct.pack("4Q", attributes, 0, 0, 0)
        call("mount_setattr", int(name), "", _AT_EMPTY_PATH | recursive, change, len(change))


def _bind(source: str, target: str, attributes: int) -> None:
    with Opened(source) as old, Opened(target) as new:
        mount(old, new, None, MS_BIND | MS_REC)
    _restrict(target, attributes)


def _tmpfs(target: str, mode: str, flags: int = 0) -> None:
    with Opened(target) as name:
        mount("tmpfs", name, "tmpfs", PLAIN | flags, f"mode={mode},size=1m")


def _mask(root: str, path: str, is_folder: bool) -> None:
    """Covers a path with something that refuses everyone, so that it never reads as empty."""
    if not is_folder:
        _bind(root + "/dev/null", root + path, _READ_ONLY)  # a device on a nodev mount
    elif os.geteuid() == 0:
        _bind(root + _SHUT_TO_ROOT, root + path, _READ_ONLY)
    else:
        _tmpfs(root + path, "0", MS_RDONLY)


def write_stand_in(path: str, content: bytes) -> None:
    """In place, as it may be mounted, and only if it differs, so that watchers see a still file."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
        if file.read() != content:
            file.seek(0)
            file.write(content)
            file.truncate()


def _make_mount_point(path: str, is_folder: bool) -> bool:
    """Only ever in a folder that is the sandbox's own. True if it was not there."""
    found = _status(path)
    if found and not stat.S_ISLNK(found.st_mode) and stat.S_ISDIR(found.st_mode) == is_folder:
        return False
    parent, name = os.path.split(path)
    _make_mount_point(parent, True)
    with Opened(parent) as folder:
        if found:  # a command has put something else there
            os.rename(f"{folder}/{name}", f"{folder}/{name}.{os.urandom(4).hex()}")
        if is_folder:
            os.mkdir(f"{folder}/{name}", 0o755)
        else:
            os.close(os.open(f"{folder}/{name}", os.O_CREAT | os.O_EXCL, 0))
    return True


def _populate_dev(dev: str) -> None:
    for name in _DEVICES:
        if os.path.exists(f"{HOST}/dev/{name}"):
            _make_mount_point(f"{dev}/{name}", False)
            _bind(f"{HOST}/dev/{name}", f"{dev}/{name}", _DEVICE)
    for name, target in _LINKS.items():
        os.symlink(target, f"{dev}/{name}")
    os.mkdir(f"{dev}/pts")
    _bind(f"{SHARED}/pts", f"{dev}/pts", MS_NOSUID | MS_NOEXEC)


def _pin(root: str, folders: list[str]) -> None:
    """A mount point cannot be renamed or removed."""
    for folder in folders:
        if _status(root + folder):
            _bind(root + folder, root + folder, PLAIN)


def build(mounts: list[Mount], pins: dict[str, list[str]]) -> list[str]:
    """Returns the mount points that it had to make in the private temp folders."""
    placeholders = []
    for path, kind, outer, source in mounts:
        found = _status(source)
        if found is None or (stat.S_ISLNK(found.st_mode) and kind == "write"):
            continue  # gone or swapped since the plan was made, which its snapshot will show
        is_folder, target = stat.S_ISDIR(found.st_mode), VIEW + path
        try:
            if outer in ("private", "home", "cache", *_SYNTHETIC):
                if _make_mount_point(target, is_folder) and outer == "private":
                    placeholders.append(path)
            elif _status(target) is None:
                continue
            _place(path, kind, source, is_folder, pins.get(path, []))
        except OSError as error:
            raise OSError(error.errno, f"cannot mount {path} ({error.strerror})") from None
    for path, kind, _, _ in mounts:
        if kind in _SYNTHETIC and _status(VIEW + path):
            _restrict(VIEW + path, MS_RDONLY, recursive=0)
    os.chdir(VIEW)
    call("pivot_root", ".", ".")
    call("umount2", ".", _MNT_DETACH)  # the staging root, and with it the host's writable mounts
    return placeholders


def _place(path: str, kind: MountKind, source: str, is_folder: bool, pins: list[str]) -> None:
    target = VIEW + path
    if kind == "hide":
        _mask(VIEW, path, is_folder)
    elif kind in _SYNTHETIC:
        _tmpfs(target, _SYNTHETIC[kind])
    else:
        _bind(source, target, _ATTRIBUTES.get(kind, PLAIN))
    if kind == "dev":
        _populate_dev(target)
    if pins:
        # The pins hold even when covered, and under the cover no rename or link crosses a mount.
        _pin(VIEW, pins)
        _bind(source, target, PLAIN)


def repair(guarded: list[Guard], pins: list[str], stand_ins: dict[str, int]) -> None:
    """In a view that is in use: covers again what the host has replaced or added.

    `stand_ins` holds a detached mount for each path.
    """
    for path, copy in stand_ins.items():
        found = _status(path)
        if found and stat.S_ISREG(found.st_mode) and not os.path.samestat(found, os.fstat(copy)):
            change = _struct.pack("4Q", _READ_ONLY, 0, 0, 0)
            call("mount_setattr", copy, "", _AT_EMPTY_PATH, change, len(change))
            with Opened(path) as name:
                call("move_mount", copy, "", int(name), "", _BOTH_BY_DESCRIPTOR)
    for path, kind, identity in guarded:
        if found := _status(path):
            with Opened(path) as name:
                read_only = os.fstatvfs(int(name)).f_flag & os.ST_RDONLY
            if kind == "read" and not read_only:
                _bind(path, path, _READ_ONLY)
            elif kind == "hide" and (not read_only or (found.st_dev, found.st_ino) == identity):
                _mask("", path, stat.S_ISDIR(found.st_mode))
    _pin("", pins)
