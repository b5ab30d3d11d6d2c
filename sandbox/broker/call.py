"""One system call that a command is waiting in, and the ways to answer it."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
import sys

from sandbox.linux.syscalls import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# From linux/seccomp.h.
RECEIVE, SEND, ID_VALID, ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
FLAG_CONTINUE, AND_SEND = 1, 2
NOTIFICATION = struct.Struct("=QI4xi12x48s")
RESPONSE = struct.Struct("=QqiI")
ADDITION = struct.Struct("=QIIII")
PATH_MAX = 4096
ENCODING = sys.getfilesystemencoding()  # `os.fsdecode` costs a call more
ID, SPAN = struct.Struct("=Q"), struct.Struct("PN")
MAX_READ = 65536  # the largest extended attribute
_ONE, _NONE = ctypes.c_long(1), ctypes.c_long(0)
_BUFFER = ctypes.create_string_buffer(MAX_READ)  # Only the broker's main thread reads a caller's memory.
_READ = memoryview(_BUFFER)
_INTO_BUFFER = SPAN.pack(ctypes.addressof(_BUFFER), MAX_READ)


class Descriptor:
    """The call returns a copy of this descriptor of ours."""

    def __init__(self, fd: int, close_on_exec: bool, at_once: bool = False) -> None:
        """`at_once` is quicker, but the caller runs on before we have closed ours."""
        self.at_once = at_once
        self.fd = fd
        self.close_on_exec = close_on_exec


class Slow:
    """Work that may block, and so runs in a thread. A signal makes it raise EINTR."""

    def __init__(self, work: Callable[[], int | Descriptor]) -> None:
        self.work = work


class Continue:
    """The kernel runs the call itself.

    The caller's other threads can change its memory and descriptors first. So each use says why
    the call is safe whatever they then hold.
    """


CONTINUE = Continue()
Answer = int | Descriptor | Slow | Continue


def error(number: int) -> OSError:
    return OSError(number, "")  # Only the number reaches the command.


def check(result: int) -> int:
    """For calls into the C library."""
    if result < 0:
        raise error(ctypes.get_errno())
    return result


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

    def __init__(self, listener: int) -> None:
        buffer = bytearray(NOTIFICATION.size)
        fcntl.ioctl(listener, RECEIVE, buffer)
        self.id: int
        self.thread: int
        self.number: int
        self.registers: bytes
        self.id, self.thread, self.number, self.registers = NOTIFICATION.unpack(buffer)
        self._listener = listener
        self._held: list[int] = []

    def confirm(self) -> None:
        """Raises unless the caller still waits in this very call."""
        fcntl.ioctl(self._listener, ID_VALID, ID.pack(self.id))

    def hold(self, fd: int) -> int:
        """Keeps a descriptor open until the call is answered."""
        self._held.append(fd)
        return fd

    def read(self, address: int, size: int) -> bytes:
        data = self._read_some(address, size) if size else b""
        if len(data) < size:
            raise error(errno.EFAULT)
        return data

    def text(self, address: int) -> str:
        for size in (256, PATH_MAX):
            text, end, _ = self._read_some(address, size).partition(b"\0")
            if end:
                return text.decode(ENCODING, "surrogateescape")
        raise error(errno.ENAMETOOLONG if len(text) == PATH_MAX else errno.EFAULT)

    def _read_some(self, address: int, size: int) -> bytes:
        """The first way is quicker, but some containers refuse it."""
        theirs = SPAN.pack(address, size)
        if (count := libc.process_vm_readv(self.thread, _INTO_BUFFER, _ONE, theirs, _ONE, _NONE)) >= 0:
            data = _READ[:count].tobytes()
        else:
            memory = self.hold(os.open(f"/proc/{self.thread}/mem", os.O_RDONLY))
            try:
                data = os.pread(memory, size, address)
            except (OSError, OverflowError):
                raise error(errno.EFAULT) from None
        self.confirm()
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
            fd = self.hold(os.open(f"/proc/{self.thread}/{entry}", os.O_PATH))
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        self.confirm()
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

    def adopt_umask(self) -> None:
        os.umask(self.status(b"Umask", 8))

    def give(self, descriptor: Descriptor) -> int:
        """Copies a descriptor into the caller, and returns its number there."""
        mode = os.O_CLOEXEC if descriptor.close_on_exec else 0
        request = bytearray(ADDITION.pack(self.id, AND_SEND * descriptor.at_once, descriptor.fd, 0, mode))
        return int(fcntl.ioctl(self._listener, ADD_FD, request))

    def answer(self, result: int | Descriptor | Continue) -> None:
        """A negative number is an error, as from the kernel."""
        answered = False
        if isinstance(result, Descriptor):
            try:
                answered, result = result.at_once, self.give(result)
            except OSError as failure:
                result = -(failure.errno or errno.EIO)
        # First let go, or the caller could find its new program busy, or its pipe still open.
        while self._held:
            os.close(self._held.pop())
        if answered:
            return
        if isinstance(result, Continue):
            response = RESPONSE.pack(self.id, 0, 0, FLAG_CONTINUE)
        else:
            response = RESPONSE.pack(self.id, max(result, 0), min(result, 0), 0)
        try:
            fcntl.ioctl(self._listener, SEND, response)
        except FileNotFoundError:
            pass  # The caller was killed meanwhile.
