"""Makes a sandbox's namespaces, and a view of the file system for each of its launchers.

    mounter      outside the pid namespace, where commands cannot see it; takes requests from the host
    └─ init      pid 1: forks launchers, and takes every process along when it ends
       └─ broker ── launcher ── commands, once for each set of permissions

Mounting has a process of its own because Landlock forbids it, and launchers need a common domain.
"""

from __future__ import annotations

import _socket
import _struct
import fcntl
import os
import select

from sandbox.backends.linux import init, rootfs
from sandbox.backends.linux.rootfs import HOST, PLAIN, SHARED, VIEW, Opened, mount
from sandbox.common import folders
from sandbox.ipc import protocol
from sandbox.kernel import landlock
from sandbox.kernel.syscalls import CAP_NET_ADMIN, CAP_SYS_ADMIN, CAP_SYS_CHROOT, call, capabilities

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandbox.ipc.requests import Guard, MounterRequest, MountKind, RootFileSystem, StandIns

_NEWIPC, _NEWUSER, _NEWPID, _NEWNET = 0x08000000, 0x10000000, 0x20000000, 0x40000000
_NEEDED = 1 << CAP_SYS_ADMIN | 1 << CAP_NET_ADMIN | 1 << CAP_SYS_CHROOT
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CLONE = 1  # OPEN_TREE_CLONE
_stand_ins: dict[str, int] = {}  # a number for each path that has had one


def main(control: _socket.socket, abi_cap: int | None) -> NoReturn:
    abi = landlock.kernel_abi(abi_cap)
    has_user_namespace = _enter_namespaces()
    proc = os.open("/proc/self", os.O_PATH)
    _enter_staging_root()
    ours, theirs = _socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        control.close()
        os.close(proc)
        init.main(theirs, abi, has_user_namespace)
    theirs.close()
    discarded: list[str] = []
    try:
        mounter = _Mounter(proc, ours, abi, discarded)
        protocol.receive(ours, len(protocol.READY), [])
        protocol.send(control, protocol.READY)
        while ours not in select.select([control, ours], [], [])[0]:  # init speaks only by ending
            protocol.answer(control, mounter.handle)
    except OSError as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        ours.close()
        os.waitpid(pid, 0)  # returns when every process in the namespace is dead
        for folder in discarded:
            folders.remove(HOST + folder)
        os._exit(0)


def _enter_namespaces() -> bool:
    """True if that took a user namespace. Root does without one, to keep its access to other users' files."""
    uid, gid = os.geteuid(), os.getegid()
    has_user_namespace = uid != 0 or capabilities() & _NEEDED != _NEEDED
    call("unshare", init.NEWNS | _NEWIPC | _NEWPID | _NEWNET | (_NEWUSER if has_user_namespace else 0))
    if has_user_namespace:
        init.write_setting("/proc/self/setgroups", "deny")
        init.write_setting("/proc/self/uid_map", f"{uid} {uid} 1")
        init.write_setting("/proc/self/gid_map", f"{gid} {gid} 1")
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(probe.fileno(), _SIOCSIFFLAGS, _struct.pack("16sH22x", b"lo", _IFF_UP))
    probe.close()
    return has_user_namespace


def _enter_staging_root() -> None:
    """Moves into an empty root that holds the host's files, and what the launchers share."""
    mount("none", "/", None, rootfs.MS_REC | rootfs.MS_PRIVATE)  # nothing that we mount reaches the host
    mount("tmpfs", "/dev", "tmpfs", PLAIN, "mode=0755")
    for folder in (HOST, VIEW, SHARED, "/proc", f"{SHARED}/pts"):
        os.mkdir("/dev" + folder)
    call("pivot_root", "/dev", "/dev" + HOST)
    os.chdir("/")
    mount("devpts", f"{SHARED}/pts", "devpts", rootfs.MS_NOSUID, "newinstance,ptmxmode=0666,mode=0620")


class _Mounter:
    def __init__(self, proc: int, to_init: _socket.socket, abi: int, discarded: list[str]) -> None:
        self.discarded = discarded
        self.proc = proc
        self.to_init = to_init
        self.abi = abi
        self.staging = os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
        self.views: dict[int, tuple[int, set[str]]] = {}  # each one's namespace and mount points
        self.placeholders: set[str] = set()
        self.enter(self.staging)

    def enter(self, namespace: int) -> None:
        call("setns", namespace, init.NEWNS)
        self.name_by_descriptor()

    def name_by_descriptor(self) -> None:
        os.fchdir(self.proc)
        os.chdir("fd")

    def handle(self, request: MounterRequest, reply: _socket.socket, fds: list[int]) -> None:
        match request[0]:
            case "launch":
                return protocol.send_descriptor(reply, self.launch(fds, *request[1:]))
            case "abi":
                return protocol.send_reply(reply, protocol.DONE, self.abi)
            case "discard":  # a folder of the host's, to be removed however the sandbox ends
                self.discarded.append(request[1])
            case "overlay":
                self.overlay(*request[1:])
            case "repair":
                self.repair(*request[1:])
            case "release":
                self.release(request[1])
            case _:
                protocol.unknown(request)
        return protocol.send_reply(reply, protocol.DONE, 0)

    def overlay(self, cache: str, upper: str, work: str) -> None:
        """Once for each cache and private home: all their launchers see the same overlay."""
        target = staging_path("cache", upper)
        os.makedirs(target, exist_ok=True)
        with Opened(HOST + cache) as lower, Opened(HOST + upper) as top, Opened(HOST + work) as scratch:
            _remove_volatile_mark(scratch)
            # Without `volatile`, unmounting would wait for the whole disk to be flushed.
            layers = f"lowerdir={lower},upperdir={top},workdir={scratch}"
            mount("overlay", target, "overlay", PLAIN, f"userxattr,volatile,{layers}")

    def launch(
        self, fds: list[int], number: int, plan: RootFileSystem, processes: int | None, confinement: object
    ) -> int:
        """`fds` holds the new launcher's control socket, then its broker's. Returns its mountinfo."""
        for path, content in plan["stand_ins"]:
            rootfs.write_stand_in(_stand_in(path), content)
        mounts = [
            (path, kind, outer, _source(path, kind, real)) for path, kind, outer, real in plan["mounts"]
        ]
        mount("tmpfs", "/", None, rootfs.MS_REMOUNT | PLAIN, f"size={plan['temp_size']}")
        call("unshare", init.NEWNS)
        try:
            self.name_by_descriptor()
            self.placeholders.update(rootfs.build(mounts, plan["pins"]))
            namespace = os.open("ns/mnt", os.O_RDONLY, dir_fd=self.proc)
            self.views[number] = namespace, {mount[0] for mount in mounts}
            mountinfo = os.open("mountinfo", os.O_RDONLY, dir_fd=self.proc)
        finally:
            self.enter(self.staging)
        protocol.send_request(self.to_init, (processes, confinement), [namespace, *fds])
        return mountinfo

    def repair(self, number: int, guarded: list[Guard], pins: list[str], stand_ins: StandIns) -> None:
        copies = {}  # of each stand-in's mount, as the staging root is out of sight from the view
        try:
            for path, content in stand_ins:
                rootfs.write_stand_in(_stand_in(path), content)
                copies[path] = call("open_tree", -1, _stand_in(path), _CLONE | os.O_CLOEXEC)
            self.enter(self.views[number][0])
            rootfs.repair(guarded, pins, copies)
        finally:
            protocol.close_all(list(copies.values()))
            self.enter(self.staging)

    def release(self, number: int) -> None:
        """Lets a view go, and the empty mount points that only it needed."""
        if number in self.views:
            os.close(self.views.pop(number)[0])
        for path in self.placeholders.difference(*(paths for _, paths in self.views.values())):
            self.placeholders.remove(path)
            folder, name = os.path.split(path)
            leftover = f"{staging_path('private', folder)}/{name}"
            try:
                (os.rmdir if os.path.isdir(leftover) else os.unlink)(leftover)
            except OSError:
                pass  # commands have made it their own


def _remove_volatile_mark(work: str) -> None:
    """The kernel refuses a layer that it may not have flushed. A cache is not worth that care."""
    try:
        os.unlink(f"{work}/work/incompat/volatile/dirty")
    except FileNotFoundError:
        pass  # The layer is new, or was unmounted cleanly.
    for folder in ("incompat/volatile", "incompat"):
        if os.path.isdir(f"{work}/work/{folder}"):
            os.rmdir(f"{work}/work/{folder}")


def staging_path(kind: str, path: str) -> str:
    return f"{SHARED}/{kind}{path}"


def _stand_in(path: str) -> str:
    """One file serves every view. It has a number, as its path may name a folder later."""
    return staging_path("stand-in", f"-{_stand_ins.setdefault(path, len(_stand_ins))}")


def _source(path: str, kind: MountKind, real: str) -> str:
    """Where in the staging root a mount comes from."""
    if kind == "stand-in":
        return _stand_in(path)
    if kind == "private" and not os.path.isdir(staging_path(kind, path)):
        os.makedirs(staging_path(kind, path))
        os.chmod(staging_path(kind, path), 0o1777)
    return (
        staging_path(kind, real)
        if kind in ("private", "cache")
        else "/proc"
        if kind == "proc"
        else HOST + real
    )
