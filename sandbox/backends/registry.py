"""Picks the first backend that proves itself by running, or refuses."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from policies.permissions import Permissions, PolicyError
from sandbox.backends.base import Backend, Unconfined
from sandbox.common.log import log
from sandbox.values import SandboxError

T = TypeVar("T")

# name: module, class, and the systems on which it can run. `auto` tries them in this order.
BACKENDS = {
    "linux": ("sandbox.backends.linux.backend", "LinuxBackend", ("linux",)),
    "landlock": ("sandbox.backends.landlock.backend", "LandlockBackend", ("linux",)),
    "seatbelt": ("sandbox.backends.seatbelt.backend", "SeatbeltBackend", ("darwin",)),
    "docker": ("sandbox.backends.docker.backend", "DockerBackend", ("linux", "darwin")),
}


def candidates(wanted: str) -> list[str]:
    if wanted == "auto":
        return [name for name, (_, _, systems) in BACKENDS.items() if sys.platform in systems]
    if wanted not in BACKENDS:
        raise PolicyError(f"{wanted!r} is not a backend. Use one of: auto, {', '.join(BACKENDS)}.")
    return [wanted]


def require(backend: Backend, permissions: Permissions) -> None:
    """Raises SandboxError if a protection is missing that the user has not waived."""
    missing = {
        name: fix for name, fix in backend.missing(permissions).items() if name not in permissions.waived
    }
    if missing:
        lacks = "; ".join(f"{name} ({fix})" for name, fix in missing.items())
        flags = " ".join(f"--without {name}" for name in missing)
        raise SandboxError(f"cannot enforce {lacks}. To run without that protection, pass {flags}")


def choose(
    wanted: str,
    permissions: Permissions,
    prove: Callable[[Backend], T],
    failures: dict[str, str],
    **options: Any,
) -> T:
    """What `prove` returns for the first backend on which it works. Why others did not goes to `failures`."""
    names = candidates(wanted)
    if not permissions.confined:
        log("backend: none, as the mode is danger-full-access")
        return prove(Unconfined(permissions, **options))
    for name in names:
        try:
            proved = _attempt(name, permissions, prove, options)
        except (SandboxError, OSError) as error:
            log(f"backend {name}: cannot start", error=error)
            failures[name] = str(error)
        else:
            log(f"backend {name}: started, {permissions.mode} in {permissions.workspace}")
            return proved
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
    raise SandboxError(
        f"No sandbox can start here, so nothing was run.{reasons or f' {sys.platform} has none.'}"
    )


def _attempt(
    name: str, permissions: Permissions, prove: Callable[[Backend], T], options: dict[str, Any]
) -> T:
    module, title, systems = BACKENDS[name]
    if sys.platform not in systems:
        raise SandboxError(f"it does not run on {sys.platform}. Use --backend auto")
    backend: Backend = getattr(__import__(module, fromlist=[title]), title)(permissions, **options)
    try:
        require(backend, permissions)
        return prove(backend)
    except BaseException:
        backend.close()
        raise
