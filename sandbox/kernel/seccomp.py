"""Loads a filter that `filters` compiled, and compiles one when asked to."""

from __future__ import annotations

import _struct
import ctypes
import os
import sys

from sandbox.ipc import protocol
from sandbox.kernel import tags
from sandbox.kernel.syscalls import PR_SET_NO_NEW_PRIVS, call, memfd_create, prctl

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from typing import Any

_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
# The launcher must tag commands, and they must not untag themselves, under one filter. So the filter lets the
# tag be set only with a password in an unused argument. Each launcher draws its own.
_password = b""


def load(program: bytes, *, listener: bool = False, flags: int = 0) -> int:
    """Cannot be undone. Returns the notification descriptor, if `listener` asks for one."""
    global _password
    _password = _password or os.urandom(8)
    blank = _struct.pack("Q", tags.PASSWORD_PLACEHOLDER)
    program = program.replace(blank[:4], _password[:4]).replace(blank[4:], _password[4:])
    code = ctypes.create_string_buffer(program, len(program))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header = _struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return call("seccomp", _SET_MODE_FILTER, flags | (_NEW_LISTENER if listener else 0), header)


def set_tag(tag: int) -> bool:
    """What `serve` tags commands with, once a filter is loaded."""
    limit = _struct.pack("qq", tag, tags.UNTAGGED)
    try:
        call("prlimit64", 0, tags.RLIMIT_LOCKS, limit, None, _struct.unpack("q", _password)[0])
    except OSError:
        return False
    return True


def main(control: _socket.socket, plan: tuple[str, list[Any]]) -> None:
    """Compiles in an interpreter of its own, because importing pyseccomp runs programs found on PATH."""
    folder, rules = plan
    os.environ["PATH"] = "/usr/bin:/bin:/usr/sbin:/sbin"
    sys.path.append(folder)
    try:
        import pyseccomp
    except (ImportError, RuntimeError) as error:
        sys.exit(f"{error}: install libseccomp (the package libseccomp2 on Debian and Ubuntu)")

    compiled = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    # A 32-bit or x32 call has other numbers, and would walk past every rule.
    compiled.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for syscall, action, conditions in rules:
        compiled.add_rule(action, syscall, *(pyseccomp.Arg(*condition) for condition in conditions))
    with open(memfd_create("filter"), "w+b") as file:
        compiled.export_bpf(file)
        file.seek(0)
        protocol.send(control, protocol.READY)
        protocol.send_reply(control, protocol.DONE, 0, file.read())
