"""Grants of a service: a published port, a forwarded one, a unix socket, or a part of the host."""

from collections.abc import Iterable

from policies import hosts
from policies.errors import PolicyError
from policies.paths import beneath, resolve
from policies.permissions import Grant, Permissions

FLAGS = {"publish": "--publish", "forward": "--forward", "socket": "--allow-socket", "share": "--share"}
VERBS = {
    "publish": "show on the host's loopback the port",
    "forward": "forward the port",
    "socket": "use the server behind the unix socket",
    "share": "use the host's",
}
SHARES = ("gpu", "udp")


def normal(grant: Grant, cwd: str) -> Grant:
    return grant._replace(target=_normal(*grant, cwd))


def _normal(kind: str, target: str, cwd: str) -> str:
    if kind == "publish":
        return str(hosts.parse_port(target))
    if kind == "forward":
        return hosts.parse_forward(target)
    if kind == "socket":
        return resolve(target, cwd)
    if target.lower() not in SHARES:
        raise PolicyError(f"{target[:50]!r} cannot be shared. Use one of: {', '.join(SHARES)}.")
    return target.lower()


def held(permissions: Permissions) -> list[Grant]:
    network = permissions.network
    return [
        *(Grant("publish", str(port)) for port in network.publish),
        *(Grant("forward", forward) for forward in network.forwards),
        *(Grant("socket", path) for path in network.sockets),
        *(Grant("share", name) for name in permissions.shares),
    ]


def replace(permissions: Permissions, grants: Iterable[Grant]) -> Permissions:
    """With exactly these services. Grants of other kinds are passed over."""
    given = dict.fromkeys(grants)
    publish, forwards, sockets, shares = (tuple(g.target for g in given if g.kind == kind) for kind in FLAGS)
    network = permissions.network._replace(
        publish=tuple(sorted(map(int, publish))), forwards=forwards, sockets=sockets
    )
    uses = dict.fromkeys(network.ports, "--allow-port")
    forwarded = [(hosts.split_forward(forward)[0], f"--forward {forward}") for forward in forwards]
    for port, use in (*forwarded, *((port, "--publish") for port in network.publish)):
        if uses.setdefault(port, use) != use:
            raise PolicyError(f"Port {port} is given to both {uses[port]} and {use}. Choose one.")
    for path in sockets:
        if beneath(path, permissions.agent_home):
            raise PolicyError(f"{path!r} is in the agent's own home, which is never opened to commands.")
    return permissions._replace(network=network, shares=shares)
