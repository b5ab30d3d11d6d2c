"""The frozen value that is enforced, told to the model and shown to the user."""

from typing import Literal, NamedTuple

Mode = Literal["read-only", "workspace-write", "danger-full-access"]
ApprovalPolicy = Literal["untrusted", "on-failure", "on-request", "never"]


class PolicyError(ValueError):
    """A path, host, rule or setting that cannot be used. The message names it and the fix."""


class Grant(NamedTuple):
    """One narrow door: a resolved path, a `host[:port]` pattern, or a port on the host's loopback."""

    kind: Literal["read", "write", "host", "port"]
    target: str


class Network(NamedTuple):
    hosts: tuple[str, ...] = ()  # patterns in normal form, reached through the proxy
    ports: tuple[int, ...] = ()  # services on the host's loopback, at the same address inside
    publish: tuple[int, ...] = ()  # sandboxed servers, on the host's loopback
    public: bool = False  # every public host


class Environment(NamedTuple):
    inherit: Literal["all", "core", "none"] = "all"
    keep: tuple[str, ...] = ()  # passed although they look secret
    exclude: tuple[str, ...] = ()  # patterns
    include_only: tuple[str, ...] = ()  # patterns
    set: tuple[tuple[str, str], ...] = ()
    provider_keys: tuple[str, ...] = ("OPENAI_API_KEY",)  # removed in every mode


class Limits(NamedTuple):
    memory: int | None = None  # bytes, for all commands together
    processes: int | None = None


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
    caches: tuple[str, ...] = ()  # seem writable; writes go to a private layer
    network: Network = Network()
    environment: Environment = Environment()
    limits: Limits = Limits()
    waived: frozenset[str] = frozenset()  # protections that the user does without


class Enforcement(NamedTuple):
    """How the backend in use delivers a `Permissions` value, where backends differ."""

    backend: str
    protections: frozenset[str]
    temp: str  # the private temp folder, as commands see it
    notes: tuple[str, ...] = ()  # what a command will notice on this backend, one sentence each
