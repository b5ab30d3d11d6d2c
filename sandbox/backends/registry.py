"""Picks the first backend that proves itself by running, or refuses."""

import sys
from collections.abc import Callable

from policies.permissions import Permissions, PolicyError
from sandbox.backends.base import Backend, Setup
from sandbox.common.log import log
from sandbox.values import SandboxError


# Each is imported only when it is tried: that takes 2 to 20 ms, and needs its own system.
def _linux(setup: Setup) -> Backend:
    from sandbox.backends.linux.backend import LinuxBackend

    return LinuxBackend(setup)


def _landlock(setup: Setup) -> Backend:
    from sandbox.backends.landlock.backend import LandlockBackend

    return LandlockBackend(setup)


def _seatbelt(setup: Setup) -> Backend:
    from sandbox.backends.seatbelt.backend import SeatbeltBackend

    return SeatbeltBackend(setup)


def _docker(setup: Setup) -> Backend:
    from sandbox.backends.docker.backend import DockerBackend

    return DockerBackend(setup)


# How each starts, and the systems on which it can. `auto` tries them in this order.
BACKENDS: dict[str, tuple[Callable[[Setup], Backend], tuple[str, ...]]] = {
    "linux": (_linux, ("linux",)),
    "landlock": (_landlock, ("linux",)),
    "seatbelt": (_seatbelt, ("darwin",)),
    "docker": (_docker, ("linux", "darwin")),
}


def candidates(wanted: str) -> list[str]:
    if wanted == "auto":
        return [name for name, (_, systems) in BACKENDS.items() if sys.platform in systems]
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


def choose(wanted: str, setup: Setup, prove: Callable[[Backend], None]) -> dict[str, str]:
    """Stops at the first backend on which `prove` works. Returns why it did not on those before."""
    failures: dict[str, str] = {}
    for name in candidates(wanted):
        try:
            _attempt(name, setup, prove)
        except (SandboxError, OSError) as error:
            log(f"backend {name}: cannot start", error=error)
            failures[name] = str(error)
        else:
            log(f"backend {name}: started, {setup.permissions.mode} in {setup.permissions.workspace}")
            return failures
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
    raise SandboxError(
        f"No sandbox can start here, so nothing was run.{reasons or f' {sys.platform} has none.'}"
    )


def _attempt(name: str, setup: Setup, prove: Callable[[Backend], None]) -> None:
    start, systems = BACKENDS[name]
    if sys.platform not in systems:
        raise SandboxError(f"it does not run on {sys.platform}. Use --backend auto")
    backend = start(setup)
    try:
        require(backend, setup.permissions)
        prove(backend)
    except BaseException:
        backend.close()
        raise
