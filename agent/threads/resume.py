"""The settings that a thread comes back with: its own workspace and policy, and whatever flags say now."""

import os
from collections.abc import Mapping
from typing import Any

from agent import config
from agent.config import Settings, checkouts, layers
from agent.threads.log import Thread
from policies import Grant, PolicyError
from policies.paths import depth, resolve

_CHOOSE_MODEL = {"model", "model_provider", "base_url", "oss"}
_KEYS = layers.GRANT_KEYS | {"sign": "allow_signing"}


def remember(thread: Thread, settings: Settings) -> None:
    # An editor names its servers anew each time, with their tokens.
    flags = {key: value for key, value in settings.flags.items() if key != "mcp_servers"}
    thread.remember(flags=flags | _pinned(settings), profile=settings.profile, cwd=settings.cwd)


def reload(settings: Settings, **changes: Any) -> Settings:
    """The same choices, and the `changes` that are not None, over the files as they are now."""
    flags = _still_there({**settings.flags, **_pinned(settings)})
    flags |= {key: value for key, value in changes.items() if value is not None}
    return config.load(
        flags, cwd=settings.permissions.workspace, profile=settings.profile, command=settings.command
    )


def _pinned(settings: Settings) -> dict[str, Any]:
    """So that neither another command's defaults nor a changed file can widen the mode and the policy."""
    return {key: getattr(settings, key) for key in ("sandbox_mode", "approval_policy", "plan")}


def _still_there(given: Mapping[str, Any]) -> dict[str, Any]:
    """Less any opened path that has become a link, or is gone. A socket comes and goes with its server."""
    flags = dict(given)
    for key in flags.keys() & layers.PATH_KEYS:
        unlinked = (path for path in flags[key] if os.path.realpath(path) == path)
        flags[key] = [path for path in unlinked if key == "allow_sockets" or os.path.exists(path)]
    return flags


def restore(thread: Thread, workspace: str, given: Settings) -> Settings:
    there = os.path.isdir(workspace) or checkouts.holding(workspace)  # a worktree is made again
    if not there or os.path.realpath(workspace) != workspace:
        raise PolicyError(f"Thread {thread.id} worked in {workspace}, which is gone. Restore that folder.")
    stored, grants = _still_there(thread.state.get("flags", {})), thread.state.get("grants", [])
    flags, kept = _overridden(given, workspace, stored, [Grant(*grant) for grant in grants])
    if len(kept) < len(grants):
        thread.remember(grants=[list(grant) for grant in kept])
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


def _overridden(
    given: Settings, workspace: str, stored: dict[str, Any], grants: list[Grant]
) -> tuple[dict[str, Any], list[Grant]]:
    """The flags and grants to go on with. The thread's own give way to the profile and flags given now."""
    profile = layers.Merged({})
    for layer in layers.from_home(given.home, given.profile)[1:]:
        profile.add(layer)
    replaced = profile.values.keys() - {"hide"}
    if {*profile.values, *given.flags} & (_CHOOSE_MODEL - {"model"}):
        replaced |= _CHOOSE_MODEL - {"model"}
    if "sandbox_mode" in given.flags:
        replaced |= {"plan"}  # to name a mode is to leave plan mode
    hidden = [
        resolve(path, workspace) for now in (profile.values, given.flags) for path in now.get("hide", ())
    ]
    stored = {key: value for key, value in stored.items() if key not in replaced}
    for key in stored.keys() & layers.PATH_KEYS:
        stored[key] = [path for path in stored[key] if not depth(path, hidden)]
    minimal = (profile.values | dict(given.flags)).get("read") == "minimal"
    if (hidden or minimal) and stored.get("sandbox_mode") == "danger-full-access":
        stored["sandbox_mode"] = given.sandbox_mode  # only a sandbox can close anything
    kept = [g for g in grants if _KEYS[g.kind] not in replaced and not depth(g.target, hidden)]
    return _merge(stored, given.flags), kept


def _merge(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict(stored)
    for key, value in given.items():
        both = isinstance(value, list) and isinstance(stored.get(key), list)
        flags[key] = list(dict.fromkeys([*stored[key], *value])) if both else value
    return flags
