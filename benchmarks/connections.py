"""What the broker adds to a new connection."""

import sys
from collections.abc import Iterator

from benchmarks.rig import Rig, Row
from benchmarks.scale import sized
from policies import Permissions
from sandbox import Sandbox
from tests.support.servers import Server, echo

FORWARDED = 15000
# Prints the milliseconds for each connection and one exchange on it. With no port, it is its own server.
CLIENT = """
import socket, sys, time
count, port = map(int, sys.argv[1:])
own = None if port else socket.create_server(("127.0.0.1", 0))
began = time.perf_counter()
for _ in range(count):
    with socket.create_connection(own.getsockname() if own else ("127.0.0.1", port)) as client:
        own.accept()[0].close() if own else (client.send(b"."), client.recv(1))
print((time.perf_counter() - began) / count * 1000)
"""


def new_connections(rig: Rig) -> Iterator[Row]:
    with Server(echo) as far:
        permissions = Permissions.workspace_write(rig.folder(), forward=[f"{FORWARDED}={far.address}"])
        with Sandbox(permissions) as box:
            for name, port in (("to a command's own server", 0), ("through the gateway", FORWARDED)):

                def measure(count: int, port: int = port) -> str:
                    result = box.run([sys.executable, "-c", CLIENT, str(count), str(port)], check=True)
                    return f"{float(result.stdout):.2f} ms each"

                yield sized(f"New connections {name}", 100, measure)
