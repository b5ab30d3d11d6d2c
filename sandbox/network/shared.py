"""What all of a sandbox's connections share, above all what each command may reach."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from policies.permissions import Network
from sandbox.network.lazy_keyring import LazyKeyring
from sandbox.network.questions import Questions
from sandbox.values import Command, Connection, Denial

GIT_HOST = "git.sandbox.invalid"
UNKNOWN = 0  # the tag of a connection where no broker runs: it may be any running command's
MAX_ENDED = 1024  # commands whose text is kept, as they left a process behind
MAX_RETRIES = 32  # lookups at once of names that did not resolve


class Callbacks(NamedTuple):
    ask: Callable[[Connection], bool] | None = None
    on_host: Callable[[str, int], None] | None = None
    on_listen: Callable[[int, Command], None] | None = None
    on_denial: Callable[[Denial, int | None], None] | None = None  # with the command's tag, if it is known
    on_failure: Callable[[str], None] | None = None  # why the gateway stopped by itself; it is closed by then
    keyring: LazyKeyring | None = None  # without one, no credential is served and no TLS is started
    git: Callable[..., None] | None = None  # takes a request for GIT_HOST: see `sandbox.remotes`
    git_token: str = ""  # which such a request must hold
    on_notice: Callable[[str], None] | None = None


class Shared:
    def __init__(self, network: Network, callbacks: Callbacks) -> None:
        self.commands, self.questions, self.callbacks = Commands(network), Questions(), callbacks
        self.environ = {name: os.environ[name] for name in os.environ if name.lower().endswith("_proxy")}
        self.unresolved: deque[str] = deque(maxlen=256)  # names whose last lookup failed
        self.retries = threading.Semaphore(MAX_RETRIES)
        self.failed_forwards: dict[str, str] = {}  # each with the reason that the user was last told


class Commands:
    """The sandbox's network, and the grants that each command alone was given. Safe from any thread."""

    def __init__(self, network: Network) -> None:
        self._lock = threading.Lock()
        self._network = network
        self._running: dict[int, tuple[Command, Network]] = {}  # each with what its grants add
        self._ended: dict[int, Command] = {}

    def update(self, network: Network) -> Network:
        """Returns the one before."""
        with self._lock:
            before, self._network = self._network, network
        return before

    def begin(self, command: Command, own: Network) -> None:
        """`own` is what the command's grants add."""
        with self._lock:
            self._running[command.tag] = command, own

    def end(self, tag: int, *, leftovers: bool) -> bool:
        """True if the command had network grants of its own."""
        with self._lock:
            command, own = self._running.pop(tag, (None, Network()))
            if command and leftovers:
                self._ended[tag] = command._replace(grants=())
                if len(self._ended) > MAX_ENDED:
                    del self._ended[next(iter(self._ended))]
        return any(own)

    def command(self, tag: int) -> Command:
        with self._lock:
            if tag in self._running:
                return self._running[tag][0]
            running = self._running.values() if tag == UNKNOWN else ()
            grants = tuple(grant for command, _ in running for grant in command.grants)
            return self._ended.get(tag) or Command(tag, "", grants)

    def network(self, tag: int) -> Network:
        with self._lock:
            network = self._network
            for own_tag in self._running if tag == UNKNOWN else self._running.keys() & {tag}:
                if any(own := self._running[own_tag][1]):
                    network = _with(network, own)
            return network


def difference(network: Network, other: Network) -> Network:
    """What the first has and the second lacks. Grants add only to the fields that are lists."""
    fields: Any = {
        name: tuple(item for item in mine if item not in theirs)
        for name, mine, theirs in zip(network._fields, network, other, strict=True)
        if isinstance(mine, tuple) and isinstance(theirs, tuple)
    }
    return Network(**fields)


def _with(network: Network, own: Network) -> Network:
    fields: Any = {name: getattr(network, name) + more for name, more in own._asdict().items() if more}
    return network._replace(**fields)
