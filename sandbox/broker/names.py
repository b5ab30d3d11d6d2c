"""Makes, removes, links and renames for commands. The last name of a path is never followed."""

import errno
import os
import stat

from policies.permissions import PROTECTED
from sandbox.broker.access import Access
from sandbox.broker.call import Call, check, error, read_whole
from sandbox.broker.resolve import AT_FDCWD, handle, locate, pin, pin_parent, start
from sandbox.linux.syscalls import libc

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
MAX_COMPARED = 1 << 20
NODES = (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)  # never a device


def entry(access: Access, call: Call, folder: int, address: int) -> tuple[int, str, str]:
    path = access.redirect(call.text(address))
    return pin_parent(call, start(call, folder, path), path)


def existing(access: Access, call: Call, folder: int, address: int | None, flags: int) -> int:
    """Pins a file that is about to change: the one at a path, or with no path `folder` itself."""
    fd, place = _pin_named(access, call, folder, address, flags)
    access.check_pinned(fd, place, writes=True)
    return fd


def _pin_named(access: Access, call: Call, folder: int, address: int | None, flags: int) -> tuple[int, str]:
    path = "" if address is None else access.redirect(call.text(address))
    if not path and address is not None and not flags & AT_EMPTY_PATH:
        raise error(errno.ENOENT)
    if address is None and folder < 0:
        raise error(errno.EBADF)
    fd = start(call, folder, path)
    return pin(call, fd, path, follow=not flags & AT_SYMLINK_NOFOLLOW) if path else (fd, locate(fd))


def make_folder(access: Access, call: Call, path: int, mode: int, folder: int = AT_FDCWD) -> int:
    parent, name, place = entry(access, call, folder, path)
    access.check_new(parent, name, place)
    call.adopt_umask()
    os.mkdir(name, mode & 0o7777, dir_fd=parent)
    return 0


def make_node(access: Access, call: Call, path: int, mode: int, folder: int = AT_FDCWD) -> int:
    if stat.S_IFMT(mode & 0xFFFF) not in NODES:
        raise error(errno.EPERM)
    parent, name, place = entry(access, call, folder, path)
    access.check_new(parent, name, place)
    call.adopt_umask()
    os.mknod(name, mode & 0xFFFF, dir_fd=parent)
    return 0


def make_symlink(access: Access, call: Call, text: int, path: int, folder: int = AT_FDCWD) -> int:
    parent, name, place = entry(access, call, folder, path)
    access.check_new(parent, name, place)
    access.check_stand_in(place)
    os.symlink(call.text(text), name, dir_fd=parent)
    return 0


def remove(access: Access, call: Call, path: int, folder: int = AT_FDCWD, flags: int = 0) -> int:
    parent, name, place = entry(access, call, folder, path)
    if flags == AT_REMOVEDIR and access.blocks_write(place) == PROTECTED and _has_entries(parent, name):
        raise error(errno.ENOTEMPTY)  # Git tries this on each folder above a file that it removes.
    access.check_old(parent, name, place)
    return check(libc.unlinkat(parent, os.fsencode(name), flags))


def _has_entries(parent: int, name: str) -> bool:
    path = f"{handle(parent)}/{name.rstrip('/')}"
    return not os.path.islink(path) and bool(os.listdir(path))


def link(
    access: Access,
    call: Call,
    path: int,
    new_path: int,
    folder: int = AT_FDCWD,
    new_folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    """A second name can change the file, so the first must be writable too."""
    follow = 0 if flags & AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
    fd, source_place = _pin_named(access, call, folder, path, flags & AT_EMPTY_PATH | follow)
    if access.blocks_pinned(fd, source_place, writes=True):
        raise error(errno.EXDEV)  # As across mounts, so that package managers copy instead.
    parent, name, place = entry(access, call, new_folder, new_path)
    access.check_new(parent, name, place)
    if stat.S_ISLNK(os.fstat(fd).st_mode):
        access.check_stand_in(place)
    source = handle(fd).encode()
    return access.reparent(
        lambda: check(libc.linkat(AT_FDCWD, source, parent, os.fsencode(name), AT_SYMLINK_FOLLOW))
    )


def rename(
    access: Access,
    call: Call,
    path: int,
    new_path: int,
    folder: int = AT_FDCWD,
    new_folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    if flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE):
        raise error(errno.EINVAL)
    parent, name, place = entry(access, call, folder, path)
    new_parent, new_name, new_place = entry(access, call, new_folder, new_path)
    if not flags and access.blocks_write(new_place) == PROTECTED and not access.blocks_write(place):
        # `git branch -m` and `git submodule update` put a copy of the config in its place, unchanged.
        contents = _contents(access, call, new_parent, new_name)
        if contents is not None and contents == _contents(access, call, parent, name):
            os.unlink(name, dir_fd=parent)
            return 0
    access.check_move(parent, name, place, new_place)
    if flags & RENAME_EXCHANGE:
        access.check_move(new_parent, new_name, new_place, place)
    return access.reparent(
        lambda: check(libc.renameat2(parent, os.fsencode(name), new_parent, os.fsencode(new_name), flags))
    )


def _contents(access: Access, call: Call, parent: int, name: str) -> bytes | None:
    """Of a small regular file that commands may read."""
    try:
        fd, place = pin(call, parent, name, follow=False)
        found = os.fstat(fd)
        usable = stat.S_ISREG(found.st_mode) and found.st_size <= MAX_COMPARED
        return read_whole(handle(fd)) if usable and not access.blocks_pinned(fd, place, False) else None
    except OSError:
        return None
