"""The broker takes the other end of a command's connection, and of no other."""

import socket
import struct
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Linux interface")


def test_a_dead_connection_from_the_same_port_is_not_taken_for_the_commands():
    from sandbox.broker.handover import Handover

    handover = Handover(None)
    listener = handover._listener("127.0.0.1")
    with socket.socket() as earlier, socket.socket() as client:
        earlier.bind(("127.0.0.1", 0))  # A port that `connect` picks may be shared with other connections.
        earlier.connect(listener.getsockname())
        address = earlier.getsockname()
        earlier.sendall(b"another command's")
        earlier.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        earlier.close()  # by a reset, which frees the port and leaves the bytes in the listener's queue
        client.bind(address)
        with socket.socket(fileno=handover.pair(client, "127.0.0.1")[1].detach()) as far:
            client.sendall(b"its own")
            assert far.recv(99) == b"its own"
    listener.close()
