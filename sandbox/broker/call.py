"""One system call that a command is waiting in, and the ways to answer it."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys
from fcntl import ioctl
from resource import prlimit

from sandbox.kernel.syscalls import libc
from sandbox.kernel.tags import RLIMIT_LOCKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# From linux/seccomp.h.
RECEIVE, SEND, ID_VALID, ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
FLAG_CONTINUE, SET_FD, AND_SEND = 1, 1, 2
NOTIFICATION = struct.Struct("=8sI4xi12x48s")
RESPONSE = struct.Struct("=8sqiI")
ADDITION = struct.Struct("=8sIIII")

PATH_MAX = 4096
ENCODING = sys.getfilesystemencoding()  # `os.fsdecode` costs a call more
SPAN = struct.Struct("PN")
MAX_READ = 65536  # the largest extended attribute
MAX_STATUS_FILES = 64
_BLANK = bytes(NOTIFICATION.size)
_BUFFER = ctypes.create_string_buffer(MAX_READ)  # Only the broker's main thread reads a caller's memory.
_READ = memoryview(_BUFFER)
_INTO_BUFFER = SPAN.pack(ctypes.addressof(_BUFFER), MAX_READ)
_ONE, _NONE = ctypes.c_void_p(1), None  # whole registers, which ctypes passes with no conversion
_read_memory = libc.process_vm_readv
_umask = -1  # the broker's own, once it has taken a caller's
_status_files: dict[int, int] = {}  # by thread; reading one again costs half as much as opening it


class Descriptor:
    """The call returns a copy of this descriptor of ours."""

    __slots__ = ("at_once", "close_on_exec", "fd", "number")

    def __init__(self, fd: int, close_on_exec: bool, at_once: bool = False, number: int = 0) -> None:
        """`at_once` is quicker, but the caller runs on before we have closed ours, and a program is busy
        for as long as anyone has it open to write.

        `number` is what the copy is to be, in place of the lowest that is free.
        """
        self.fd = fd
        self.close_on_exec = close_on_exec
        self.at_once = at_once
        self.number = number


class Slow:
    """Work that may block, and so runs in a thread. A signal makes it raise EINTR."""

    def __init__(self, work: Callable[[], int | Descriptor]) -> None:
        self.work = work


class Continue:
    """The kernel runs the call itself.

    The caller's other threads can change its memory and descriptors first. So each use says why
    the call is safe whatever they then hold.
    """


class Wait(Exception):
    """The agent has been asked. The call is put aside, and handled again from the start once it answers."""


CONTINUE = Continue()
Answer = int | Descriptor | Slow | Continue


def error(number: int) -> OSError:
    return OSError(number, "")  # Only the number reaches the command.


def check(result: int) -> int:
    """For calls into the C library."""
    if result < 0:
        raise error(ctypes.get_errno())
    return result


def drop_umask() -> None:
    """After a call. A usual one is kept, since it does the journal's files no harm."""
    global _umask
    if _umask & 0o700:
        os.umask(_umask := 0o077)


def status_of(pid: int) -> bytes:
    return read_whole(f"/proc/{pid}/status")


def read_whole(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 65536), b""))
    finally:
        os.close(fd)


def field(text: bytes, name: bytes, base: int = 10) -> int:
    """A number from a `status` or `fdinfo` file. The kernel escapes line ends in a process's name."""
    found = text.partition(b"\n" + name + b":")[2].split(None, 1)
    if not found:
        raise error(errno.EBADF)
    return int(found[0], base)


class Call:
    """A process id can be reused, so all that is read through /proc is followed by `confirm`."""

    __slots__ = ("_held", "_listener", "id", "number", "registers", "thread")
    id: bytes
    thread: int
    number: int
    registers: bytes

    def __init__(self, listener: int) -> None:
        self.id, self.thread, self.number, self.registers = NOTIFICATION.unpack(
            ioctl(listener, RECEIVE, _BLANK)
        )
        self._listener = listener
        self._held: list[int] = []

    def tag(self) -> int:
        """Names the command that the caller belongs to. No command can change its own."""
        return prlimit(self.thread, RLIMIT_LOCKS)[0]

    def confirm(self) -> None:
        """Raises unless the caller still waits in this very call."""
        ioctl(self._listener, ID_VALID, self.id)

    def hold(self, fd: int) -> int:
        """Keeps a descriptor open until the call is answered."""
        self._held.append(fd)
        return fd

    def let_go(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def read(self, address: int, size: int) -> bytes:
        data = self._read_some(address, size) if size else b""
        if len(data) < size:
            raise error(errno.EFAULT)
        return data

    def text(self, address: int) -> str:
        text, end, _ = self._read_some(address, 256).partition(b"\0")
        if not end:
            text, end, _ = self._read_some(address, PATH_MAX).partition(b"\0")
            if not end:
                raise error(errno.ENAMETOOLONG if len(text) == PATH_MAX else errno.EFAULT)
        return text.decode(ENCODING, "surrogateescape")

    def _read_some(self, address: int, size: int) -> bytes:
        """The first way is quicker, but some containers refuse it."""
        count = _read_memory(self.thread, _INTO_BUFFER, _ONE, SPAN.pack(address, size), _ONE, _NONE)
        if count >= 0:
            data = _READ[:count].tobytes()
        else:
            memory = self.hold(os.open(f"/proc/{self.thread}/mem", os.O_RDONLY))
            try:
                data = os.pread(memory, size, address)
            except (OSError, OverflowError):
                raise error(errno.EFAULT) from None
        ioctl(self._listener, ID_VALID, self.id)
        return data

    def write(self, address: int, data: bytes) -> None:
        """The `linux` backend's /proc is read-only, and some containers refuse the other way."""
        try:
            memory = self.hold(os.open(f"/proc/{self.thread}/mem", os.O_WRONLY))
        except OSError:
            buffer = ctypes.create_string_buffer(data)
            ours, theirs = (SPAN.pack(at, len(data)) for at in (ctypes.addressof(buffer), address))
            self.confirm()
            check(libc.process_vm_writev(self.thread, ours, _ONE, theirs, _ONE, _NONE))
        else:
            self.confirm()
            os.pwrite(memory, data, address)

    def pin(self, entry: str) -> int:
        """Pins what the caller's `cwd` or `fd/N` refers to."""
        try:
            fd = os.open(f"/proc/{self.thread}/{entry}", os.O_PATH)
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        self._held.append(fd)
        ioctl(self._listener, ID_VALID, self.id)
        return fd

    def describe(self, fd: int) -> bytes:
        try:
            text = read_whole(f"/proc/{self.thread}/fdinfo/{fd}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        self.confirm()
        return text

    def status(self, name: bytes, base: int = 10) -> int:
        value = field(status_of(self.thread), name, base)
        self.confirm()
        return value

    def umask(self) -> int:
        """An open `status` file stays with its thread, and fails once that has ended."""
        try:
            text = os.pread(_status_files[self.thread], 128, 0)
        except (KeyError, ProcessLookupError):
            while self.thread in _status_files or len(_status_files) >= MAX_STATUS_FILES:
                os.close(_status_files.popitem()[1])
            _status_files[self.thread] = os.open(f"/proc/{self.thread}/status", os.O_RDONLY)
            self.confirm()
            text = os.pread(_status_files[self.thread], 128, 0)
        return int(text.partition(b"\nUmask:\t")[2][:4], 8)

    def adopt_umask(self) -> None:
        """Only once the journal has been told, as its own files must not get this."""
        global _umask
        if (wanted := self.umask()) != _umask:
            os.umask(_umask := wanted)

    def give(self, descriptor: Descriptor) -> int:
        """Copies a descriptor into the caller, and returns its number there."""
        how = AND_SEND * descriptor.at_once | (SET_FD if descriptor.number else 0)
        mode = os.O_CLOEXEC if descriptor.close_on_exec else 0
        request = bytearray(ADDITION.pack(self.id, how, descriptor.fd, descriptor.number, mode))
        return int(ioctl(self._listener, ADD_FD, request))

    def answer(self, result: int | Descriptor | Continue) -> None:
        """A negative number is an error, as from the kernel."""
        if isinstance(result, Descriptor):
            try:
                at_once, result = result.at_once, self.give(result)
                if at_once:
                    return self.let_go()
            except OSError as failure:
                result = -(failure.errno or errno.EIO)
        # First let go, or the caller could find its new program busy, or its pipe still open.
        self.let_go()
        if isinstance(result, Continue):
            response = RESPONSE.pack(self.id, 0, 0, FLAG_CONTINUE)
        else:
            response = (
                RESPONSE.pack(self.id, 0, result, 0) if result < 0 else RESPONSE.pack(self.id, result, 0, 0)
            )
        try:
            ioctl(self._listener, SEND, response)
        except FileNotFoundError:
            pass  # The caller was killed meanwhile.
        return None
