"""The frozen value that is enforced, told to the model and shown to the user."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, NewType, TypedDict, Unpack

from policies.errors import PolicyError as PolicyError
from policies.paths import StrPath, depth
from policies.tables.protected import home_entry, protected_entry

Mode = Literal["read-only", "workspace-write", "danger-full-access"]
ApprovalPolicy = Literal["untrusted", "on-failure", "on-request", "never"]

# The rules that block a path.
HIDDEN = "hidden"
PROTECTED = "protected"
NOT_READABLE = "outside the readable folders"
NOT_WRITABLE = "outside the writable folders"


class Grant(NamedTuple):
    """Opens one thing. `policies.grants.FLAGS` has the flag that each kind stands for."""

    kind: Literal[
        "read",
        "write",
        "host",
        "port",
        "env",
        "publish",
        "forward",
        "socket",
        "share",
        "credential",
        "remote",
        "push",
        "sign",
    ]
    target: str


class Credential(NamedTuple):
    """A secret that commands use through a placeholder. A read-only preset is one with no secret."""

    name: str
    hosts: tuple[str, ...]  # exact; port 443 unless one is given
    env: str = (
        ""  # holds the placeholder inside; outside it holds the secret, unless `file` or `command` does
    )
    file: str = ""  # with no `env`, a file whose stand-in masks the secret
    command: tuple[str, ...] = ()  # prints the secret, outside the sandbox
    header: str = ""  # the only one in which it is swapped; by default, the usual ones for tokens
    allow: tuple[str, ...] = ()  # such as "GET /repos/**"; with none, every request
    setting: str = ""  # which of a stand-in's secrets; by default, those that it ties to the host

    @property
    def has_secret(self) -> bool:
        return bool(self.env or self.file)


class Network(NamedTuple):
    hosts: tuple[str, ...] = ()  # patterns in normal form, reached through the proxy
    ports: tuple[int, ...] = ()  # services on the host's loopback, at the same address inside
    publish: tuple[int, ...] = ()  # sandboxed servers, on the host's loopback
    public: bool = False  # every public host
    forwards: tuple[str, ...] = ()  # PORT=HOST:PORT: a service elsewhere, on the sandbox's loopback
    sockets: tuple[str, ...] = ()  # the host's unix sockets, by path
    credentials: tuple[Credential, ...] = ()  # the proxy judges each request to their hosts
    git: tuple[Grant, ...] = ()  # where git may use the user's login, and their key: see `policies.remotes`


class Environment(NamedTuple):
    inherit: Literal["all", "core", "none"] = "all"
    keep: tuple[str, ...] = ()  # passed although they look secret
    exclude: tuple[str, ...] = ()  # patterns
    include_only: tuple[str, ...] = ()  # patterns
    set: tuple[tuple[str, str], ...] = ()
    provider_keys: tuple[str, ...] = (  # removed in every mode
        *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY"),
        *("ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"),
    )


class Limits(NamedTuple):
    memory: int | None = None  # bytes, for all commands together
    processes: int | None = None


class Options(TypedDict, total=False):
    """What the constructors of `Permissions` take. Each is the command-line flag of a like name."""

    add_dirs: Iterable[StrPath]
    hide: Iterable[StrPath]
    allow_read: Iterable[StrPath]
    read: Literal["minimal", "all"]
    keep_home: bool
    allow_hosts: Iterable[str]
    allow_ports: Iterable[int]
    publish: Iterable[int]
    forward: Iterable[str]
    allow_sockets: Iterable[StrPath]
    share: Iterable[str]
    allow_network: bool
    allow_presets: Iterable[str]
    credentials: Iterable[Credential | str]
    allow_remotes: Iterable[str]
    allow_push: Iterable[str]
    allow_signing: bool
    pass_env: Iterable[str]
    inherit_env: Literal["all", "core", "none"]  # as `shell_environment_policy.inherit`
    max_memory: int | str | None
    max_processes: int | None
    without: Iterable[str]


class Permissions(NamedTuple):
    """What commands may do. Paths are absolute and resolved, cover all beneath them, and need not exist."""

    mode: Mode
    workspace: str
    home: str  # the user's
    agent_home: str  # ours: hidden, and never opened by a grant
    writable: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()  # read-only, though inside a writable root
    unprotected: tuple[str, ...] = ()  # protected paths that the user opened by name
    hidden: tuple[str, ...] = ()
    revealed: tuple[str, ...] = ()  # readable, though hidden or outside `readable`
    readable: tuple[str, ...] | None = None  # None: all that is not hidden
    searched: tuple[str, ...] = ()  # for secrets to mask, as the workspace and the writable folders are
    others_write: tuple[str, ...] = ()  # what other commands can or could write: no helper is run from there
    caches: tuple[str, ...] = ()  # seem writable; writes go to a private layer
    network: Network = Network()
    environment: Environment = Environment()
    limits: Limits = Limits()
    waived: frozenset[str] = frozenset()  # protections that the user does without
    # Where no broker runs: the lock of a git index, and a protected path that git may need to write.
    tracked: tuple[tuple[str, str], ...] = ()
    stand_ins: tuple[tuple[str, bytes], ...] = ()  # hidden files, with what commands read in their place
    links: tuple[tuple[str, str], ...] = ()  # names in the private home, and the open paths that they lead to
    settings: tuple[tuple[str, str], ...] = ()  # names there, and the files of which they are masked copies
    kept_home: str = ""  # under this name the private home lasts per workspace; with none it is cleared
    shares: tuple[str, ...] = ()  # parts of the host that commands may use: see `services.SHARES`
    remotes: tuple[str, ...] = ()  # the names of the repository's, which git reaches through the sandbox

    @staticmethod
    def for_mode(mode: Mode, path: StrPath, **options: Unpack[Options]) -> "Permissions":
        from policies.modes import build

        return build(mode, path, **options)

    @staticmethod
    def read_only(path: StrPath, **options: Unpack[Options]) -> "Permissions":
        """Commands read the system, toolchains and `path`, and write only a private temp folder and home."""
        return Permissions.for_mode("read-only", path, **options)

    @staticmethod
    def workspace_write(path: StrPath, **options: Unpack[Options]) -> "Permissions":
        """Commands also write `path` and `add_dirs`."""
        return Permissions.for_mode("workspace-write", path, **options)

    @staticmethod
    def danger_full_access(path: StrPath, **options: Unpack[Options]) -> "Permissions":
        """No sandbox. Only the provider's key is kept from commands."""
        return Permissions.for_mode("danger-full-access", path, **options)

    @property
    def confined(self) -> bool:
        """Whether there is a sandbox at all."""
        return self.mode != "danger-full-access"

    def with_grants(self, grants: Iterable[Grant]) -> "Permissions":
        from policies.grants import apply

        return apply(self, grants)

    def blocks_read(self, path: str) -> str | None:
        """The rule that keeps a resolved path from being read. The deepest entry wins."""
        revealed = depth(path, self.revealed)
        if depth(path, self.hidden) > revealed:
            return HIDDEN
        if self.readable is None or revealed or depth(path, (*self.readable, *self.writable, *self.caches)):
            return None
        return NOT_READABLE

    def blocks_write(self, path: str, *, names: bool = True) -> str | None:
        """The rule that keeps a resolved path from being written. Temp folders are the backend's to add.

        Without `names`, a path is not blocked for having a protected name: the broker judges its content.
        """
        if not self.confined:
            return None
        if self.blocks_read(path) == HIDDEN:
            return HIDDEN
        root, cache = depth(path, self.writable), depth(path, self.caches)
        if not root and not cache:
            return NOT_WRITABLE
        if cache > root:
            return None  # the real files never change, so none of them needs protection
        entries = (protected_entry(path) if names else None, home_entry(path, self.home))
        by_name = max((len(entry) for entry in entries if entry and len(entry) > root), default=0)
        guarded = max(by_name, depth(path, self.protected))
        if guarded >= root and guarded > depth(path, self.unprotected):
            return PROTECTED
        return PROTECTED if self.tracked and self.holding_up(path) else None

    def holding_up(self, lock: str) -> list[str]:
        """The protected paths for whose sake this lock is closed, so that git cannot stop half way."""
        return [path for own, path in self.tracked if own == lock != path and self.blocks_write(path)]


# What was asked for, completed with what the workspace holds (its secrets, its git folder) and narrowed to
# what the backend in use can deliver. Only the sandbox's pool makes one, and a backend takes nothing else.
Enforced = NewType("Enforced", Permissions)


class Enforcement(NamedTuple):
    """How the backend in use delivers a `Permissions` value, where backends differ."""

    backend: str
    protections: frozenset[str]
    temp: str  # the private temp folder, as commands see it
    notes: tuple[str, ...] = ()  # what a command will notice on this backend, one sentence each
    brokered: bool = False  # each change passes the broker, so a protected file is judged by its content
    home: str = ""  # the private home, as commands see it; empty where they have the user's own
