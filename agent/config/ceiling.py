"""The administrator's requirements: a ceiling that no layer, grant or approval passes."""

import os
import pwd
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agent.config import files, schema
from policies import Credential, Grant, hosts, remotes
from policies.grants import describe
from policies.modes import MODES
from policies.paths import depth, resolve, unique
from policies.protections import PROTECTIONS

PATH = "/etc/agent/requirements.toml"

# Each list of what is allowed, and the setting that it bounds.
_BOUNDS = {
    "allowed_sandbox_modes": "sandbox_mode",
    "allowed_approval_policies": "approval_policy",
    "allowed_backends": "backend",
    "allowed_web_search_modes": "web_search",
    "allowed_mcp_servers": "mcp_servers",
    "allowed_pass_env": "pass_env",
    "allowed_without": "without",
    "allowed_share": "share",
}
IMPOSED = ("hide", "rules", "credentials")  # added to the user's settings, as the last layer
_KEYS = {
    "allowed_sandbox_modes": schema.many(schema.choice(MODES)),
    "allowed_approval_policies": schema.many(schema.choice(schema.APPROVAL_POLICIES)),
    "allowed_backends": schema.many(schema.choice(schema.BACKENDS)),
    "allowed_web_search_modes": schema.many(schema.choice(schema.WEB_SEARCH)),
    "allowed_mcp_servers": schema.many(schema.line),
    "allowed_pass_env": schema.many(schema.variable),
    "allowed_without": schema.many(schema.choice(PROTECTIONS)),
    "allowed_hosts": schema.host_patterns,
    "allowed_credential_hosts": schema.host_patterns,
    "allowed_remotes": schema.many(schema.line),
    "allowed_push": schema.many(schema.line),
    "allowed_signing": schema.switch,
    "allowed_ports": schema.ports,
    "allowed_sockets": schema.many(schema.line),
    "allowed_share": schema.KEYS["share"],
    "allowed_add_dirs": schema.many(schema.line),
    **{key: schema.KEYS[key] for key in (*IMPOSED, "max_memory", "max_processes")},
}
# Only a sandbox enforces these, so they rule out full access unless that is allowed by name.
_CONFINING = (
    *("hide", "allowed_hosts", "allowed_ports", "allowed_add_dirs", "allowed_sockets", "allowed_share"),
    *("allowed_pass_env", "allowed_without", "allowed_backends", "allowed_credential_hosts", "credentials"),
    *("allowed_remotes", "allowed_push", "allowed_signing"),
)


class Ceiling(NamedTuple):
    path: str
    values: Mapping[str, Any]  # empty where there is no file

    def allowed(self, setting: str) -> list[str] | None:
        """The values that `setting` may take; None if any."""
        return next((self.values.get(key) for key, bound in _BOUNDS.items() if bound == setting), None)

    def refuses(
        self, grants: Iterable[Grant] = (), unsandboxed: bool = False, change: str = ""
    ) -> str | None:
        """Why this may not be approved, by anyone. `change` is a protected file in a writable folder."""
        if change and depth(change, self.values.get("hide", ())):
            return self._refusal(f"a change to {change}")
        if unsandboxed and not self._allows_mode("danger-full-access"):
            return self._refusal("running outside the sandbox")
        return next(
            (self._refusal(f"the grant to {describe(g)}") for g in grants if not self._allows(g)), None
        )

    def refuses_settings(self, values: Mapping[str, Any], cwd: str) -> tuple[str, str] | None:
        """The first key of the settings, or of an MCP server's table, that passes the ceiling, and why."""
        if not self.values:
            return None
        for key, value in values.items():
            for item in value if isinstance(value, list | dict) else [value]:
                if not self._allows_setting(key, value[item] if key == "credentials" else item, cwd):
                    return key, self._refusal(f"{key} = {str(item).lower() if item is True else item}")
        return None

    def _allows_setting(self, key: str, value: Any, cwd: str) -> bool:
        if (allowed := self.allowed(key)) is not None:
            return value in allowed
        if key in ("add_dirs", "allow_read"):
            return self._allows(Grant("write" if key == "add_dirs" else "read", resolve(value, cwd)))
        if key in ("model_instructions_file", "cwd"):
            return self._allows(Grant("read", resolve(value, cwd)))
        if key in ("allow_hosts", "allow_ports", "publish"):
            return self._allows(Grant("host" if key == "allow_hosts" else "port", str(value)))
        if key == "forward":
            return self._allows(Grant("forward", value))
        if key == "allow_sockets":
            return self._allows(Grant("socket", resolve(value, cwd)))
        if key == "credentials":
            return self._allows_credential(value._replace(file=value.file and resolve(value.file, cwd)))
        if key == "allow_presets":
            from policies.credentials import preset

            return self._allows_credential(preset(value))
        if key in ("max_memory", "max_processes"):
            return bool(value <= self.values.get(key, value))
        return not (key == "allow_network" and value and "allowed_hosts" in self.values)

    def _allows(self, grant: Grant) -> bool:
        limits, target = self.values, grant.target
        if grant.kind == "host":
            name, port = hosts.split(target)
            limited = "allowed_ports" in limits and hosts.is_loopback(name.strip("[]"))
            if limited and (port is None or int(port) not in limits["allowed_ports"]):
                return False
            return any(hosts.covers(pattern, target) for pattern in limits.get("allowed_hosts", [target]))
        if grant.kind == "credential":
            from policies.credentials import from_grant

            return self._allows_credential(from_grant(target))
        if grant.kind in remotes.FLAGS:
            return self._allows_git(grant)
        if grant.kind == "env":
            return target in limits.get("allowed_pass_env", [target])
        if grant.kind == "forward":
            _, name, number = hosts.split_forward(target)
            local = name == "localhost"
            return self._allows(
                Grant("port", str(number)) if local else Grant("host", hosts.join(name, number))
            )
        if grant.kind in ("socket", "share"):
            return target in limits.get(
                "allowed_share" if grant.kind == "share" else "allowed_sockets", [target]
            )
        if grant.kind in ("port", "publish"):
            return int(target) in limits.get("allowed_ports", [int(target)])
        if depth(target, limits.get("hide", ())):
            return False
        may_write = self._allows_mode("workspace-write") or self._allows_mode("danger-full-access")
        return grant.kind == "read" or (
            may_write and depth(target, limits.get("allowed_add_dirs", ["/"])) > 0
        )

    def _allows_git(self, grant: Grant) -> bool:
        """With no list of remotes, one is bounded as any other use of a secret at its host."""
        limits, address = self.values, remotes.parse_address(remotes.remote_of(grant))
        if grant.kind == "sign":
            return bool(limits.get("allowed_signing", True))
        pushes = limits.get("allowed_push", ["*"]) if grant.kind == "push" else ["*"]
        if not address or not any(remotes.fits(grant.target, pattern) for pattern in pushes):
            return False
        if "allowed_remotes" in limits:
            return any(remotes.fits(address.text, pattern) for pattern in limits["allowed_remotes"])
        host = hosts.join(
            hosts.normalize(address.host), address.port or (22 if address.scheme == "ssh" else 443)
        )
        return self._allows_credential(Credential("git", (host,), env="git"))

    def _allows_credential(self, credential: Credential) -> bool:
        bounds = self.values.get("allowed_credential_hosts") if credential.has_secret else None
        return not depth(credential.file, self.values.get("hide", ())) and all(
            self._allows(Grant("host", address))
            and (bounds is None or any(hosts.covers(pattern, address) for pattern in bounds))
            for address in credential.hosts
        )

    def _allows_mode(self, mode: str) -> bool:
        return mode in self.values.get("allowed_sandbox_modes", MODES)

    def _refusal(self, what: str) -> str:
        return f"{self.path} does not allow {what}. Only an administrator can change that."


def _for_account(entries: list[str]) -> list[str]:
    """With `~` as the account's home folder, which no variable moves. An account may have none."""
    try:
        homes = [pwd.getpwuid(os.getuid()).pw_dir]
    except KeyError:
        homes = []
    at_home = [entry for entry in entries if entry.partition("/")[0] == "~"]
    return [e for e in entries if e not in at_home] + [home + e[1:] for home in homes for e in at_home]


def load(path: str, cwd: str) -> Ceiling:
    content = files.read(path)
    if content is None:
        return Ceiling(path, {})
    values = schema.check_layer(files.parse(content, path), path, _KEYS)
    if "hide" in values:  # in the account's home, and wherever HOME points too
        entries = (*values["hide"], *_for_account(values["hide"]))
        values["hide"] = list(unique(resolve(entry, cwd) for entry in entries))
    if "allowed_add_dirs" in values:
        values["allowed_add_dirs"] = [resolve(e, cwd) for e in _for_account(values["allowed_add_dirs"])]
    if any(key in values for key in _CONFINING):
        values.setdefault("allowed_sandbox_modes", ["read-only", "workspace-write"])
        values.setdefault("allowed_without", [])  # a waived protection would undo them
        values["allowed_sockets"] = [
            resolve(e, cwd) for e in values.get("allowed_sockets", ())
        ]  # so could these
        values.setdefault("allowed_share", ["gpu"])
    if "allowed_pass_env" in values or "credentials" in values:
        # Or the user could send a withheld variable to a host of their own, or use it without its rules.
        values.setdefault("allowed_credential_hosts", [])
    if "allowed_web_search_modes" in values:
        values["allowed_web_search_modes"].insert(0, "disabled")
    return Ceiling(path, values)
