"""Git settings without which it cannot work on a CI runner. Any setting of the user's or a command's wins."""

import os
from collections.abc import Mapping

from policies.permissions import Permissions
from sandbox.common import files
from sandbox.git import gitconfig, repository
from sandbox.git.gitconfig import Setting

_IDENTITY = (Setting("user", None, "name", "agent"), Setting("user", None, "email", "agent@localhost"))


def system_config(permissions: Permissions, variables: Mapping[str, str]) -> bytes:
    """A file for GIT_CONFIG_SYSTEM, which includes the real one. Empty if none is needed."""
    settings: list[Setting] = []
    configs = (files.read(path) or b"" for path in repository.user_configs(permissions.home))
    if permissions.writable and "EMAIL" not in variables and not any(b"[user" in c.lower() for c in configs):
        settings += _IDENTITY
    # Git refuses another user's checkout because its hooks would run as us. Here they run confined.
    if top := repository.top_of(permissions.workspace):
        found = filter(None, map(files.look, (top, f"{top}/.git")))
        if any(status.st_uid != os.geteuid() for status in found):
            settings.append(Setting("safe", None, "directory", top))
    real = Setting("include", None, "path", variables.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig")
    return gitconfig.render([*settings, real]) if settings else b""
