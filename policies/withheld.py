"""The names of the secrets that commands do not get, for the user and for the model."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from policies.environment import secret_names
from policies.paths import beneath
from policies.permissions import Permissions
from policies.tables.secret_files import file_kind
from policies.tables.secret_stores import file_holds_credential


class Withheld(NamedTuple):
    """Files are named from the workspace if they are in it."""

    masked: list[str]  # files that have a stand-in, then addresses in variables as `$NAME`
    closed: list[str]  # key files, and all secret files on a backend that has no stand-ins
    withheld: list[str]  # variables


def withheld(permissions: Permissions, environ: Mapping[str, str]) -> Withheld:
    if not permissions.confined:
        return Withheld([], [], [])
    workspace, stand_ins = permissions.workspace, dict(permissions.stand_ins)
    removed, masked = secret_names(permissions, environ)
    closed = [
        path
        for path in permissions.hidden
        if beneath(path, workspace) and path not in stand_ins and file_kind(os.path.basename(path))
        if permissions.blocks_read(path) and os.path.isfile(path)
    ]
    hidden = set(permissions.hidden) if permissions.readable is not None else set()
    copied = [path for _, path in permissions.settings if path in hidden and file_holds_credential(path)]
    return Withheld(
        [path.removeprefix(f"{workspace}/") for path in dict.fromkeys((*stand_ins, *copied))]
        + [f"${name}" for name in masked],
        [path.removeprefix(f"{workspace}/") for path in closed],
        removed,
    )
