"""Host names in one normal form, and which of them a policy lets through. Nothing here connects."""

from policies.errors import PolicyError
from policies.permissions import Credential, Network

_LABEL = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_")
_MAX_NAME = 253
# Not the public internet, though `ipaddress` calls them global in some or all versions of Python.
_NOT_PUBLIC = (
    "168.63.129.16/32",  # Azure's host agent
    "192.0.0.0/24",  # protocol assignments; holds a cloud's metadata service
    "192.88.99.0/24",  # 6to4 relays
    "2002::/16",  # 6to4, which wraps any IPv4 address
)


def normalize(host: str) -> str:
    """Lower-case ASCII with no final dot, or an address in its shortest form with no brackets."""
    try:
        if len(host) > _MAX_NAME + 1 or not host.isprintable():
            raise ValueError(host)
        if ":" in host:
            return _address(host[1:-1] if host[0] == "[" and host[-1] == "]" else host)
        name = (host if host.isascii() else host.encode("idna").decode()).lower().removesuffix(".")
        labels = name.split(".")
        if len(name) > _MAX_NAME or not all(
            0 < len(part) < 64 and _LABEL.issuperset(part) for part in labels
        ):
            raise ValueError(host)
        # Resolvers read `2130706433` and `0x7f.1` as addresses, so only the plain spelling passes.
        return _address(name) if labels[-1].isdigit() or labels[-1].startswith("0x") else name
    except ValueError:
        raise PolicyError(f"{host[:300]!r} is not a host name or address, such as example.com.") from None


def _address(text: str) -> str:
    from ipaddress import ip_address

    if "%" in text:
        raise ValueError(text)
    address = ip_address(text)
    return str(getattr(address, "ipv4_mapped", None) or address)


def is_address(host: str) -> bool:
    """Whether a host in normal form is a literal address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_loopback(host: str) -> bool:
    """Whether a host in normal form is an address that leads to this machine's loopback."""
    return is_address(host) and (host.startswith(("127.", "0.")) or host in ("::1", "::"))


def is_public(ip: str) -> bool:
    from ipaddress import IPv4Address, ip_address, ip_network

    address = ip_address(_address(ip.partition("%")[0]))
    if address in ip_network("64:ff9b::/96"):  # NAT64 reaches the IPv4 address in its last bytes
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in ip_network("2000::/3"):
        return False
    special = any(address in ip_network(block) for block in _NOT_PUBLIC)
    return address.is_global and not address.is_multicast and not special


def parse_port(port: int | str) -> int:
    text = str(port)
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 65536):
        raise PolicyError(f"{text[:50]!r} is not a port. Use a number from 1 to 65535.")
    return int(text)


def split(pattern: str) -> tuple[str, str | None]:
    """`host[:port]` as its two parts. An IPv6 address needs brackets to take a port."""
    host, colon, port = pattern.rpartition(":")
    if colon and (":" not in host or host.endswith("]")):
        return host, port
    return pattern, None


def join(host: str, port: int | None) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


def parse_pattern(text: str) -> str:
    """The normal form of `HOST[:PORT]` or `*.DOMAIN[:PORT]`. With no port, every port matches."""
    try:
        name, port = split(text)
        wildcard = "*." if name.startswith("*.") else ""
        host = normalize(name.removeprefix(wildcard))
        pattern = wildcard + join(host, None if port is None else parse_port(port))
        if wildcard and is_address(host):
            raise PolicyError(text)
    except PolicyError:
        raise PolicyError(
            f"{text[:300]!r} is not a host pattern. Write example.com, example.com:443 or *.example.com, "
            "with no scheme or path; --allow-network allows every public host."
        ) from None
    if host == "localhost":
        raise PolicyError(
            f"{text!r} is the sandbox's own loopback. Use --allow-port for a port on the host's."
        )
    return pattern


def parse_forward(text: str) -> str:
    """The normal form of `PORT=HOST:PORT`."""
    near, _, far = text.partition("=")
    host, port = split(far)
    try:
        return f"{parse_port(near)}={join(normalize(host), parse_port(port or ''))}"
    except PolicyError:
        raise PolicyError(
            f"{text[:300]!r} is not a forward. Write PORT=HOST:PORT, as 5432=db:5432."
        ) from None


def split_forward(forward: str) -> tuple[int, str, int]:
    """A forward in normal form, as the sandbox's port, the host, and its port."""
    near, _, far = forward.partition("=")
    host, _, port = far.rpartition(":")
    return int(near), host.strip("[]"), int(port)


def covers(pattern: str, other: str) -> bool:
    """Whether all that the pattern `other` matches is matched by `pattern`. Both are in normal form."""
    (name, port), (other_name, other_port) = split(pattern), split(other)
    same = name == other_name or (name.startswith("*.") and other_name.endswith(name[1:]))
    return same and port in (None, other_port)


def allows_pattern(network: Network, pattern: str) -> bool:
    if any(covers(allowed, pattern) for allowed in network.hosts):
        return True
    host = split(pattern)[0].strip("[]")
    return network.public and (not is_address(host) or is_public(host))


def allows(network: Network, host: str, port: int) -> bool:
    """Whether `host` may be looked up. What it resolves to must then pass `allows_address`."""
    try:
        return allows_pattern(network, join(normalize(host), port))
    except PolicyError:
        return False


def credentials(network: Network, host: str, port: int) -> list[Credential]:
    """The credentials and presets for a host in normal form. They do not make `allows` true."""
    return [credential for credential in network.credentials if join(host, port) in credential.hosts]


def allows_address(network: Network, host: str, port: int, ip: str) -> bool:
    """Whether `ip`, which `host` resolved to, may be dialled. A private address must be allowed literally."""
    return allows(network, host, port) and (is_public(ip) or allows(network, ip, port))
