"""Explains connections that never reached the proxy, which reports its own refusals. Connects to nothing."""

import re
import sys
from collections.abc import Iterator

from policies.hosts import split_forward
from policies.permissions import Grant, Permissions
from sandbox.explain.error_lines import ErrorLine
from sandbox.values import Denial

_LOCAL = r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[?::1\]?)"
_LOCAL_PORT = re.compile(_LOCAL + r"""(?:[:/ ]|['")]*,? (?:\([\d.:]+\), )?(?:port[ =])?|['"],)(\d{1,5})\b""")
_LISTEN_PORT = re.compile(r"\blisten\b.*?:(\d{1,5})\b")  # as Node and Go word it
_NAME = r"((?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z0-9-]{1,63})"
_REMOTE = re.compile(
    rf"""(?:host(?:name)?[:=]? ?['"]?|connect to |EAI_AGAIN |ENETUNREACH |://|/dev/tcp/|dial tcp |lookup )"""
    rf"""{_NAME}|\(['"]{_NAME}['"], ?\d"""
)
_DIRECT = "only the proxy leads out, and this program did not use HTTPS_PROXY or ALL_PROXY"
_LISTENING = "0A"
# As /proc/net/tcp spells them: any address, and the loopback, in IPv4 and IPv6.
_REACHED_BY_LOOPBACK = ("0" * 8, "0100007F", "0" * 32, "0" * 24 + "01000000", "0" * 16 + "FFFF00000100007F")


def explain(lines: list[ErrorLine], permissions: Permissions, script: str) -> Iterator[Denial]:
    ports: dict[int, None] = {}
    in_script = _LOCAL_PORT.findall(script), _remote_hosts(script)
    for line in lines:
        text = f"{line.before} {line.after}"
        if line.cause in ("refused", "forbidden"):
            nearby = _LOCAL_PORT.findall(line.above) or in_script[0] if _may_be_network(line) else []
            named_ports = _LOCAL_PORT.findall(text) or _LISTEN_PORT.findall(text)
            ports.update(dict.fromkeys(map(int, named_ports or nearby)))
        if line.cause == "unreachable" and "network" not in permissions.waived:
            named = _remote_hosts(f"host {line.after.lstrip(': ').removeprefix('name ')} {line.before}")
            for host in (named or _remote_hosts(line.above) or in_script[1])[:1]:
                yield Denial("host", host, _DIRECT, None)
    network = permissions.network
    forwarded = [split_forward(forward)[0] for forward in network.forwards]
    closed = [port for port in ports if port not in (*network.ports, *network.publish, *forwarded)]
    if closed and "host-loopback" not in permissions.waived:
        # Seatbelt refuses a closed port, to clients and servers alike, whether or not anything listens.
        blocked = range(1, 65536) if sys.platform == "darwin" else listening_ports()
        for port in sorted(port for port in closed if port in blocked):
            yield Denial("port", str(port), "the host's loopback is closed", Grant("port", str(port)))


def _may_be_network(line: ErrorLine) -> bool:
    """Seatbelt answers EPERM for ports as for files. An error about a file names it."""
    names_nothing = "/" not in line.before and not line.after
    return line.cause == "refused" or (sys.platform == "darwin" and names_nothing)


def _remote_hosts(text: str) -> list[str]:
    hosts = [(first or second).lower() for first, second in _REMOTE.findall(text)]
    return [host for host in hosts if not host.startswith("127.")]


def listening_ports() -> set[int]:
    """The ports that answer on the host's loopback, from the kernel's table. Empty where there is none."""
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table) as file:
                rows = [row.split() for row in file][1:]
        except OSError:
            continue  # There is no IPv6, or this is not Linux.
        for _, local, _, state, *_ in rows:
            address, port = local.split(":")
            if state == _LISTENING and address in _REACHED_BY_LOOPBACK:
                ports.add(int(port, 16))
    return ports
