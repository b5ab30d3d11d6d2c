"""What the launcher sends is not trusted."""

import os
import socket

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import SandboxError
from sandbox.backends.base import Launcher, Surroundings
from sandbox.ipc import interpreter, protocol
from sandbox.ipc.client import ChildLost
from sandbox.runtime.output import Output


@given(
    st.binary(max_size=12)
    | st.builds(
        lambda kind, rest: bytes([kind, *rest]),
        st.integers(0, 3),
        st.binary(min_size=4, max_size=4).map(lambda n: n + b"\0\0\0\2ab"),
    )
)
def test_any_reply_is_a_value_or_a_clean_error_and_leaks_no_descriptor(reply):
    held = psutil.Process().num_fds()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(protocol.READY)
        launcher = Launcher(ours, Surroundings("/tmp"))
        protocol.send(theirs, reply, [0, 1] if reply else [])
        theirs.close()
        try:
            _, data, fds = launcher.receive(ours, limit=8)
            assert len(data) <= 8
            protocol.close_all(fds)
        except (ChildLost, OSError):
            pass
    assert psutil.Process().num_fds() <= held


def test_a_failed_set_up_says_why():
    pid, control = interpreter.start("sandbox.no_such_module", None)
    with pytest.raises(SandboxError, match="no_such_module"):
        Launcher(control, Surroundings("/tmp"), pid=pid)
    with pytest.raises(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


@given(st.lists(st.binary(min_size=1, max_size=20)), st.integers(0, 60))
def test_output_is_whole_or_exactly_its_head_and_tail(pieces, limit):
    output, whole = Output(limit), b"".join(pieces)
    for piece in pieces:
        output.add(piece)
    kept, omitted = output.take()
    gap = b"\n[... %d bytes omitted ...]\n" % omitted if omitted else b""
    assert omitted == max(len(whole) - limit, 0)
    assert kept == whole[: limit // 2] + gap + whole[limit // 2 + omitted :]
