"""The calls in the life of a protected file: opened to write, looked at, closed, and then relied on."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct

from sandbox.broker import staging
from sandbox.broker.call import CONTINUE, error, read_whole
from sandbox.broker.file_state import is_lock
from sandbox.broker.resolve import AT_FDCWD, handle, pin_parent
from sandbox.kernel import syscalls
from sandbox.protection.change_notes import WROTE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.broker.call import Answer, Call, Descriptor
    from sandbox.broker.file_state import Files
    from sandbox.broker.messages import Version
    from sandbox.protection.roles import Role

_STATUS = ctypes.create_string_buffer(144 if os.uname().machine == "x86_64" else 128)  # a `struct stat`
_SIZE_AT = 48  # in it, on both architectures


def stage_new(
    files: Files, call: Call, role: Role, parent: int, name: str, place: str, flags: int, mode: int
) -> Descriptor:
    if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
        raise error(errno.EEXIST)
    if not os.access(handle(parent), os.W_OK, effective_ids=True):
        raise error(errno.EACCES)
    mode &= 0o777 & ~call.umask()
    if is_lock(role, name):  # It must keep other gits out at once.
        files.recorder.creating(files.tag, parent, name, place, False)
        files.announce(WROTE, place)
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent))
    staged = _stage(files, call, parent, name, None, (b"", stat.S_IFREG | mode))
    if is_lock(role, name):
        staged.hold_lock()
    return staged.hand_out(call, flags)


def stage_existing(files: Files, call: Call, fd: int, place: str, flags: int) -> Descriptor:
    if not os.access(handle(fd), os.W_OK, effective_ids=True):
        raise error(errno.EACCES)
    parent, name, _ = pin_parent(call, AT_FDCWD, place)
    content, mode = staging.version_at(parent, name) or (b"", 0)
    if not stat.S_ISREG(mode):
        raise error(errno.ESTALE)
    if len(content) > staging.MAX_SIZE and not flags & os.O_TRUNC:
        raise error(errno.EFBIG)
    version = b"" if flags & os.O_TRUNC else content, mode
    return _stage(files, call, parent, name, content, version).hand_out(call, flags)


def _stage(
    files: Files, call: Call, parent: int, name: str, base: bytes | None, version: Version
) -> staging.Staged:
    if len(files.staged) >= staging.MAX_STAGED:
        raise error(errno.ENFILE)
    files.staged.append(staging.Staged(files.tag, files.git(call), parent, name, base, version))
    return files.staged[-1]


def _staged_at(files: Files, call: Call, fd: int) -> staging.Staged | None:
    try:
        found = os.stat(f"/proc/{call.thread}/fd/{fd}") if files.staged else None
    except OSError:
        return None
    return next((s for s in files.staged if found and os.path.samestat(found, os.fstat(s.fd))), None)


def close(files: Files, call: Call, fd: int) -> Answer:
    """May continue, as closing changes no file."""
    staged = _staged_at(files, call, fd)
    if staged and (staged.version() != staged.seen or not _has_another(files, call, fd, staged)):
        _land(files, call, staged)
    return CONTINUE


def _has_another(files: Files, call: Call, fd: int, staged: staging.Staged) -> bool:
    """A shell moves the descriptor before anything is written."""
    others = (int(number) for number in os.listdir(f"/proc/{call.thread}/fd"))
    return any(number != fd and _staged_at(files, call, number) is staged for number in others)


def _land(files: Files, call: Call, staged: staging.Staged) -> None:
    staged.git = staged.git or files.git(call)
    files.land(staged)


def describe(files: Files, call: Call, fd: int, value: int, path: int = 0) -> Answer:
    """`fstat`. Git keeps the answer in its index, and takes a file whose inode differs for a changed one."""
    masked = files.access.stand_ins.place_of_copy(f"/proc/{call.thread}/fd/{fd}")
    if masked and not (path and call.text(path)):  # `cp` refuses a file that is not the one that it listed.
        syscalls.call("newfstatat", AT_FDCWD, masked, _STATUS, 0x100)
        struct.pack_into("q", _STATUS, _SIZE_AT, os.stat(f"/proc/{call.thread}/fd/{fd}").st_size)
        call.write(value, _STATUS.raw)
        return 0
    staged = _staged_at(files, call, fd)
    if not staged or (path and call.text(path)) or staged.version() == staged.seen:
        return CONTINUE  # Looking changes no file.
    _land(files, call, staged)
    syscalls.call("newfstatat", staged.parent, staged.name, _STATUS, 0x100)
    call.write(value, _STATUS.raw)
    return 0


def start_program(files: Files, call: Call) -> Answer:
    """By now all that the command has closed has landed, so the program finds it. It may continue."""
    try:
        if read_whole(f"/proc/{call.thread}/comm") == b"git\n":
            files.agent.starting_git(call)
    except OSError:
        pass  # It has been killed.
    return CONTINUE
