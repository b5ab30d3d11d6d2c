#!/usr/bin/python3 -IS
"""Makes this Python look like a Mac's, and stands in for sandbox-exec. It tests our code, and not Seatbelt.

As a plug-in, `pytest -p tests.support.darwin` runs any test that way. As a program it is the stand-in: it
checks that the profile is well formed, keeps it in the agent's home, and confines nothing.
"""

import _socket
import errno
import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys

ONLY_ON_LINUX = {
    os: "O_PATH O_TMPFILE O_NOATIME memfd_create pidfd_open eventfd pipe2 listxattr getxattr setxattr "
    "removexattr sched_getaffinity splice copy_file_range fdatasync posix_fadvise posix_fallocate waitid "
    "getresuid getresgid setresuid unshare setns getrandom",
    select: "epoll POLLRDHUP",
    resource: "prlimit RLIMIT_RTTIME RLIMIT_LOCKS RLIMIT_MSGQUEUE",
    fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS FICLONE",
    signal: "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN",
    **dict.fromkeys(
        (socket, _socket),
        "SOCK_CLOEXEC SOCK_NONBLOCK SOCK_SEQPACKET SO_PEERCRED SO_PASSCRED SO_DOMAIN MSG_CMSG_CLOEXEC "
        "MSG_NOSIGNAL TCP_KEEPIDLE AF_NETLINK",
    ),
}
USER_FOLDERS = {65537: "T", 65538: "C"}  # confstr's _CS_DARWIN_USER_TEMP_DIR and _CS_DARWIN_USER_CACHE_DIR
HERE = os.path.abspath(__file__)
PRELUDE = f"exec(open({HERE!r}).read(), mac := dict(__name__='mac', __file__={HERE!r})); mac['pretend']"


def _no_proc(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], str | bytes):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if os.fsdecode(arguments[0]).startswith("/proc") and caller.startswith(
            ("agent", "sandbox", "policies")
        ):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


def pretend(agent=True):
    """`agent` is False in a launcher, which has no site-packages."""
    if agent:
        import shutil
        import sysconfig
        import tempfile

        tempfile._O_TMPFILE_WORKS, shutil._copyxattr = False, lambda *_, **__: None

        sysconfig.get_config_vars()  # they are found by the name of the platform
        for name in (
            "asyncio",
            "ctypes",
            "psutil",
            "urllib.request",
        ):  # these look at the real system
            __import__(name)
    for module, names in ONLY_ON_LINUX.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.platform = "darwin"
    sys.modules.update(pyseccomp=None, landlock=None)
    sys.addaudithook(_no_proc)
    if agent:
        from sandbox.backends.seatbelt import backend, self_test

        confstr = os.confstr
        os.confstr = lambda name: (
            f"{os.path.dirname(os.environ['HOME'])}/folders/{USER_FOLDERS[name]}/"
            if name in USER_FOLDERS
            else confstr(name)
        )
        # The check at start would find, rightly, that the stand-in confines nothing.
        backend.SANDBOX_EXEC, self_test.failures = HERE, lambda wrap: {}


def pytest_configure():
    pretend()


if __name__ == "__main__":
    sys.path.append(os.path.dirname(HERE).removesuffix("/tests/support"))
    from tests.sandbox.backends.seatbelt.evaluator import parse

    end = sys.argv.index("--")
    profile, command = sys.argv[1:end], sys.argv[end + 1 :]
    parse(profile[1])
    homes = [word.partition("=")[2].removeprefix("/private") for word in profile if word.endswith("/.agent")]
    if homes and os.path.isdir(homes[0]):
        with open(f"{homes[0]}/profiles.jsonl", "a") as file:
            print(json.dumps(profile), file=file)
    if "-c" in command and "-I" in command:
        command[command.index("-c") + 1] = f"{PRELUDE}(False)\n{command[command.index('-c') + 1]}"
    os.execv(command[0], command)
