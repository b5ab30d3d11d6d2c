"""The device nodes that `--share gpu` opens. Not yet tried with a real GPU."""

import os
import stat

from policies.paths import entries
from policies.permissions import Permissions, PolicyError

# How their paths begin: NVIDIA's, AMD's compute node, every vendor's render nodes, and WSL2's.
# Not /dev/dri/card* or nvidia-modeset, which drive the screen.
PREFIXES = ("/dev/nvidia", "/dev/nvidia-caps/", "/dev/kfd", "/dev/dri/renderD", "/dev/dxg")


def devices(permissions: Permissions) -> list[str]:
    if "gpu" not in permissions.shares:
        return []
    found = sorted(
        entry.path
        for prefix in PREFIXES
        for entry in entries(os.path.dirname(prefix))
        if entry.path.startswith(prefix) and not entry.name.endswith("modeset")
        if stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode) and entry.path not in permissions.hidden
    )
    if not found:
        raise PolicyError("--share gpu found no GPU's device in /dev. Load its driver, or do without it.")
    return found
