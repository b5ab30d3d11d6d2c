"""Asks the kernel whether a file is in use. The broker loads this too."""

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import stat
import sys


def is_open(path: str, *, to_write: bool = False) -> bool:
    """Whether any process has that regular file open. The kernel grants a lease only if none has.

    Only Linux can tell, and only to the file's owner.
    """
    if sys.platform != "linux":
        return False
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, _signal.SIGURG)  # A broken lease would send SIGIO, which kills.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK if to_write else fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    finally:
        os.close(fd)
    return False
