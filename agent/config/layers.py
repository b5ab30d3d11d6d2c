"""The layers of configuration, and how a later one changes an earlier."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.config import codex, files, schema
from policies import PolicyError
from policies.errors import suggest
from policies.grants import PATH_KINDS
from policies.modes import MODES, default_limits
from policies.paths import resolve_opened

ENVIRONMENT = "shell_environment_policy"
FLAGS = "flags"
# The key that lists each kind of grant. Signing has a switch instead.
GRANT_KEYS = {
    "read": "allow_read",
    "write": "add_dirs",
    "host": "allow_hosts",
    "port": "allow_ports",
    "env": "pass_env",
    "publish": "publish",
    "forward": "forward",
    "socket": "allow_sockets",
    "share": "share",
    "credential": "credentials",
    "remote": "allow_remotes",
    "push": "allow_push",
}
PATH_KEYS = tuple(GRANT_KEYS[kind] for kind in PATH_KINDS)

# No layer takes away what another put there. A hook runs a command, so only a trusted project adds one.
_PROTECTIVE = ("hide", "rules", f"{ENVIRONMENT}.exclude")
_ACCUMULATED = (*_PROTECTIVE, "hooks")
# A file's list replaces an earlier one, and a flag adds to it.
_ADDED_BY_FLAGS = {*GRANT_KEYS.values(), "without", "allow_presets"} - {"credentials"}
_MERGED_BY_NAME = ("model_providers", "mcp_servers")


class Layer(NamedTuple):
    name: str
    values: dict[str, Any]  # checked and flat
    warnings: tuple[str, ...] = ()


class Merged:
    """The values so far, which layer set each, and what the user should hear."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self.values = dict(defaults)
        self.sources = dict.fromkeys(defaults, "default")
        self.warnings: list[str] = []

    def add(self, layer: Layer) -> None:
        self.warnings += layer.warnings
        for key, value in layer.values.items():
            old, source = self.values.get(key), layer.name
            if old and (key in _ACCUMULATED or (key in _ADDED_BY_FLAGS and layer.name == FLAGS)):
                value = list(dict.fromkeys((*old, *value)))
            elif old and key in _MERGED_BY_NAME:
                value = old | {name: old.get(name, {}) | entry for name, entry in value.items()}
            elif old and key in ("credentials", f"{ENVIRONMENT}.set"):
                value = old | value
            else:
                old = None
            self.values[key] = value
            self.sources[key] = f"{self.sources[key]}, {source}" if old else source


def make(name: str, checked: Mapping[str, Any], folder: str) -> Layer:
    """Gives each setting one key, whichever way it was spelt. `folder` is that of the layer's file."""
    values = dict(checked)
    codex = values.pop("sandbox_workspace_write", {})
    if "writable_roots" in codex:
        values["add_dirs"] = [*values.get("add_dirs", ()), *codex["writable_roots"]]
    if "network_access" in codex:
        values["allow_network"] = values.get("allow_network", True) and codex["network_access"]
    environment = dict(values.pop(ENVIRONMENT, {}))
    for pattern, action in environment.pop("filters", {}).items():
        key = "exclude" if action == "exclude" else "include_only"
        environment[key] = [*environment.get(key, ()), pattern]
    if "model_instructions_file" in values:
        path = os.path.expanduser(values["model_instructions_file"])
        values["model_instructions_file"] = os.path.abspath(os.path.join(folder, path))
    return Layer(name, values | {f"{ENVIRONMENT}.{key}": value for key, value in environment.items()})


def from_flags(flags: Mapping[str, Any], cwd: str) -> Layer:
    given = {key: value for key, value in flags.items() if value not in (None, [], ())}
    return make(FLAGS, schema.check_layer(given, "command line"), cwd)


def from_home(home: str, profile: str | None) -> list[Layer]:
    """The user's file, then the profile: a `[profiles.NAME]` table in it, or `NAME.config.toml` beside it."""
    warnings: list[str] = []
    user = _checked(os.path.join(home, "config.toml"), schema.USER_KEYS, warnings) or {}
    profiles = user.pop("profiles", {})
    base = make("user", user, home)
    if profile is None:
        return [base._replace(warnings=tuple(warnings))]
    own_file = _checked(
        os.path.join(home, f"{schema.file_name(profile, '--profile')}.config.toml"), schema.KEYS, warnings
    )
    found = [values for values in (profiles.get(profile), own_file) if values is not None]
    if not found:
        hint = suggest(profile, profiles) if profiles else f"Add [profiles.{profile}] to {home}/config.toml."
        raise PolicyError(f"There is no profile {profile!r}. {hint}")
    return [base._replace(warnings=tuple(warnings)), *(make(f"profile {profile}", v, home) for v in found)]


def _checked(path: str, keys: Mapping[str, schema.Check], warnings: list[str]) -> dict[str, Any] | None:
    if (content := files.read(path)) is None:
        return None
    values = files.parse(content, path)
    if unused := codex.drop_unused(values):
        warnings.append(f"{path}: these keys are Codex's, and have no effect: {', '.join(unused)}.")
    return schema.check_layer(values, path, keys)


def add_project(merged: Merged, home: str, project: str, cwd: str) -> None:
    """All of the project's file if that very content is trusted; otherwise only what tightens."""
    path = files.project_file(project)
    if cwd != project and os.path.lexists(files.project_file(cwd)):
        merged.warnings.append(f"{files.project_file(cwd)} is not read. A project's settings are in {path}.")
    content = files.read_project(project, home)
    if content is None:
        return
    from agent.config import trust

    layer = make("project", schema.check_layer(files.parse(content, path), path), os.path.dirname(path))
    tables = (layer.values, *layer.values.get("mcp_servers", {}).values())
    if any([table.pop("credentials", None) for table in tables]):  # noqa: C419 (each must be popped)
        merged.warnings.append(f"The credentials in {path} are ignored. Define them in {home}/config.toml.")
    for key in layer.values.keys() & {"hide", *PATH_KEYS}:
        layer.values[key] = [_from_root(entry, project, cwd) for entry in layer.values[key]]
    if trust.is_trusted(home, project, content):
        # Trust is in this file's content, not in where a link of the repository points.
        for entry in (entry for key in PATH_KEYS for entry in layer.values.get(key, ())):
            resolve_opened(os.path.join(cwd, os.path.expanduser(entry)), project)
        resolve_opened(layer.values.get("model_instructions_file", project), project)
        merged.add(layer)
        return
    kept = {key: value for key, value in layer.values.items() if _tightens(key, value, merged.values)}
    ignored = [key for key in layer.values if key not in kept]
    if any(rule.decision == "allow" for rule in kept.get("rules", ())):
        kept["rules"] = [rule for rule in kept["rules"] if rule.decision != "allow"]
        ignored.append("rules that allow")
    merged.add(Layer("project", kept))
    if ignored:
        state = "has changed since you trusted it" if project in trust.projects(home) else "is not trusted"
        merged.warnings.append(
            f"{path} {state}, so these are ignored: {', '.join(ignored)}. Read it, then run `agent trust`."
        )


def _from_root(path: str, project: str, cwd: str) -> str:
    """A project's relative paths start at its root, wherever in it the agent works."""
    absolute = os.path.isabs(os.path.expanduser(path))
    return path if absolute or project == cwd else os.path.relpath(os.path.join(project, path), cwd)


def _tightens(key: str, value: Any, current: Mapping[str, Any]) -> bool:
    if key in _PROTECTIVE or value == current.get(key):
        return True
    if key == "sandbox_mode":
        return MODES.index(value) < MODES.index(current[key])
    if key in ("max_memory", "max_processes"):
        limits = default_limits()
        return bool(value <= current.get(key, limits.memory if key == "max_memory" else limits.processes))
    if key in _ADDED_BY_FLAGS:
        return set(value) <= set(current.get(key, ()))
    tightest = {
        "approval_policy": "untrusted",
        "read": "minimal",
        "allow_network": False,
        "allow_signing": False,
        "web_search": "disabled",
    }
    return key in tightest and value == tightest[key]
