"""Works out the `Confinement` of one launcher: its Landlock rules, its filters, and what its broker does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from policies.paths import beneath, unique
from policies.permissions import Permissions
from sandbox.broker import filters
from sandbox.broker.confinement import Confinement, Host, Rule
from sandbox.journal.records import NOT_RECORDED
from sandbox.kernel import landlock_rights
from sandbox.kernel.filters import base_rules, compiled
from sandbox.workspace.broker_link import BrokerLink
from sandbox.workspace.shared_folders import SharedFolders

UNIX_SOCKETS_ABI = 9  # from here Landlock closes the host's unix sockets; below it, the broker does
FILE_RIGHTS = (1 << 16) - 1  # all of Landlock's but the one for unix sockets
_ABOUT_FILES = (
    "mode workspace home agent_home writable protected unprotected hidden revealed readable stand_ins"
)


def guards_files(permissions: Permissions) -> bool:
    """Where namespaces confine: whether the broker makes the changes to shared folders."""
    return bool(permissions.writable) and "protected-paths" not in permissions.waived


def waived_with_the_broker(permissions: Permissions, abi: int) -> dict[str, str]:
    """Where namespaces confine, these waivers are the way to run where no broker can start."""
    names = ("protected-paths", "host-sockets") if abi < UNIX_SOCKETS_ABI else ("protected-paths",)
    return {name: "it was waived" for name in names if name in permissions.waived}


@contextmanager
def confining(
    shared: SharedFolders,
    permissions: Permissions,
    abi: int,
    rights: list[Rule],
    private: Sequence[str],
    for_broker: Sequence[Rule] = (),
    may_borrow: bool = True,
) -> Iterator[tuple[Confinement, BrokerLink | None, list[int]]]:
    """Where namespaces confine: a launcher's plan, and its broker's link and descriptors if it needs one.

    `may_borrow`: the broker may call `pidfd_getfd`, which container engines refuse.
    """
    # Also with nothing to write, a stand-in needs the broker to look at each `open`.
    files = guards_files(permissions) or bool(
        permissions.stand_ins and "protected-paths" not in permissions.waived
    )
    closes_sockets = abi < UNIX_SOCKETS_ABI and "host-sockets" not in permissions.waived
    broker = closes_sockets or "protected-paths" not in permissions.waived
    # To bind or connect a socket, the broker borrows it, or else has made it.
    sockets = closes_sockets or (broker and not (may_borrow and abi))
    plan = make_plan(
        permissions,
        abi,
        rights,
        unique(private),
        files=files,
        # When the host renames a new version over a file, the kernel drops the mount that masked it.
        every_open=bool(permissions.stand_ins),
        sockets=sockets,
        for_broker=for_broker if files else (),
    )
    if broker:
        with shared.starting_broker(permissions, plan) as (link, fds):
            yield plan, link, fds
    else:
        yield plan, None, []


def make_plan(
    permissions: Permissions,
    abi: int,
    rights: list[Rule],
    private: Sequence[str],
    *,
    files: bool,
    sockets: bool,
    host: Host | None = None,
    every_open: bool = False,
    for_broker: Sequence[Rule] = (),
    command_handles: tuple[int, ...] = (FILE_RIGHTS,),
) -> Confinement:
    """`rights` are all that commands need outside the shared and `private` folders."""
    home, bits = permissions.agent_home, landlock_rights.rights(permissions.agent_home)
    # Landlock's rule for a folder covers all beneath it, mounts too.
    direct = [
        path for path in private if abi and not any(beneath(root, path) for root in permissions.writable)
    ]
    direct = [path for path in direct if not (host and path == host["shared_memory"])]  # It is redirected to.
    every = (*permissions.writable, *private)
    rules = filters.rules(
        files=files,
        sockets=sockets,
        host=bool(host),
        abi=abi,
        every_open=every_open,
        unix_grants=bool(permissions.network.sockets),
    )
    return Confinement(
        abi=abi,
        files=files,
        makes_sockets=sockets,
        permissions={name: getattr(permissions, name) for name in _ABOUT_FILES.split()},
        private=tuple(private),
        direct=direct,
        host=host,
        locked={},
        journal=NOT_RECORDED,
        broker_handles=(FILE_RIGHTS,),
        broker_rights=[*rights, *((path, bits["write"]) for path in every), *for_broker],
        store_rights=bits["write"],
        command_handles=command_handles,
        command_rights=[*rights, *((path, bits["write" if path in direct else "read"]) for path in every)],
        base_filter=compiled(filters.base_without_password() if files else base_rules(), home),
        filter=compiled(rules, home),
    )
