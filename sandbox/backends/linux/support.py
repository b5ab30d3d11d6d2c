"""What the `linux` backend can enforce on a given kernel."""

import os

from sandbox.values import SandboxError

_GET_LANDLOCK = "it needs Landlock: Linux 5.13 or later, with `landlock` in the kernel's lsm= list"


def abi_cap() -> int | None:
    """AGENT_LANDLOCK_ABI makes this kernel pass for an older one. What that loses is covered or refused."""
    text = os.environ.get("AGENT_LANDLOCK_ABI")
    if text and not text.isdecimal():
        raise SandboxError(f"AGENT_LANDLOCK_ABI is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None


def mounter_plan() -> dict[str, int | None]:
    """It depends on no policy, so the mounter can start before there is one."""
    return {"abi_cap": abi_cap()}


def missing(abi: int) -> dict[str, str]:
    """The protections that are lacking, each with its fix.

    Read-only mounts cover truncation and metadata, the pid namespace covers signals, and the network
    namespace covers ports and abstract sockets. So only a kernel with no Landlock at all lacks any.
    """
    if abi:
        return {}
    return {"host-sockets": _GET_LANDLOCK}  # a read-only mount does not close a named pipe
