"""The loop and the front ends. `Agent` is the way in for a program."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent.budget import Limits
    from agent.library import Agent, AgentError
    from agent.tools.tool import ToolError

__all__ = ["Agent", "AgentError", "Limits", "ToolError", "version"]

# Loaded on first use: every command imports this package, and `agent sandbox` needs none of them.
_LAZY = {"Agent": "library", "AgentError": "library", "Limits": "budget", "ToolError": "tools.tool"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'agent' has no attribute {name!r}")
    return getattr(__import__(f"agent.{_LAZY[name]}", fromlist=[name]), name)


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("confined-agent")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unreleased"
