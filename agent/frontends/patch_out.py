"""`exec --patch-out`. Files are compared, so what the run committed, and where, does not matter.

The journal says which files are the run's. With no broker nothing does, and all of them are compared.
"""

from collections.abc import Callable

from agent.events import TurnCompleted, TurnFailed
from agent.frontends.output_file import OutputFile
from agent.session import Session
from agent.worktrees import baseline, files
from agent.worktrees.baseline import Baseline, Change, Changes
from policies import Permissions
from sandbox.common.files import lineage
from sandbox.journal.authored import Authored, authored

Ending = TurnCompleted | TurnFailed


def with_patch(session: Session, turn: Callable[[], Ending], file: OutputFile) -> Ending:
    """Runs the turn, and writes what it changed, also if it failed. An incomplete patch is a failure."""
    settings, history = session.settings, session.changes.brokered_history()
    earlier = max(history.store.numbers(), default=0) if history else 0
    with baseline.opened() as start:
        with files.read_only(settings, settings.project) as before:
            start.take(before)
            at_start = before.box.permissions
        ending = turn()
        session.commands.stop_all()
        with files.read_only(settings, settings.project) as after:
            if history:
                own = authored(history, earlier, session.policy.permissions, settings.project)
                changes = _of_the_run(own, start, at_start, after)
            else:
                changes = start.compare(after)
    problem = file.write(changes.patch)
    if changes.left_out and not problem:
        problem = f"The patch was written, but lacks: {'; '.join(changes.left_out)}."
    if not problem:
        return ending
    if isinstance(ending, TurnFailed):
        return ending._replace(message=f"{ending.message} {problem}")
    return TurnFailed("error", problem, ending.usage)


def _of_the_run(own: Authored, start: Baseline, at_start: Permissions, now: files.Files) -> Changes:
    top, covered = now.top, start.names().union(now.names())
    names = {path: path[len(top) + 1 :] for path in own.old}
    # Someone else may have changed or added a file before the run came to it.
    start.advance(
        Change(name, None, (old := own.old[path]) and old._replace(mode=files.git_mode(old.mode)))
        for path, name in names.items()
        if name in covered or not (path in own.ignored or now.status(name))
        if not (at_start.blocks_read(path) or (path in own.unkept and not own.old[path]))
    )

    def is_own(name: str) -> bool:
        path = f"{top}/{name}"
        return path in own.old or not own.unkept.isdisjoint(lineage(path))

    changes = start.compare(now, is_own, own.refs)
    mixed = [name for name in changes.paths if f"{top}/{name}" in own.shared]
    return Changes(
        tuple(change for change in changes.files if f"{top}/{change.name}" not in own.shared),
        (*changes.left_out, *(f"{name} (someone else changed it after the run did)" for name in mixed)),
    )
