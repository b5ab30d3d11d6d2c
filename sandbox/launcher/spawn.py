"""Starts one command in a session of its own, with clean signals."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import resource
import termios
import time

from sandbox.kernel import tags

INTERRUPTED = (
    -_signal.SIGINT,
    128 + _signal.SIGINT,
    -_signal.SIGKILL,
)  # the last: a script that was cut short
_IGNORED_BY_PYTHON = (_signal.SIGPIPE, _signal.SIGXFSZ)
_PASSED_ON = (
    _signal.SIGHUP,
    _signal.SIGINT,
    _signal.SIGQUIT,
    _signal.SIGTERM,
    _signal.SIGUSR1,
    _signal.SIGUSR2,
)


def spawn(argv: list[str], env: dict[str, str], stdio: list[int], terminal: int | None) -> int:
    """Runs in the current directory. `terminal` becomes the controlling one."""
    program = _find(argv[0], env.get("PATH", os.defpath))
    if terminal is None:
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
        try:
            return os.posix_spawn(
                program,
                argv,
                env,
                file_actions=actions,
                setsid=True,
                setsigmask=(),
                setsigdef=_IGNORED_BY_PYTHON,
            )
        except RuntimeError:
            pass  # this Python was built against a C library whose posix_spawn has no setsid
    return _fork_and_exec(program, argv, env, stdio, terminal)


def _find(name: str, search: str) -> str:
    if "/" in name:
        return name
    for folder in search.split(":"):
        path = os.path.join(folder or ".", name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    raise OSError(errno.ENOENT, "", name)


def _fork_and_exec(
    program: str, argv: list[str], env: dict[str, str], stdio: list[int], terminal: int | None
) -> int:
    failure, report = os.pipe()
    with open(failure, "rb") as outcome, open(report, "wb") as writer:
        pid = os.fork()
        if pid == 0:
            try:
                _become_session(stdio, terminal)
                os.execve(program, argv, env)
            except (OSError, ValueError) as error:
                os.write(report, bytes([getattr(error, "errno", errno.EINVAL)]))
            finally:
                os._exit(127)
        writer.close()
        code = outcome.read()
    if code:
        raise OSError(code[0], "", program)
    return pid


def _become_session(stdio: list[int], terminal: int | None) -> None:
    os.setsid()
    if terminal is not None:
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for number, fd in enumerate(stdio):
        os.dup2(fd, number)
    for number in _IGNORED_BY_PYTHON:
        _signal.signal(number, _signal.SIG_DFL)
    if terminal is not None and (command := os.fork()):
        _lead_session(command)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _await_exit(command: int) -> int:
    """Signals come to our process group, which a command such as an interactive shell leaves."""
    _signal.pthread_sigmask(_signal.SIG_BLOCK, {_signal.SIGCHLD})
    while not (ended := os.waitpid(command, os.WNOHANG))[0]:
        number = _signal.sigwait({_signal.SIGCHLD, *_PASSED_ON})
        try:
            if number != _signal.SIGCHLD and os.getpgid(command) != os.getpgrp():
                os.kill(command, number)
        except ProcessLookupError:
            continue  # It has just ended.
    return ended[1]


def _lead_session(command: int) -> None:
    """When a session's leader ends, the kernel hangs up on the rest. After Ctrl-C, git ends at once, and its
    hook has yet to put the user's files back. So the leader is this process, which waits as a shell would."""
    _signal.set_wakeup_fd(-1)
    os.closerange(0, 1 << 16)
    code = os.waitstatus_to_exitcode(_await_exit(command))
    if code in INTERRUPTED:
        tags.await_clean_up(tags.tag_of(0), time.monotonic() + tags.CLEAN_UP_SECONDS)
    if code < 0 and code != -_signal.SIGKILL:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _signal.signal(-code, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {-code})
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)
