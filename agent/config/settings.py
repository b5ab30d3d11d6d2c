"""From files and flags to the one value that the rest of the program reads."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from agent.config import ceiling, checkouts, files, grants, layers, schema
from agent.config.ceiling import Ceiling
from agent.config.hooks import Hook
from agent.config.layers import ENVIRONMENT, FLAGS, Layer, Merged
from agent.config.remotes import pin_remotes
from policies import ApprovalPolicy, Credential, Environment, Grant, Mode, Permissions, PolicyError, mentions
from policies.grants import describe, is_relinked
from policies.modes import MODES, default_limits
from policies.narrowing import writing_only_in
from policies.paths import agent_home, beneath, depth, entries, resolve, resolve_opened, unique, user_home
from policies.permissions import HIDDEN, NOT_READABLE, Options

if TYPE_CHECKING:
    from policies.commands.rules import Rule

Command = Literal["interactive", "exec", "sandbox"]

_STARTS_WITH: dict[Command, tuple[str, str]] = {
    "interactive": ("workspace-write", "on-request"),
    "exec": ("read-only", "never"),
    "sandbox": ("workspace-write", "on-request"),
}
_DEFAULTS = {
    "backend": "auto",
    "read": "minimal",
    "oss": False,
    "plan": False,
    "web_search": "cached",
    "project_doc_max_bytes": 32768,
    "undo_max_size": 1 << 30,
}
# Where the ceiling rules a default out, the first of these that it allows.
_FALLBACKS = {
    "sandbox_mode": MODES,
    "approval_policy": schema.APPROVAL_POLICIES,
    "backend": schema.BACKENDS,
    "web_search": schema.WEB_SEARCH,
}
_NO_EFFECT = {"read-only": ("add_dirs",), "danger-full-access": ("hide", "read", "credentials")}
_INSTRUCTIONS = ("AGENTS.md", "AGENTS.override.md")
_PROJECT_INSTRUCTIONS = (".agents/skills", "CLAUDE.md", ".claude/CLAUDE.md", ".claude/skills")


class Settings(NamedTuple):
    home: str  # ours
    cwd: str
    project: str  # its root: the key for grants and trust
    permissions: Permissions  # with the project's stored grants
    sandbox_mode: Mode  # as the user chose it
    plan: bool  # `permissions` are read-only until the user accepts a plan
    approval_policy: ApprovalPolicy
    rules: "tuple[Rule, ...]"
    backend: str
    container_image: str | None
    model: str | None
    model_provider: str | None
    model_providers: Mapping[str, Mapping[str, Any]]
    base_url: str | None
    oss: bool
    model_reasoning_effort: str | None
    model_reasoning_summary: str | None
    model_context_window: int | None
    model_auto_compact_token_limit: int | None
    model_instructions_file: str | None  # absolute
    developer_instructions: str | None
    project_doc_max_bytes: int
    project_doc_fallback_filenames: tuple[str, ...]
    web_search: str
    undo_max_size: int
    mcp_servers: Mapping[str, Mapping[str, Any]]
    hooks: tuple[Hook, ...]
    values: Mapping[str, Any]  # each key that is set, and its value
    sources: Mapping[str, str]  # and the layer that set it
    warnings: tuple[str, ...]
    ceiling: Ceiling
    flags: Mapping[str, Any]
    profile: str | None
    command: Command


def load(
    flags: Mapping[str, Any],
    *,
    cwd: str,
    profile: str | None = None,
    command: Command = "interactive",
    requirements: str = ceiling.PATH,
) -> Settings:
    """Later layers win: user, profile, project, `flags`. A flag that is None or [] is not given."""
    cwd, home = resolve(cwd, "."), agent_home()
    if checkout := checkouts.holding(cwd):  # a worktree has the settings, trust and grants of its source
        source = checkout.outside(cwd)
        return moved(
            load(flags, cwd=source, profile=profile, command=command, requirements=requirements), checkout
        )
    if not os.path.isdir(cwd):
        raise PolicyError(f"The workspace {cwd!r} is not a folder. Create it, or choose another.")
    project, limit = files.project_root(cwd), ceiling.load(requirements, cwd)
    merged = Merged(_defaults(command, cwd, limit))
    for layer in layers.from_home(home, profile):
        merged.add(layer)
    layers.add_project(merged, home, project, cwd)
    given = layers.from_flags(flags, cwd)
    merged.add(given)
    if command != "sandbox" and os.path.lexists(files.mcp_file(project)):
        from agent.config import mcp_json  # it loads json and hashlib

        mcp_json.add_servers(merged, home, project)
    merged.values["plan"] &= command != "sandbox"  # which has no model to make one
    _check_servers(merged)
    _apply_ceiling(merged, limit, cwd)
    permissions = _permissions(merged, given, cwd)
    permissions, flags = pin_remotes(permissions, {**flags, **_pinned_paths(given, cwd)}, limit)
    permissions = permissions.with_grants(_stored_grants(merged, given, permissions, project, limit))
    permissions = _reveal_instructions(permissions, project, merged.values, limit)
    if merged.values["plan"]:
        permissions = writing_only_in(permissions, None)
    fields: dict[str, Any] = {name: merged.values.get(name) for name in Settings._fields}
    fields |= {name: fields[name] or {} for name in ("model_providers", "mcp_servers")}
    fields |= {
        name: tuple(fields[name] or ()) for name in ("rules", "hooks", "project_doc_fallback_filenames")
    }
    fields |= {"home": home, "cwd": cwd, "project": project, "permissions": permissions, "ceiling": limit}
    fields |= {"values": merged.values, "sources": merged.sources, "warnings": tuple(merged.warnings)}
    fields |= {"flags": dict(flags), "profile": profile, "command": command}
    return Settings(**fields)


def moved(settings: Settings, checkout: checkouts.Checkout) -> Settings:
    """For work in a worktree of the project."""
    instructions = settings.model_instructions_file
    return settings._replace(
        cwd=checkout.inside(settings.cwd),
        project=checkout.path,
        permissions=checkout.confine(settings.permissions),
        model_instructions_file=instructions and checkout.inside(instructions),
    )


def _pinned_paths(given: Layer, cwd: str) -> dict[str, list[str]]:
    """The thread keeps its flags' paths resolved, so that it can tell when one has become a link."""
    keys = given.values.keys() & layers.PATH_KEYS
    return {key: [resolve_opened(path, cwd) for path in given.values[key]] for key in keys}


def _defaults(command: Command, cwd: str, limit: Ceiling) -> dict[str, Any]:
    mode, approval_policy = _STARTS_WITH[command]
    values = _DEFAULTS | {"sandbox_mode": mode, "approval_policy": approval_policy}
    if beneath(user_home(), cwd):
        values["sandbox_mode"] = "read-only"
    for key, choices in _FALLBACKS.items():
        allowed = limit.allowed(key)
        if allowed and values[key] not in allowed:
            values[key] = next(choice for choice in choices if choice in allowed)
    for key, default in zip(("max_memory", "max_processes"), default_limits(), strict=True):
        if key in limit.values:
            values[key] = min(limit.values[key], default or limit.values[key])
    return values


def _check_servers(merged: Merged) -> None:
    for name, server in merged.values.get("mcp_servers", {}).items():
        if server.get("enabled", True) and ("command" in server) == ("url" in server):
            source = merged.sources["mcp_servers"]
            raise PolicyError(f"mcp_servers.{name} (from {source}) needs either a command or a url.")


def _apply_ceiling(merged: Merged, limit: Ceiling, cwd: str) -> None:
    servers = merged.values.get("mcp_servers", {})
    enabled = {name: server for name, server in servers.items() if server.get("enabled", True)}
    if found := limit.refuses_settings(merged.values | {"mcp_servers": enabled}, cwd):
        raise PolicyError(f"{found[1]} The setting comes from: {merged.sources[found[0]]}.")
    for name, server in enabled.items():
        if found := limit.refuses_settings(server | {"pass_env": server.get("env_vars", [])}, cwd):
            raise PolicyError(f"{found[1]} The setting comes from: mcp_servers.{name}.")
    if depth(cwd, limit.values.get("hide", ())):
        raise PolicyError(f"{limit.path} hides {cwd}. Work in another folder.")
    merged.add(
        Layer("requirements", {key: limit.values[key] for key in ceiling.IMPOSED if key in limit.values})
    )


def _permissions(merged: Merged, given: Layer, cwd: str) -> Permissions:
    values, mode = merged.values, merged.values["sandbox_mode"]
    options: Any = {key: values[key] for key in Options.__annotations__ if key in values}
    for key in _NO_EFFECT.get(mode, ()):
        # A standing list of writable folders is for the days on which the mode lets it apply.
        chosen = options.pop(key, None) not in (None, [], "all") and merged.sources[key] != "default"
        if chosen and (key != "add_dirs" or key in given.values):
            merged.warnings.append(f"{key} (from {merged.sources[key]}) has no effect in {mode} mode.")
    for key in ("add_dirs", "allow_read"):
        if key in options:
            options[key] = list(_present(merged, key, given, cwd))
    if "credentials" in options:
        options["credentials"] = list(_with_secrets(merged, given))
    for path in given.values.get("hide", ()):
        if not os.path.exists(resolve(path, cwd)):
            merged.warnings.append(f"--hide {path!r} does not exist. Check its spelling.")
    permissions = Permissions.for_mode(mode, cwd, keep_home=True, **options)
    secret_files = [each.file for each in _servers_credentials(values) if each.file and each.env]
    if secret_files and permissions.confined:
        permissions = permissions._replace(hidden=unique((*permissions.hidden, *secret_files)))
    instructions = values.get("model_instructions_file", "")
    from_project = merged.sources.get("model_instructions_file") == "project"
    if from_project and permissions.blocks_read(os.path.realpath(instructions)) == HIDDEN:
        raise PolicyError(f"The project's model_instructions_file {instructions!r} is a hidden path.")
    if values["approval_policy"] == "untrusted":
        # `git status` runs unasked, and obeys the private home. So only approved commands may write it.
        permissions = permissions._replace(kept_home="approved commands")
    return permissions._replace(environment=_environment(merged, permissions.environment))


def _present(merged: Merged, key: str, given: Layer, cwd: str) -> Iterator[str]:
    """A file's relative path is for the workspaces that have it. Any other must exist."""
    for path in merged.values[key]:
        relative = not os.path.isabs(os.path.expanduser(path))
        if path in given.values.get(key, ()):
            yield path
        elif _hidden_by_flag(resolve(path, cwd), given, cwd):
            continue
        elif os.path.exists(resolve(path, cwd)):
            yield path
        elif not relative:
            source = merged.sources[key].removesuffix(f", {FLAGS}")
            raise PolicyError(
                f"{key} (from {source}): {path!r} does not exist. Create it, or correct the path."
            )


def _with_secrets(merged: Merged, given: Layer) -> Iterator[Credential]:
    """A file's credential is for the days on which its secret is there. A flag's must have one."""
    from policies.credentials import missing

    for name, credential in merged.values["credentials"].items():
        if name not in given.values.get("credentials", ()) and (problem := missing(credential)):
            merged.warnings.append(f"{problem} It is not used.")
        else:
            yield credential


def _hidden_by_flag(path: str, given: Layer, cwd: str) -> bool:
    """`--hide` is the user's latest word, so it closes what a file or a stored grant opened."""
    return any(beneath(path, resolve(entry, cwd)) for entry in given.values.get("hide", ()))


def _servers_credentials(values: Mapping[str, Any]) -> list[Credential]:
    """Their secrets are kept from commands too."""
    servers = values.get("mcp_servers", {}).values()
    return [credential for server in servers for credential in server.get("credentials", {}).values()]


def _environment(merged: Merged, base: Environment) -> Environment:
    values = merged.values
    if values.get(f"{ENVIRONMENT}.ignore_default_excludes"):
        merged.warnings.append("ignore_default_excludes has no effect. Name each secret to keep in pass_env.")
    keys = list(base.provider_keys)
    for table in (*values.get("model_providers", {}).values(), *values.get("mcp_servers", {}).values()):
        keys += [table[key] for key in ("env_key", "bearer_token_env_var") if key in table]
        keys += table.get("env_http_headers", {}).values()
    keys += [credential.env for credential in _servers_credentials(values) if credential.env]
    return base._replace(
        inherit=values.get(f"{ENVIRONMENT}.inherit", "all"),
        exclude=tuple(values.get(f"{ENVIRONMENT}.exclude", ())),
        include_only=tuple(values.get(f"{ENVIRONMENT}.include_only", ())),
        set=tuple(values.get(f"{ENVIRONMENT}.set", {}).items()),
        provider_keys=unique(keys),
    )


def _stored_grants(
    merged: Merged, given: Layer, permissions: Permissions, project: str, limit: Ceiling
) -> Iterator[Grant]:
    for grant in grants.load(permissions.agent_home, project):
        if grant.kind == "write" and permissions.mode == "read-only":
            continue
        if _hidden_by_flag(grant.target, given, permissions.workspace):
            continue
        refusal = limit.refuses([grant])
        if is_relinked(grant):
            refusal = "The path now leads elsewhere, through a link."
        if refusal:
            merged.warnings.append(f"The stored grant to {describe(grant)} is not used. {refusal}")
        else:
            yield grant


def _reveal_instructions(
    permissions: Permissions, project: str, values: Mapping[str, Any], limit: Ceiling
) -> Permissions:
    """Instructions, skills and hooks are read through the sandbox. Only the user's own links are followed."""
    skills = [f"{permissions.agent_home}/skills", f"{permissions.home}/.agents/skills"]
    own = [*(os.path.join(permissions.agent_home, name) for name in (*_INSTRUCTIONS, "hooks")), *skills]
    found = [path for path in own if os.path.exists(path) and os.path.realpath(path) == path]
    # Claude Code's folder is hidden for the sake of its sign-in and history. These parts hold neither.
    claude = [f"{permissions.home}/.claude/{name}" for name in ("CLAUDE.md", "skills")]
    hidden = [resolve(path, permissions.workspace) for path in values.get("hide", ())]
    claude = [p for p in claude if os.path.exists(p) and os.path.realpath(p) == p and not depth(p, hidden)]
    if permissions.readable is not None:
        links = [entry.path for folder in skills + claude for entry in entries(folder) if entry.is_symlink()]
        found += filter(None, (mentions.opens(path, permissions) for path in (*own, *links)))
        folder, names = (
            permissions.workspace,
            (*_INSTRUCTIONS, *values.get("project_doc_fallback_filenames", ())),
        )
        while folder != project:
            folder = os.path.dirname(folder)
            above = (os.path.join(folder, name) for name in (*names, *_PROJECT_INSTRUCTIONS))
            found += [path for path in above if mentions.opens(path, permissions) == path]
    ours = permissions.agent_home
    closed = (
        p for p in found if permissions.blocks_read(p) == (HIDDEN if beneath(p, ours) else NOT_READABLE)
    )
    allowed = (
        path
        for path in (*closed, *filter(permissions.blocks_read, claude))
        if not limit.refuses([Grant("read", path)])
    )
    return permissions._replace(revealed=unique((*permissions.revealed, *allowed)))
