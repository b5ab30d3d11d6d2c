"""Adjustments to permissions that several backends make before they enforce them."""

import os

from policies.paths import depth
from policies.permissions import Permissions


def hiding_link_targets(permissions: Permissions) -> Permissions:
    """The user may have made a hidden path a link since the policy was built. A command's do not count."""
    links = [path for path in permissions.hidden if os.access(path, os.F_OK) and os.path.islink(path)]
    targets = [os.path.realpath(path) for path in links if not depth(path, permissions.writable)]
    return permissions._replace(hidden=(*permissions.hidden, *targets))


def without_overlays(permissions: Permissions) -> Permissions:
    """With no private layer to take what commands write, the real caches are read-only."""
    inside = (cache for cache in permissions.caches if depth(cache, permissions.writable))
    readable = permissions.readable and (*permissions.readable, *permissions.caches)
    return permissions._replace(protected=(*permissions.protected, *inside), readable=readable, caches=())
