"""Makes, removes, links and renames for commands. The last name of a path is never followed.

A call in a DIRECT zone may continue: whatever its path becomes, Landlock keeps it from shared folders.
"""

import errno
import os
import stat

from policies.paths import depth
from sandbox.broker import folder_moves, staging
from sandbox.broker.call import CONTINUE, Answer, Call, check, error
from sandbox.broker.file_policy import CLOSED, DIRECT, SHARED
from sandbox.broker.file_state import Files
from sandbox.broker.resolve import AT_FDCWD, entry, handle, locate, own_descriptors, pin, start
from sandbox.kernel.syscalls import libc
from sandbox.protection import roles
from sandbox.protection.change_notes import EXCHANGED, MADE, MOVED, REMOVED, WROTE

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
NODES = (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)  # never a device

Entry = tuple[int, str, str]  # a folder's descriptor, a name in it, and where that is


def named(files: Files, call: Call, folder: int, address: int) -> tuple[int, str, str]:
    return entry(call, folder, files.access.redirect(call.text(address)))


def pin_file(files: Files, call: Call, folder: int, address: int | None, flags: int) -> tuple[int, str]:
    """The file at a path, or with no path `folder` itself."""
    if address is None:
        if folder < 0:
            raise error(errno.EBADF)
        fd = call.pin(f"fd/{folder}")
        return fd, locate(fd)
    path = files.access.redirect(call.text(address))
    if not path and not flags & AT_EMPTY_PATH:
        raise error(errno.ENOENT)
    fd = start(call, folder, path)
    return pin(call, fd, path, follow=not flags & AT_SYMLINK_NOFOLLOW) if path else (fd, locate(fd))


def _check_absent(parent: int, name: str) -> None:
    if os.access(name.rstrip("/"), os.F_OK, dir_fd=parent, follow_symlinks=False):
        raise error(errno.EEXIST)


def _announce_new(files: Files, parent: int, name: str, place: str, zone: int, is_folder: bool) -> None:
    if zone >= SHARED:
        files.recorder.creating(files.tag, parent, name, place, is_folder)
        files.announce(MADE if is_folder else WROTE, place)


def make_folder(files: Files, call: Call, path: int, mode: int, folder: int = AT_FDCWD) -> Answer:
    parent, name, place = named(files, call, folder, path)
    zone = files.check_new(parent, name, place, lambda: files.git(call))
    if zone == DIRECT:
        return CONTINUE
    if files.lock_for_role(place, zone) == "pointer":
        _check_absent(parent, name)
        files.require("pointer", place, None, (b"", stat.S_IFDIR), files.git(call))
    _announce_new(files, parent, name, place, zone, True)
    call.adopt_umask()
    os.mkdir(name, mode & 0o7777, dir_fd=parent)
    return 0


def make_node(files: Files, call: Call, path: int, mode: int, folder: int = AT_FDCWD) -> Answer:
    if (kind := stat.S_IFMT(mode & 0xFFFF)) not in NODES:
        raise error(errno.EPERM)
    parent, name, place = named(files, call, folder, path)
    zone = files.check_new(parent, name, place, lambda: files.git(call))
    if zone == DIRECT:
        return CONTINUE
    if role := files.lock_for_role(place, zone):
        _check_absent(parent, name)
        files.judge(role, parent, name, place, (b"", (kind or stat.S_IFREG) | mode & 0o777), files.git(call))
    _announce_new(files, parent, name, place, zone, False)
    call.adopt_umask()
    os.mknod(name, mode & 0xFFFF, dir_fd=parent)
    return 0


def make_symlink(files: Files, call: Call, text: int, path: int, folder: int = AT_FDCWD) -> Answer:
    files.lock_exclusively(resolved=False)
    target = os.fsencode(call.text(text))
    parent, name, place = named(files, call, folder, path)
    zone = files.check_new(parent, name, place, lambda: files.git(call))
    if zone == DIRECT:
        return CONTINUE
    if zone >= SHARED:
        _check_absent(parent, name)
        _check_link(files, call, parent, name, place, target)
    _announce_new(files, parent, name, place, zone, False)
    os.symlink(target, name, dir_fd=parent)
    return 0


def _check_link(files: Files, call: Call, parent: int, name: str, place: str, target: bytes) -> None:
    files.access.check_movable(parent, place)
    if role := files.access.role(place, link=True):
        files.judge(role, parent, name, place, (target, stat.S_IFLNK | 0o777), files.git(call))


def remove(files: Files, call: Call, path: int, folder: int = AT_FDCWD, flags: int = 0) -> Answer:
    parent, name, place = named(files, call, folder, path)
    zone = files.access.zone_at(parent, place)
    if zone == DIRECT:
        return CONTINUE
    if zone == CLOSED:
        if flags == AT_REMOVEDIR and files.access.host and _has_entries(parent, name):
            raise error(errno.ENOTEMPTY)  # Git tries this on each folder above a file that it removes.
        raise files.access.refuse_old(parent, name, place)
    if flags & ~AT_REMOVEDIR:
        raise error(errno.EINVAL)
    if zone >= SHARED:
        if not flags and (role := files.lock_for_role(place, zone)):
            _check_removal(files, call, role, parent, name, place)
        files.recorder.removing(files.tag, parent, name, place)
        files.announce(REMOVED if flags else WROTE, place)
    (os.rmdir if flags else os.unlink)(name, dir_fd=parent)
    return 0


def _check_removal(files: Files, call: Call, role: "roles.Role", parent: int, name: str, place: str) -> None:
    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):  # An empty folder protects nothing.
        files.judge(role, parent, name, place, None, files.git(call))


def _has_entries(parent: int, name: str) -> bool:
    path = f"{handle(parent)}/{name.rstrip('/')}"
    return not os.path.islink(path) and bool(os.listdir(path))


def link(
    files: Files,
    call: Call,
    path: int,
    new_path: int,
    folder: int = AT_FDCWD,
    new_folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    """A second name can change the file. Where that would get past a check, the call fails as it does across
    mounts, and package managers copy instead."""
    files.lock_exclusively(resolved=False)
    follow = 0 if flags & AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
    fd, source_place = pin_file(files, call, folder, path, flags & AT_EMPTY_PATH | follow)
    source_zone = files.access.zone_of_pinned(fd, source_place)
    parent, name, place = named(files, call, new_folder, new_path)
    if source_zone == CLOSED:
        raise error(errno.EXDEV)
    zone = files.check_new(parent, name, place, lambda: files.git(call))
    out_of_a_cache = zone >= SHARED > source_zone and files.access.is_cache(source_place)
    if (
        out_of_a_cache and not files.lock_for_role(place, zone) and not files.git(call)
    ):  # Git compares the inodes.
        return _copy(files, fd, source_place, (parent, name, place), zone)
    if (zone >= SHARED) != (source_zone >= SHARED):
        raise error(errno.EXDEV)
    if zone >= SHARED:
        _check_absent(parent, name)
        mode = os.fstat(fd).st_mode
        if files.lock_for_role(source_place, source_zone) or files.lock_for_role(place, zone):
            raise error(errno.EXDEV)
        if stat.S_ISLNK(mode):
            _check_link(files, call, parent, name, place, os.fsencode(os.readlink("", dir_fd=fd)))
        elif stat.S_ISREG(mode):
            files.recorder.writing(files.tag, fd, source_place)
            files.agent.note(WROTE, source_place)
        _announce_new(files, parent, name, place, zone, False)
    source = handle(fd).encode()
    return files.reparent(
        lambda: check(libc.linkat(AT_FDCWD, source, parent, os.fsencode(name), AT_SYMLINK_FOLLOW))
    )


def _copy(files: Files, fd: int, source_place: str, new: Entry, zone: int) -> int:
    """Stands in for a link out of a cache. Left to copy, a package manager makes five calls for each file."""
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode):
        raise error(errno.EXDEV)
    files.access.check_read(fd, source_place)
    parent, name, _ = new
    source = os.open(str(fd), os.O_RDONLY, dir_fd=own_descriptors())
    try:
        _announce_new(files, *new, zone, False)
        target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            left = found.st_size
            while left > 0 and (sent := os.sendfile(target, source, None, left)):
                left -= sent
            os.fchmod(target, found.st_mode & 0o777)
            os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
        except OSError:
            os.unlink(name, dir_fd=parent)
            raise
        finally:
            os.close(target)
    finally:
        os.close(source)
    return 0


def rename(
    files: Files,
    call: Call,
    path: int,
    new_path: int,
    folder: int = AT_FDCWD,
    new_folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
        raise error(errno.EINVAL)
    files.lock_exclusively(resolved=False)
    old, new = named(files, call, folder, path), named(files, call, new_folder, new_path)
    (parent, name, place), (new_parent, new_name, new_place) = old, new
    zone, new_zone = files.access.zone_at(parent, place), files.access.zone_at(new_parent, new_place)
    mode = os.lstat(name, dir_fd=parent).st_mode
    if zone == CLOSED:
        raise files.access.refuse_name(parent, place)
    if place == new_place + roles.LOCK and new_place in files.access.stand_ins.contents and not flags:
        return _replace_masked_settings(files, call, old, new)
    if new_zone == CLOSED:
        raise files.access.refuse_name(new_parent, new_place)
    files.access.check_movable(parent, place)
    if (zone >= SHARED) != (new_zone >= SHARED):
        raise error(errno.EXDEV)  # What is private was never checked, and can be swapped at any time.
    if zone >= SHARED and place != new_place:
        if flags == RENAME_NOREPLACE:
            _check_absent(new_parent, new_name)
        if flags == RENAME_EXCHANGE:
            if folder_moves.is_packaged(place) != folder_moves.is_packaged(new_place):
                raise error(errno.EXDEV)
            for each in (place, new_place):
                if (
                    folder_moves.has_meaning(files, each)
                    or folder_moves.leads_elsewhere(each)
                    or roles.is_git_output(each)
                ):
                    raise error(errno.EXDEV)
            if any(depth(path, (place, new_place)) for path in files.access.stand_ins.contents):
                raise error(errno.EXDEV)
        elif stat.S_ISDIR(mode):
            folder_moves.check_move(files, call, old, new)
        elif _move_as_copy(files, call, old, new, mode):
            return 0
        files.recorder.moving(files.tag, *old, *new, flags == RENAME_EXCHANGE)
        if flags == RENAME_EXCHANGE:
            files.announce(EXCHANGED, f"{place}\0{new_place}")
        elif stat.S_ISDIR(mode):
            files.announce(MOVED, f"{place}\0{new_place}")
        else:
            files.announce(WROTE, new_place)
    files.reparent(
        lambda: check(libc.renameat2(parent, os.fsencode(name), new_parent, os.fsencode(new_name), flags))
    )
    files.access.follow_moves()
    return 0


def _move_as_copy(files: Files, call: Call, old: Entry, new: Entry, mode: int) -> bool:
    """Checks the move of a file. One to a protected name lands as a copy, as the command may have it open."""
    (parent, name, place), (new_parent, new_name, new_place) = old, new
    new_zone = files.check_new(new_parent, new_name, new_place, lambda: files.git(call))
    role, new_role = (
        files.lock_for_role(place, files.access.zone(place)),
        files.lock_for_role(new_place, new_zone),
    )
    if role:
        _check_removal(files, call, role, parent, name, place)
    if stat.S_ISLNK(mode):
        _check_link(files, call, *new, os.fsencode(os.readlink(name, dir_fd=parent)))
    if stat.S_ISLNK(mode) or not new_role:
        return False
    found, version = os.lstat(name, dir_fd=parent), staging.version_at(parent, name)
    if version is None or new_name.endswith("/"):
        raise error(errno.ENOENT if version is None else errno.ENOTDIR)
    files.judge(new_role, *new, version, files.git(call))
    files.replace(*new, version, (found.st_atime_ns, found.st_mtime_ns))
    files.recorder.removing(files.tag, parent, name, place)
    files.announce(WROTE, place)
    os.unlink(name, dir_fd=parent)
    return True


def _replace_masked_settings(files: Files, call: Call, old: Entry, new: Entry) -> int:
    """Git has edited a stand-in. The agent judges the change and makes it, since only it has the secrets."""
    (parent, name, place), version = old, staging.version_at(*old[:2])
    if files.access.role(place) != "config" or not version or not stat.S_ISREG(version[1]):
        raise files.access.refuse_name(new[0], new[2])
    shown = files.access.stand_ins.contents[new[2]], version[1]
    files.require("masked config", new[2], shown, version, files.git(call))
    files.recorder.removing(files.tag, parent, name, place)
    files.announce(WROTE, place)
    os.unlink(name, dir_fd=parent)
    return 0
