"""The settings that a thread comes back with: its own workspace and policy, and whatever flags say now."""

import os
from collections.abc import Mapping
from typing import Any

from agent import config
from agent.config import Settings
from agent.threads.log import Thread
from policies import PolicyError

_CHOOSE_MODEL = {"model", "model_provider", "base_url", "oss"}


def remember(thread: Thread, settings: Settings) -> None:
    # An editor names its servers anew each time, with their tokens.
    flags = {key: value for key, value in settings.flags.items() if key != "mcp_servers"}
    thread.remember(flags=flags | _pinned(settings), profile=settings.profile, cwd=settings.cwd)


def reload(settings: Settings, **changes: Any) -> Settings:
    """The same choices, and the `changes` that are not None, over the files as they are now."""
    flags = _still_there({**settings.flags, **_pinned(settings)})
    flags |= {key: value for key, value in changes.items() if value}
    return config.load(
        flags, cwd=settings.permissions.workspace, profile=settings.profile, command=settings.command
    )


def _pinned(settings: Settings) -> dict[str, Any]:
    """So that another command's defaults cannot widen the mode and the policy."""
    return {"sandbox_mode": settings.permissions.mode, "approval_policy": settings.approval_policy}


def _still_there(given: Mapping[str, Any]) -> dict[str, Any]:
    """Less any opened path that is gone, or that a command has since turned into a link."""
    flags = dict(given)
    for key in flags.keys() & {"add_dirs", "allow_read"}:
        flags[key] = [path for path in flags[key] if os.path.exists(path) and os.path.realpath(path) == path]
    return flags


def restore(thread: Thread, workspace: str, given: Settings) -> Settings:
    if not os.path.isdir(workspace) or os.path.realpath(workspace) != workspace:
        raise PolicyError(f"Thread {thread.id} worked in {workspace}, which is gone. Restore that folder.")
    flags = _merge(_still_there(thread.state.get("flags", {})), given.flags)
    profile = given.profile or thread.state.get("profile")
    settings = config.load(flags, cwd=workspace, profile=profile, command=given.command)
    cwd = thread.state.get("cwd", workspace)
    return settings._replace(cwd=cwd) if os.path.isdir(cwd) and os.path.realpath(cwd) == cwd else settings


def own_model(thread: Thread, given: Settings, provider_id: str) -> str | None:
    """The thread's model, unless the user names another, or the provider is another."""
    provider, model = thread.state.get("model") or (None, None)
    return (
        model
        if provider == provider_id and not given.profile and not _CHOOSE_MODEL & {*given.flags}
        else None
    )


def _merge(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict(stored)
    if given.keys() & (_CHOOSE_MODEL - {"model"}):
        for key in _CHOOSE_MODEL - {"model"}:
            flags.pop(key, None)
    for key, value in given.items():
        both = isinstance(value, list) and isinstance(stored.get(key), list)
        flags[key] = list(dict.fromkeys([*stored[key], *value])) if both else value
    return flags
