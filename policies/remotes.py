"""The addresses of git remotes, and the grants that let git use the user's login and signing key.

A `remote` grant holds an address, a `push` grant an address, a space and a pattern of refs, and a `sign`
grant a key. As the user types them they may hold a remote's name, or USUAL_KEY. The sandbox replaces those
when it starts, so that no later change to the repository's settings can move a grant.
"""

from collections.abc import Iterable
from typing import NamedTuple

from policies import hosts
from policies.errors import PolicyError
from policies.permissions import Grant

FLAGS = {"remote": "--allow-remote", "push": "--allow-push", "sign": "--allow-signing"}
VERBS = {"remote": "fetch", "push": "push to", "sign": "sign commits and tags with"}
USUAL_KEY = "your key"
_SCHEMES = {"https": "https", "ssh": "ssh", "git+ssh": "ssh", "ssh+git": "ssh"}


class Address(NamedTuple):
    text: str  # as the user sees and approves it: with no login, for HTTPS
    scheme: str  # https or ssh
    login: str  # what stands before the `@`; for HTTPS it may hold a password
    host: str  # as written, since ssh looks it up in its own settings
    port: int | None
    path: str

    def __repr__(self) -> str:
        return f"Address({self.text!r})"


def parse_address(url: str) -> Address | None:
    """An HTTPS or SSH address, as git-fetch(1) spells them. None for any other, and for a doubtful one."""
    scheme, separator, rest = url.partition("://")
    if separator:
        authority, slash, path = rest.partition("/")
        scheme, path = _SCHEMES.get(scheme, ""), slash + path
    else:  # [user@]host:path
        authority, _, path = url.partition(":")
        scheme = "" if "/" in authority or path.startswith(":") else "ssh"
    login, _, place = authority.rpartition("@")
    host, port = hosts.split(place)
    if not (scheme and path and url.isascii() and url.isprintable()) or " " in url:
        return None
    if ".." in path.lower().replace("%2e", ".").replace("%2f", "/").split("/"):
        return None  # it would seem to be in one owner's folder, and lead to another's
    try:
        hosts.normalize(host)
        number = None if port is None else hosts.parse_port(port)
    except PolicyError:
        return None
    host = host.strip("[]")
    if scheme == "https":
        path = path.rstrip("/")
        doubtful = any(mark in path for mark in "?#\\")
        return None if doubtful else Address(f"https://{place}{path}", scheme, login, host, number, path)
    # These go on ssh's command line, from where its settings may hand them to a shell.
    if any(word.startswith("-") for word in (login, host, path)):
        return None
    if not all(letter.isalnum() or letter in "._-@+" for letter in login):
        return None
    return Address(url, scheme, login, host, number, path[1:] if path.startswith("/~") else path)


def make_grant(kind: str, text: str) -> Grant:
    """From NAME or ADDRESS; for a push from NAME[:BRANCH] or 'ADDRESS[ BRANCH]'. BRANCH may hold a `*`."""
    if kind == "sign":
        if not text.isprintable() or not text:
            raise PolicyError(f"{text[:200]!r} is not a signing key.")
        return Grant("sign", text)
    spelt_out = kind == "remote" or any(mark in text for mark in (" ", "@", "://"))
    remote, separator, branch = text.partition(" " if spelt_out else ":")
    address = parse_address(remote)
    if not (address or (remote and ":" not in remote and remote.isprintable())):
        raise PolicyError("A remote is a name such as origin, or an https:// or SSH address.")
    remote = address.text if address else remote
    if separator and (kind == "remote" or not is_ref(branch.replace("*", "x"))):
        raise PolicyError(f"{branch[:200]!r} is not a branch to push to. Write origin:fix or origin:agent/*.")
    if kind == "remote":
        return Grant("remote", remote)
    ref = branch if branch.startswith("refs/") else f"refs/heads/{branch}" if branch else "refs/*"
    return Grant("push", f"{remote} {ref}")


def from_options(fetch: Iterable[str], push: Iterable[str], sign: bool = False) -> tuple[Grant, ...]:
    grants = [*(make_grant("remote", text) for text in fetch), *(make_grant("push", text) for text in push)]
    return tuple(dict.fromkeys(grants + [Grant("sign", USUAL_KEY)] * sign))


def is_ref(name: str) -> bool:
    """As git-check-ref-format(1), and printable: no server reads it as another name, or as a pattern."""
    parts = name.split("/")
    return (
        name.isprintable()
        and not any(mark in name for mark in (*" ~^:?*[\\", "..", "@{"))
        and all(part and not part.startswith(".") and not part.endswith((".", ".lock")) for part in parts)
    )


def remote_of(grant: Grant) -> str:
    return grant.target.partition(" ")[0]


def fits(target: str, pattern: str) -> bool:
    """Whether a grant's target fits an administrator's pattern, in whose host a `*` matches no path."""
    from fnmatch import fnmatchcase

    def place(text: str) -> str:
        rest = text.partition("://")[2] or text
        return rest.replace(":", "/").replace(" ", "/").partition("/")[0]

    return fnmatchcase(target, pattern) and fnmatchcase(place(target), place(pattern))


def covered(grant: Grant, held: Iterable[Grant]) -> bool:
    """Who may push to a remote may also fetch it."""
    from fnmatch import fnmatchcase

    if grant.kind == "sign":
        return grant in held
    same = [own for own in held if own.kind in ("remote", "push") and remote_of(own) == remote_of(grant)]
    if grant.kind == "remote":
        return bool(same)
    ref = grant.target.partition(" ")[2]
    return any(own.kind == "push" and fnmatchcase(ref, own.target.partition(" ")[2]) for own in same)
