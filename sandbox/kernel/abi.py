"""Lets this kernel pass for one with an older Landlock. What that loses is covered or refused."""

import os

from sandbox.values import SandboxError


def abi_cap() -> int | None:
    text = os.environ.get("AGENT_LANDLOCK_ABI")
    if text and not text.isdecimal():
        raise SandboxError(f"AGENT_LANDLOCK_ABI is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None
