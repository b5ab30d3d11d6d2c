"""Permissions that are taken from others and open nothing more: for plan mode and for subagents."""

from policies.paths import beneath, unique
from policies.permissions import Grant, Limits, Permissions
from policies.remotes import remote_of


def writing_only_in(permissions: Permissions, folder: str | None) -> Permissions:
    """Keeps the right to write only inside `folder`, and with None nowhere. What was readable stays so."""
    if not permissions.confined:
        permissions = _confined(permissions, write=bool(folder))

    def inside(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path for path in paths if folder and beneath(path, folder))

    if not folder and permissions.network.credentials:
        from policies.credentials import reading_only

        permissions = reading_only(permissions)
    git = tuple(Grant("remote", remote_of(g)) if g.kind == "push" else g for g in permissions.network.git)
    writable = inside(permissions.writable)
    lost = [root for root in permissions.writable if root not in (*writable, permissions.workspace)]
    return permissions._replace(
        mode=permissions.mode if folder else "read-only",
        network=permissions.network._replace(git=git),  # with no push
        writable=writable,
        protected=inside(permissions.protected),
        unprotected=inside(permissions.unprotected),
        revealed=unique(
            (*permissions.revealed, *(root for root in lost if not permissions.blocks_read(root)))
        ),
        others_write=unique((*permissions.others_write, *lost)),
        searched=unique((*permissions.searched, *lost)),
    )


def _confined(unconfined: Permissions, *, write: bool) -> Permissions:
    build = Permissions.workspace_write if write else Permissions.read_only
    confined = build(unconfined.workspace, read="all", allow_network=True)
    limits = Limits(*(own or usual for own, usual in zip(unconfined.limits, confined.limits, strict=True)))
    return confined._replace(environment=unconfined.environment, limits=limits, waived=unconfined.waived)
